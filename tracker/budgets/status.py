"""Budget status: the amounts spent and held in a partition, its limit with grants, and its reset time."""

import collections
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from heapq import nlargest
from itertools import batched
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from django.db.models import Q, QuerySet
from django.db.models.functions import Left
from django.db.models.lookups import Exact

from runtab.core.budget import ALL, EACH, BudgetIndex, covers_sub_agent_runs, split_tag
from tracker.budgets import hold_queries, partitions
from tracker.budgets.counters import KEY_COLUMNS
from tracker.budgets.models import Budget, Counter
from tracker.budgets.overrides import find_exception
from tracker.budgets.run_partitions import RunScope, list_run_partitions, query_run_totals
from tracker.common.timestamps import now_us
from tracker.db import bulk, sql
from tracker.db.planner_hints import force_row_filter
from tracker.runs.labels import LabelSetField
from tracker.runs.models import Run
from tracker.runs.totals import TOTALS_COLUMNS, ZERO_TOTALS, Totals

_MAX_COMPOUND_SELECTS = 400  # SQLite allows 500
_HAS_USER_SQL = "AND \"user\" > ''"  # the condition of the partial indexes by spend
_SPENT_SQL = {"usd": "cost_nanos", "tokens": "input_tokens + output_tokens"}


@dataclass(frozen=True)
class BudgetStatus:
    """The state of one partition of a budget. Amounts are in the budget's unit."""

    budget: Budget
    partition: partitions.BudgetPartition
    totals: Totals
    held: int
    limit: int  # including grants
    resets_us: int | None
    is_before_budget: bool = False  # the period or run finished before the budget was created, so it had no limit
    overridden_by: Budget | None = None  # the exception that applied instead

    @property
    def has_limit(self) -> bool:
        return not (self.is_before_budget or self.overridden_by)

    @property
    def spent(self) -> int:
        return self.budget.get_spent(self.totals)

    @property
    def granted(self) -> int:
        return self.limit - self.budget.limit

    @property
    def remaining(self) -> int:
        return max(0, self.limit - self.spent - self.held)

    @property
    def is_over(self) -> bool:
        return self.spent > self.limit and self.has_limit

    @property
    def percent(self) -> float:
        return 100 * self.spent / self.limit


class PartitionUsage(NamedTuple):
    budget: Budget
    partition: partitions.BudgetPartition
    totals: Totals


def list_current_statuses(budget: Budget, zone: ZoneInfo, count: int = 50) -> list[BudgetStatus]:
    """Return the `count` most used partitions of the current period, or runs in progress for a `run` budget.

    Partitions that an exception replaces are omitted. A budget with no usage has one status, with zero totals.
    """
    return _list_current_statuses([budget], zone, count)


def get_most_used_partition(budget: Budget, zone: ZoneInfo) -> BudgetStatus:
    """Return the status of the budget's most used current partition, which represents the budget in summaries."""
    [status] = _list_current_statuses([budget], zone, 1)
    return status


def list_most_used_partitions(budgets: Iterable[Budget], zone: ZoneInfo) -> list[BudgetStatus]:
    """Return `get_most_used_partition` for each of one project's `budgets`, in a constant number of queries."""
    return _list_current_statuses(list(budgets), zone, 1)


def list_statuses_by_percent_used(project_id: int, zone: ZoneInfo, count: int) -> list[BudgetStatus]:
    """Return a status for each of the project's `count` budgets that are closest to their limits, closest first."""
    usages = _list_current_usages(list(Budget.objects.filter(project_id=project_id).order_by("id")), zone, 1)
    limits = partitions.query_limits([(usage.budget, usage.partition) for usage in usages])
    closest = nlargest(count, zip(usages, limits, strict=True), key=lambda pair: _get_spent(pair[0]) / pair[1])
    return build_statuses([usage for usage, _ in closest], zone)


def query_statuses(keys: Sequence[tuple[Budget, partitions.BudgetPartition]], zone: ZoneInfo) -> list[BudgetStatus]:
    """Return the status of each of the given partitions. All budgets must belong to one project."""
    if not keys:
        return []
    run_partitions = [partition for _, partition in keys if partition.trace_id]
    totals_by_run_partition = query_run_totals(keys[0][0].project_id, run_partitions)
    totals_by_counter_key = _query_counter_totals(key for key in keys if not key[1].trace_id)
    usages = [
        PartitionUsage(
            budget,
            partition,
            totals_by_run_partition.get(partition)
            or totals_by_counter_key.get((budget.counter_set_id, partition), ZERO_TOTALS),
        )
        for budget, partition in keys
    ]
    return build_statuses(usages, zone)


def find_covered_runs(budget: Budget) -> QuerySet[Run]:
    """Return the runs that a `run` budget covers."""
    return Run.objects.filter_visible().filter(_build_scope_filter(budget))


def find_covered_running_runs(budget: Budget) -> QuerySet[Run]:
    """Return the runs in progress that a `run` budget covers."""
    return filter_running_runs(_build_scope_filter(budget))


def filter_running_runs(condition: Q) -> QuerySet[Run]:
    """Return the runs in progress that match `condition`, through the small partial index of running runs."""
    return Run.objects.filter(force_row_filter(condition), expires_us__gt=0)


def _build_scope_filter(budget: Budget) -> Q:
    """Return the filter for the runs in a budget's scope: `BudgetIndex.find_covering`, inverted for SQL."""
    condition = Q(project_id=budget.project_id)
    if budget.agent not in (ALL, EACH):
        condition &= _build_agent_filter(budget)
    if budget.tag:
        is_prefix = split_tag(budget.tag)[1] == EACH
        label = budget.tag.removesuffix(EACH) if is_prefix else budget.tag
        condition &= LabelSetField.build_filter("labels", "tag", label, is_prefix=is_prefix)
    if budget.user == EACH:
        condition &= Q(user__gt="")
    elif budget.user != ALL:
        condition &= Q(user=budget.user)
    return condition


def _build_agent_filter(budget: Budget) -> Q:
    name = budget.agent.removesuffix(EACH) if budget.matches_prefix else budget.agent
    # `startswith` ignores letter case on SQLite.
    condition = Q(Exact(Left("agent", len(name)), name)) if budget.matches_prefix else Q(agent=name)
    if covers_sub_agent_runs(budget):
        condition |= LabelSetField.build_filter("labels", "agent", name, is_prefix=budget.matches_prefix)
    return condition


def _list_current_statuses(budgets: Sequence[Budget], zone: ZoneInfo, count: int) -> list[BudgetStatus]:
    return build_statuses(_list_current_usages(budgets, zone, count), zone)


def _list_current_usages(budgets: Sequence[Budget], zone: ZoneInfo, count: int) -> list[PartitionUsage]:
    at_us = now_us()
    period_budgets = [budget for budget in budgets if budget.period != Budget.Period.RUN]
    run_budgets = [budget for budget in budgets if budget.period == Budget.Period.RUN]
    default_ids = [budget.id for budget in budgets if budget.allows_exceptions]
    exceptions = list(Budget.objects.filter(overrides__in=default_ids))
    usages_by_budget = _query_top_counters(period_budgets, exceptions, at_us, zone, count)
    usages_by_budget |= _query_top_runs(run_budgets, exceptions, count)
    usages = []
    for budget in budgets:
        if usages_by_budget.get(budget):
            usages += usages_by_budget[budget]
        else:
            usages.append(PartitionUsage(budget, _get_scope_partition(budget, at_us, zone), ZERO_TOTALS))
    return usages


def _get_scope_partition(budget: Budget, at_us: int, zone: ZoneInfo) -> partitions.BudgetPartition:
    """Return the only current partition of `budget` or, if it has several, one that has its patterns as names."""
    if budget.period == Budget.Period.RUN:
        return partitions.BudgetPartition()
    return partitions.get_partition(budget, at_us, budget.agent, budget.user, {}, "", zone)


def _query_counter_totals(
    keys: Iterable[tuple[Budget, partitions.BudgetPartition]],
) -> dict[tuple[int, partitions.BudgetPartition], Totals]:
    """Return the totals of the partitions that have a counter, by `counter_set_id` and partition."""
    counter_keys = {(budget.counter_set_id, item.start_us, item.agent, item.user, item.tag) for budget, item in keys}
    rows = bulk.select_by_keys(Counter, (*KEY_COLUMNS, *TOTALS_COLUMNS), KEY_COLUMNS, counter_keys)
    return dict(map(_parse_counter_row, rows))


def _parse_counter_row(row: Sequence[Any]) -> tuple[tuple[int, partitions.BudgetPartition], Totals]:
    budget_id, start_us, agent, user, tag, *totals = row
    return (budget_id, partitions.BudgetPartition(start_us, agent, user, tag=tag)), Totals._make(totals)


def _query_top_counters(
    budgets: Sequence[Budget], exceptions: Sequence[Budget], at_us: int, zone: ZoneInfo, count: int
) -> dict[Budget, list[PartitionUsage]]:
    """Return each budget's `count` highest counters in the period that contains `at_us`, without overridden ones."""
    keys = [(budget, _get_scope_partition(budget, at_us, zone)) for budget in budgets if not budget.is_partitioned]
    totals_by_key = _query_counter_totals(keys)
    usages_by_budget = {
        budget: [PartitionUsage(budget, partition, totals_by_key.get((budget.counter_set_id, partition), ZERO_TOTALS))]
        for budget, partition in keys
    }
    index = BudgetIndex(exceptions)
    exception_counts = collections.Counter(exception.overrides_id for exception in exceptions)
    row_counts = {budget: count + exception_counts[budget.id] for budget in budgets if budget.is_partitioned}
    while row_counts:
        next_row_counts = {}
        for budget, usages in _query_highest_counters(row_counts, at_us, zone).items():
            applicable = [usage for usage in usages if not find_exception(index, budget, usage.partition)]
            usages_by_budget[budget] = nlargest(count, applicable, key=_get_spent)
            if len(applicable) < count and len(usages) == row_counts[budget]:  # an exception replaces many partitions
                next_row_counts[budget] = 20 * len(usages)
        row_counts = next_row_counts
    return usages_by_budget


def _query_highest_counters(
    row_counts: Mapping[Budget, int], at_us: int, zone: ZoneInfo
) -> dict[Budget, list[PartitionUsage]]:
    """Return the given number of each budget's counters. A LIMIT is far faster than a rank among 100,000 end users."""
    budgets_by_set_id = {budget.counter_set_id: budget for budget in row_counts}
    usages_by_budget: defaultdict[Budget, list[PartitionUsage]] = defaultdict(list)
    for batch in batched(row_counts, _MAX_COMPOUND_SELECTS, strict=False):
        selects = (
            f"SELECT {sql.quote_columns((*KEY_COLUMNS, *TOTALS_COLUMNS))} FROM budgets_counter WHERE id IN ("
            f"SELECT id FROM budgets_counter WHERE budget_id = {budget.counter_set_id:d} "
            f"AND start_us = {partitions.get_partition_start_us(budget, at_us, zone):d} "
            f"{_HAS_USER_SQL if budget.user else ''} "
            f"ORDER BY {_SPENT_SQL[budget.unit]} DESC, id LIMIT {row_counts[budget]:d})"
            for budget in batch
        )
        for (set_id, partition), totals in map(_parse_counter_row, sql.run_query(" UNION ALL ".join(selects))):
            budget = budgets_by_set_id[set_id]
            usages_by_budget[budget].append(PartitionUsage(budget, partition, totals))
    return usages_by_budget


def _query_top_runs(
    budgets: Sequence[Budget], exceptions: Sequence[Budget], count: int
) -> dict[Budget, list[PartitionUsage]]:
    """Return each `run` budget's `count` runs in progress with the highest spend, without overridden ones."""
    if not budgets:
        return {}
    project_id = budgets[0].project_id
    index = BudgetIndex({*budgets, *exceptions})
    usages = []
    for row in filter_running_runs(Q(project_id=project_id)).values_list(*RunScope._fields, *TOTALS_COLUMNS):
        totals = Totals._make(row[len(RunScope._fields) :])
        run = RunScope._make(row[: len(RunScope._fields)])
        usages += [PartitionUsage(*key, totals) for key in list_run_partitions(index, run)]
    part_totals = query_run_totals(project_id, [usage.partition for usage in usages if usage.partition.is_part_of_run])
    usages_by_budget: defaultdict[Budget, list[PartitionUsage]] = defaultdict(list)
    for budget, partition, totals in usages:
        usages_by_budget[budget].append(PartitionUsage(budget, partition, part_totals.get(partition, totals)))
    return {budget: nlargest(count, usages_by_budget[budget], key=_get_spent) for budget in budgets}


def _get_spent(usage: PartitionUsage) -> int:
    return usage.budget.get_spent(usage.totals)


def build_statuses(usages: Sequence[PartitionUsage], zone: ZoneInfo) -> list[BudgetStatus]:
    budget_partitions = [(usage.budget, usage.partition) for usage in usages]
    held_amounts = hold_queries.query_held_amounts(budget_partitions, zone)
    limits_with_grants = partitions.query_limits(budget_partitions)
    return [
        BudgetStatus(
            budget=usage.budget,
            partition=usage.partition,
            totals=usage.totals,
            held=held,
            limit=limit,
            resets_us=partitions.get_reset_time_us(usage.budget, usage.partition, zone),
        )
        for usage, held, limit in zip(usages, held_amounts, limits_with_grants, strict=True)
    ]
