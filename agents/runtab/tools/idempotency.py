"""Gives equal tool calls that have no call id distinct idempotency keys, by the order in which they are made."""

from typing import NamedTuple

from runtab import hashing

# The occurrence indexes that equal calls have not used, by the key that those calls share. The last item of a list is
# the next new index, and those before it were released.
type KeyReservations = dict[str, list[int]]


class KeyReservation(NamedTuple):
    key: str
    occurrence_index: int
    free_indexes: list[int]

    def release(self) -> None:
        """Give this key to the next equal call, which is the retry of a call that failed."""
        self.free_indexes.insert(0, self.occurrence_index)


def reserve_key(reservations: KeyReservations, shared_key: str) -> KeyReservation:
    """Return a free key for one of the calls that share `shared_key`. A replay gets the same keys in the same order.

    The caller holds a lock.
    """
    free_indexes = reservations.setdefault(shared_key, [0])
    if len(free_indexes) == 1:
        free_indexes.append(free_indexes[0] + 1)
    index = free_indexes.pop(0)
    key = hashing.compute_stable_key(shared_key, index) if index else shared_key
    return KeyReservation(key, index, free_indexes)
