"""Upper bounds on balances, with which most holds are granted without reading every open hold.

A stored hold never grows, and `lock_holds` makes a project's hold ids increase in commit order. So a partition holds at
most what it held earlier, plus the holds with later ids. A hold that has ample room under that bound would get the same
decision from the exact balance.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache
from time import monotonic
from typing import NamedTuple

from runtab.core.budget import BudgetBalance, has_ample_room
from runtab.core.protocol import MAX_LIMIT, HoldRequest
from tracker.accounts.project_lock import ProjectState
from tracker.budgets import hold_waiters
from tracker.budgets.hold_decisions import NewHold
from tracker.budgets.hold_queries import HeldIncrement, query_balance, queue_held_increment
from tracker.budgets.models import Budget
from tracker.budgets.partitions import BudgetPartition

BOUND_TTL_S = 2  # a bound never subtracts settled holds, so it is recomputed at this age
MAX_CACHE_ENTRIES = 10_000  # for each project
# While this multiple of the held amount is unspent, a hold that is settled late delays no other call.
UNSPENT_PER_BATCHED_AMOUNT = 10

type _PartitionKey = tuple[int, BudgetPartition]  # with its budget's id
type _QueuedIncrement = tuple[HeldBound, Callable[[], HeldIncrement]]


class HeldBound(NamedTuple):
    """At least the sum of a partition's open holds with ids up to `last_hold_id`."""

    held: int
    last_hold_id: int
    expires_s: float


_EMPTY_BOUND = HeldBound(held=0, last_hold_id=0, expires_s=0)


class _ProjectCache(NamedTuple):
    """What this process remembers for one policy version. `last_partitions` is keyed by agent, end user and tags."""

    held_bounds: dict[_PartitionKey, HeldBound]
    last_partitions: dict[Hashable, list[tuple[Budget, BudgetPartition]]]
    was_batchable: dict[_PartitionKey, bool]  # at the last read of the balance


class Reservation(NamedTuple):
    """`can_batch` is whether the hold's step may wait for the sender's next batch."""

    can_batch: bool


class BalanceBounds:
    """Reserves holds for one transaction under `lock_holds`, which must not have inserted a hold yet."""

    def __init__(self, project: ProjectState) -> None:
        self._project = project
        self._cache = _get_project_cache(project)
        self._increments: dict[_PartitionKey, _QueuedIncrement] = {}
        self._balances: dict[_PartitionKey, BudgetBalance] = {}
        # By unit, end user and trace id, where "" is the sum for all. A partition counts at most its key's amount.
        self._reserved_amounts: Counter[tuple[str, str, str]] = Counter()

    def prefetch_balances(self, requests: Iterable[HoldRequest]) -> None:
        """Queue the reads that each caller's previous request needed, which saves a round trip if they recur."""
        for request in requests:
            for budget, partition in self._cache.last_partitions.get(_get_caller_key(request), ()):
                if not partition.trace_id:
                    self._queue_increment(budget, partition)

    def try_reserve(self, hold: NewHold) -> Reservation | None:
        """Reserve the maximum amount of `hold`. Return None unless all its partitions certainly have ample room."""
        if hold.request["limits"] or hold_waiters.may_be_recorded(hold.request):
            return None
        _store_bounded(self._cache.last_partitions, _get_caller_key(hold.request), hold.scope.partitions)
        can_batch = True
        for budget, partition in hold.scope.partitions:
            balance = self._get_balance(budget, partition, hold)
            held = balance.held + self._reserved_amounts[budget.unit, partition.user, partition.trace_id]
            amount = hold.max_amount.get_in_unit(budget.unit)
            is_batchable = UNSPENT_PER_BATCHED_AMOUNT * (held + amount) <= balance.limit - balance.spent
            _store_bounded(self._cache.was_batchable, (budget.id, partition), is_batchable)
            can_batch &= is_batchable
            if not has_ample_room(balance._replace(held=held), hold.max_amount):
                self._cache.held_bounds.pop((budget.id, partition), None)  # it may be loose
                return None
        for user, trace_id in {("", ""), (hold.scope.user, ""), ("", hold.request["trace_id"])}:
            self._reserved_amounts["usd", user, trace_id] += hold.max_amount.cost_nanos
            self._reserved_amounts["tokens", user, trace_id] += hold.max_amount.tokens
        return Reservation(can_batch)

    def _get_balance(self, budget: Budget, partition: BudgetPartition, hold: NewHold) -> BudgetBalance:
        if partition.trace_id:  # an index finds the holds of one run
            return query_balance(self._project, budget, partition, hold.request, hold.context)
        key = (budget.id, partition)
        if key not in self._balances:
            bound, get_increment = self._queue_increment(budget, partition)
            increment = get_increment()
            held = bound.held + increment.held
            last_hold_id = max(bound.last_hold_id, increment.last_hold_id)
            _store_bounded(self._cache.held_bounds, key, HeldBound(held, last_hold_id, bound.expires_s))
            held = MAX_LIMIT if increment.has_waiter else held
            self._balances[key] = BudgetBalance(budget.unit, budget.limit, increment.spent, held)
        return self._balances[key]

    def _queue_increment(self, budget: Budget, partition: BudgetPartition) -> _QueuedIncrement:
        """Return the partition's bound and the read of its later holds, which is queued once in a transaction."""
        key = (budget.id, partition)
        if key not in self._increments:
            bound = self._cache.held_bounds.get(key, _EMPTY_BOUND)
            if bound.expires_s < monotonic():
                bound = _EMPTY_BOUND._replace(expires_s=monotonic() + BOUND_TTL_S)
            self._increments[key] = (bound, queue_held_increment(self._project, budget, partition, bound.last_hold_id))
        return self._increments[key]


def find_held_bound(project: ProjectState, budget: Budget, partition: BudgetPartition) -> HeldBound | None:
    """Return the partition's bound. Return None if it must be recomputed, or if the last hold could not be batched.

    An expired bound is never returned, because a database that has been restored reuses the ids that it covers.
    """
    cache = _get_project_cache(project)
    key = (budget.id, partition)
    if not cache.was_batchable.get(key, True):
        return None
    bound = cache.held_bounds.get(key, _EMPTY_BOUND)
    if bound.expires_s < monotonic():
        return None if bound.held else _EMPTY_BOUND
    return bound


@lru_cache(maxsize=64)
def _get_project_cache(project: ProjectState) -> _ProjectCache:
    return _ProjectCache({}, {}, {})


def _get_caller_key(request: HoldRequest) -> Hashable:
    return request["agent"], request["user"], *request["tags"]


def _store_bounded[KeyT, ValueT](cache: dict[KeyT, ValueT], key: KeyT, value: ValueT) -> None:
    if len(cache) >= MAX_CACHE_ENTRIES:
        cache.clear()
    cache[key] = value
