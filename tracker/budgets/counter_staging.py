"""Inserts and deletes the counters of a budget with many partitions without the project lock, so ingest does not wait.

They are inserted under a placeholder: a budget row that is marked as deleted, and that has no version. Under the lock,
the placeholder becomes the budget's `counter_owner`, and its counters receive the spend that changed in the meantime.
Until then its `deleted_at` is in the future, as a lease. An owner that is out of use is never used again, so a job can
delete its counters without the lock.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from datetime import timedelta
from itertools import batched
from typing import NamedTuple

from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from tracker.accounts.project_lock import LockedProject, ProjectState
from tracker.budgets import counters
from tracker.budgets.counters import KEY_COLUMNS, VALUE_COLUMNS
from tracker.budgets.models import COUNTER_SET_ID, Budget, Counter
from tracker.budgets.partition_usage import query_partition_usage
from tracker.columnar.cache import get_cache
from tracker.db import bulk
from tracker.db.planner_hints import force_row_filter
from tracker.db.transactions import write_transaction
from tracker.runs.totals import TOTALS_COLUMNS
from tracker.usage.frames import UsageFrame, concatenate_frames

BATCH_SIZE = 500  # counters per transaction
LEASE_DURATION = timedelta(hours=1)
MIN_REMAINING_LEASE = timedelta(minutes=10)  # so that it cannot end before the transaction that uses it commits


class StagedCounters(NamedTuple):
    budget: Budget  # the draft, with the placeholder as its `counter_owner`
    project: ProjectState
    usage: UsageFrame  # the values of the stored counters


@contextmanager
def stage_counters(project: ProjectState, drafts: Iterable[Budget]) -> Iterator[list[StagedCounters]]:
    """Insert counters for those of `drafts` that have many to insert or delete, and afterwards delete the unused ones.

    A draft is a valid budget whose `counter_definition` is not stored yet. Enter this before taking the project lock.
    """
    staged = []
    placeholder_ids = []
    try:
        for draft in drafts:
            has_many_counters = draft.id and draft.counters[BATCH_SIZE:].exists()
            if not (has_many_counters or draft.is_partitioned):
                continue
            budget = copy(draft)
            budget.counters_since_us, usage = _query_counted_usage(project, budget)
            if has_many_counters or len(usage) > BATCH_SIZE:
                budget.counter_owner = _create_placeholder(draft)
                placeholder_ids.append(budget.counter_set_id)
                _insert_counters(budget, usage)
                staged.append(StagedCounters(budget, project, usage))
        yield staged
    finally:
        leases = Budget.with_deleted.filter(id__in=placeholder_ids, deleted_at__gt=timezone.now())
        if unused_ids := list(leases.values_list("id", flat=True)):
            with write_transaction():
                leases.update(deleted_at=timezone.now())
            _purge_owners(find_unused_owners().filter(id__in=unused_ids))


def replace_counters(project: LockedProject, budget: Budget, staged: Iterable[StagedCounters]) -> None:
    """Give the saved `budget` one of the `staged` sets of counters. If none is valid for it, rebuild its own."""
    for candidate in staged:
        is_match = (
            candidate.budget.counter_definition == budget.counter_definition and candidate.project.zone == project.zone
        )
        if is_match and _end_lease(candidate.budget.counter_set_id):
            counters.delete_unevaluated_counters(project, budget)
            budget.counter_owner = candidate.budget.counter_owner
            budget.counters_since_us = candidate.budget.counters_since_us
            budget.save(update_fields=["counter_owner", "counters_since_us"])
            if budget.period != Budget.Period.RUN:
                _correct_counters(project, budget, candidate.usage)
            return
    counters.rebuild_counters(project, budget)


def purge_unused_counters() -> bool:
    """Delete the counters that deleted or changed budgets have left, and those that killed processes have staged."""
    _purge_owners(find_unused_owners())
    return False


def find_unused_owners() -> QuerySet[Budget]:
    """Return the rows, of all projects, whose counters no budget has or is about to get."""
    used_ids = Budget.objects.values(set_id=COUNTER_SET_ID)
    return Budget.with_deleted.exclude(deleted_at__gt=timezone.now()).exclude(id__in=used_ids)


def delete_counters(owner_id: int) -> None:
    """Delete the counters of one of `find_unused_owners`, in short transactions."""
    rows = Counter.objects.filter(budget_id=owner_id)
    for counter_ids in batched(list(rows.values_list("id", flat=True)), BATCH_SIZE, strict=False):
        with write_transaction():
            # SQLite can reuse the id of a row that another process has deleted.
            Counter.objects.filter(force_row_filter(Q(budget_id=owner_id)), id__in=counter_ids).delete()


def _query_counted_usage(project: ProjectState, budget: Budget) -> tuple[int, UsageFrame]:
    """Return the `counters_since_us` of `budget`, and the values of its counters."""
    if budget.period == Budget.Period.RUN:
        return 0, UsageFrame.from_rows(get_cache(), (), TOTALS_COLUMNS, [])
    return counters.select_counted_periods(budget, query_partition_usage(budget, project), project.zone)


def _create_placeholder(draft: Budget) -> Budget:
    lease_end = timezone.now() + LEASE_DURATION
    with write_transaction():
        return Budget.objects.create(
            project_id=draft.project_id, period=draft.period, unit=draft.unit, limit=0, deleted_at=lease_end
        )


def _insert_counters(budget: Budget, usage: UsageFrame) -> None:
    for rows in batched(counters.iterate_counter_rows(budget, usage), BATCH_SIZE, strict=False):
        with write_transaction():
            bulk.insert_rows(Counter, (*KEY_COLUMNS, *VALUE_COLUMNS), rows)


def _end_lease(placeholder_id: int) -> bool:
    """Return False if the placeholder is already in use, or if the job may be deleting its counters."""
    now = timezone.now()
    leases = Budget.with_deleted.filter(id=placeholder_id, deleted_at__gt=now + MIN_REMAINING_LEASE)
    return leases.update(deleted_at=now) > 0


def _correct_counters(project: LockedProject, budget: Budget, staged_usage: UsageFrame) -> None:
    usage = query_partition_usage(budget, project, budget.counters_since_us, cache=staged_usage.cache)
    changes = concatenate_frames([usage, staged_usage.negate()]).sum_groups().select_nonzero()
    rows = list(counters.iterate_counter_rows(budget, changes))
    bulk.increment_rows(Counter, KEY_COLUMNS, VALUE_COLUMNS, rows)
    # A counter whose spend has moved can have the id of an erased end user.
    keys = {row[: len(KEY_COLUMNS)] for row in rows}
    changed_counters = bulk.select_by_keys(Counter, ("id", *TOTALS_COLUMNS), KEY_COLUMNS, keys)
    bulk.delete_rows(Counter, [counter_id for counter_id, *totals in changed_counters if not any(totals)])


def _purge_owners(owners: QuerySet[Budget]) -> None:
    """Delete the counters of `owners`, and the rows of those that are placeholders."""
    has_counters = Exists(Counter.objects.filter(budget_id=OuterRef("id")))
    for owner_id in list(owners.filter(has_counters).values_list("id", flat=True)):
        delete_counters(owner_id)
    empty_placeholders = owners.filter(Budget.IS_PLACEHOLDER, ~has_counters)
    if empty_placeholders.exists():
        with write_transaction():
            empty_placeholders.delete()
