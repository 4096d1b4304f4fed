"""Lists a budget's periods or runs, each with the limit and grants that it had."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce
from itertools import chain, groupby
from operator import or_
from typing import NamedTuple

from django.db.models import F, Q

from runtab.core.budget import BudgetIndex
from runtab.core.protocol import MAX_TIME_US
from tracker.accounts.project_lock import ProjectState
from tracker.budgets import counters, status
from tracker.budgets.models import Budget
from tracker.budgets.overrides import find_exception
from tracker.budgets.partition_usage import compute_spent, iterate_partitions, query_partition_usage
from tracker.budgets.partitions import BudgetPartition, get_counter_partition, get_partition_start_us, get_reset_time_us
from tracker.budgets.run_partitions import RunScope, list_run_partitions, query_run_totals
from tracker.budgets.status import BudgetStatus, PartitionUsage
from tracker.budgets.versions import Version, find_period_version, find_run_version, get_index_at, list_versions
from tracker.runs.totals import Totals


class _Segment(NamedTuple):
    """Consecutive versions of a budget that count the same spend in the same partitions."""

    versions: list[Version]
    since_us: int

    @property
    def budget(self) -> Budget:
        return self.versions[-1].budget

    @property
    def until_us(self) -> int:
        return self.versions[-1].until_us

    @property
    def is_current(self) -> bool:
        return self.until_us == MAX_TIME_US


class _Entry(NamedTuple):
    version: Version
    partition: BudgetPartition
    totals: Totals
    exception: Budget | None


class _Page(NamedTuple):
    entries: list[_Entry]
    skipped_count: int  # the part of the offset that the segment consumed


type _PageQuery = Callable[[_Segment, ProjectState, slice, str], _Page]


def list_period_statuses(
    budget: Budget, project: ProjectState, count: int = 100, offset: int = 0, search_text: str = ""
) -> list[BudgetStatus]:
    """Return a page of the partitions that have spend, or of the runs of a `run` budget, newest first.

    `search_text` must be part of their agent, end user or tag, in any letter case.
    """
    entries: list[_Entry] = []
    for segment, query_page in _iterate_sources(budget, search_text):
        if len(entries) == count:
            break
        page = query_page(segment, project, slice(offset, offset + count - len(entries)), search_text)
        entries += page.entries
        offset -= page.skipped_count
    usages = [PartitionUsage(entry.version.budget, entry.partition, entry.totals) for entry in entries]
    return [
        replace(budget_status, is_before_budget=not entry.version.exists, overridden_by=entry.exception)
        for entry, budget_status in zip(entries, status.build_statuses(usages, project.zone), strict=True)
    ]


def _iterate_sources(budget: Budget, search_text: str) -> Iterator[tuple[_Segment, _PageQuery]]:
    """Yield each of the budget's segments, newest first, with each function that reads a part of it."""
    for segment in reversed(_list_segments(budget)):
        if segment.budget.period == Budget.Period.RUN:
            yield segment, _query_runs
            continue
        uses_counters = _uses_counters(segment, search_text)
        if uses_counters:
            yield segment, _query_counters
        if not uses_counters or segment.budget.counters_since_us:
            yield segment, _query_usage


def _uses_counters(segment: _Segment, search_text: str) -> bool:
    """Return whether the latest periods are read from counters. The column store is faster to search by name."""
    return segment.is_current and not search_text


def _list_segments(budget: Budget) -> list[_Segment]:
    """Return the budget's segments, oldest first. The first includes the time before the budget was created."""
    segments: list[_Segment] = []
    for _, versions in groupby(list_versions(budget), key=lambda version: version.budget.counter_definition):
        segments.append(_Segment(list(versions), since_us=segments[-1].until_us if segments else 0))
    return segments


def _query_runs(segment: _Segment, project: ProjectState, indexes: slice, search_text: str) -> _Page:
    """Read one entry for each run: the partition with the highest spend, if it has several."""
    budget = segment.budget
    runs = status.find_covered_runs(budget).filter(started_us__lt=segment.until_us)
    if segment.since_us:
        runs = runs.filter(Q(expires_us__gt=0) | Q(started_us__gt=segment.since_us - F("duration_us")))
    if search_text:
        runs = runs.filter(_build_search_filter(search_text, "trace_id", "agent", "user"))
    index = BudgetIndex([budget])
    scopes = {
        run: RunScope(run.trace_id, run.agent, run.user, run.labels)
        for run in runs.order_by("-started_us", "-id")[indexes]
    }
    partitions_by_run = {
        run: [partition for _, partition in list_run_partitions(index, scope)]
        or [BudgetPartition(trace_id=run.trace_id)]
        for run, scope in scopes.items()
    }
    totals = query_run_totals(project.id, list(chain.from_iterable(partitions_by_run.values())))
    entries = []
    for run, scope in scopes.items():
        partition = max(partitions_by_run[run], key=lambda candidate: budget.get_spent(totals[candidate]))
        version = find_run_version(segment.versions, run.id, run.finished_us)
        exception = find_exception(get_index_at(project, run.finished_us, run.id), budget, partition, scope)
        entries.append(_Entry(version, partition, totals[partition], exception))
    return _Page(entries, skipped_count=indexes.start if entries else runs.count())


def _query_counters(segment: _Segment, project: ProjectState, indexes: slice, search_text: str) -> _Page:
    """Read the periods of the current segment that have counters."""
    budget = segment.budget
    rows = budget.counters.filter(start_us__gte=_get_first_period_start_us(segment, project))
    if budget.user:
        rows = rows.filter(user__gt="")  # the condition of the partial indexes by spend
    entries = [
        _build_entry(segment, project, get_counter_partition(counter), counter.totals)
        for counter in rows.order_by("-start_us", counters.SPENT_EXPRESSIONS[budget.unit].desc(), "id")[indexes]
    ]
    return _Page(entries, skipped_count=indexes.start if entries or not indexes.start else rows.count())


def _query_usage(segment: _Segment, project: ProjectState, indexes: slice, search_text: str) -> _Page:
    """Compute the periods that counters do not give. The last of an earlier segment has the spend up to its end."""
    budget = segment.budget
    since_us = _get_first_period_start_us(segment, project)
    until_us = None if segment.is_current else segment.until_us
    if _uses_counters(segment, search_text):
        until_us = max(since_us, budget.counters_since_us)
    usage = query_partition_usage(budget, project, since_us, until_us, search_text=search_text)
    newest_first = [-usage.keys[budget.period]] if budget.period in usage.keys else []
    rows = usage.sort_page([*newest_first, -compute_spent(budget, usage)], indexes.start, indexes.stop - indexes.start)
    entries = [_build_entry(segment, project, *row) for row in iterate_partitions(budget, rows)]
    return _Page(entries, skipped_count=min(indexes.start, len(usage)))


def _build_search_filter(search_text: str, *columns: str) -> Q:
    return reduce(or_, (Q(**{f"{column}__icontains": search_text}) for column in columns))


def _get_first_period_start_us(segment: _Segment, project: ProjectState) -> int:
    return segment.since_us and get_partition_start_us(segment.budget, segment.since_us, project.zone)


def _build_entry(segment: _Segment, project: ProjectState, partition: BudgetPartition, totals: Totals) -> _Entry:
    end_us = get_reset_time_us(segment.budget, partition, project.zone)
    exception = find_exception(get_index_at(project, end_us), segment.budget, partition)
    return _Entry(find_period_version(segment.versions, end_us), partition, totals, exception)
