"""Numbers the equal calls of a run, so that each has the same number in every attempt. This module is pure.

Concurrent tasks reach equal calls in another order when they are replayed, because replay takes no time. So a call
first looks for the occurrences that had the same predecessor, which is the previous call of its own thread or task,
and prefers the one that had the same branch too.
"""

from collections import defaultdict, deque
from typing import NamedTuple

from runtab.checkpoints.branches import Branch


class _FailedOccurrence(NamedTuple):
    call_index: int
    branch: Branch
    group_size: int  # of the branch's group, when the call failed

    def can_be_retried_by(self, branch: Branch) -> bool:
        """A sibling branch that had already been started makes a call of its own, and not a retry."""
        return branch == self.branch or branch.group_id != self.branch.group_id or branch.ordinal >= self.group_size


class Occurrences:
    """The occurrences of one request."""

    __slots__ = ("_failed_occurrences", "_indexes_by_origin", "_known_indexes", "_next_index", "_reserved_indexes")

    def __init__(self) -> None:
        # By predecessor id and branch id. The latter is None for the occurrences of every branch.
        self._indexes_by_origin: defaultdict[tuple[str, str | None], deque[int]] = defaultdict(deque)
        self._known_indexes: set[int] = set()
        self._reserved_indexes: set[int] = set()
        self._failed_occurrences: list[_FailedOccurrence] = []
        self._next_index = 0  # every lower index is reserved

    def add_earlier_occurrence(self, index: int, predecessor_id: str, branch_id: str) -> None:
        """Register an occurrence that an earlier attempt began."""
        self._indexes_by_origin[predecessor_id, branch_id].append(index)
        self._indexes_by_origin[predecessor_id, None].append(index)
        self._known_indexes.add(index)

    def reserve_index(self, predecessor_id: str, branch: Branch) -> tuple[int, bool]:
        """Return the index of a call that follows `predecessor_id`, and whether no attempt has begun it before."""
        for failed in self._failed_occurrences:
            if failed.can_be_retried_by(branch):
                self._failed_occurrences.remove(failed)
                return failed.call_index, False
        while self._next_index in self._reserved_indexes:
            self._next_index += 1
        candidates = self._find_candidates(predecessor_id, branch.id) or self._find_candidates(predecessor_id, None)
        index = candidates[0] if candidates else self._next_index
        self._reserved_indexes.add(index)
        return index, index not in self._known_indexes

    def release_index(self, index: int, branch: Branch, group_size: int) -> None:
        """Give `index`, whose call has failed in `branch`, to the retry of that call."""
        self._failed_occurrences.append(_FailedOccurrence(index, branch, group_size))

    def _find_candidates(self, predecessor_id: str, branch_id: str | None) -> deque[int] | None:
        """Return the indexes that had this origin, of which the first is not reserved."""
        candidates = self._indexes_by_origin.get((predecessor_id, branch_id))
        while candidates and candidates[0] in self._reserved_indexes:
            candidates.popleft()
        return candidates
