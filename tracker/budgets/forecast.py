"""Burn-down series and spend forecasts for a budget, and limits suggested from past spend."""

from typing import NamedTuple

from runtab.core.budget import BudgetIndex
from tracker.accounts.project_lock import ProjectState
from tracker.budgets.models import Budget
from tracker.budgets.partition_usage import SPENT_COLUMNS, compute_spent, query_partition_usage
from tracker.budgets.partitions import BudgetPartition
from tracker.budgets.run_partitions import RunScope, list_run_partitions, query_run_totals
from tracker.budgets.status import BudgetStatus, find_covered_runs
from tracker.columnar.arrays import Array, np
from tracker.common.timestamps import DAY_US, HOUR_US, SLOT_US, get_period_bounds, now_us
from tracker.usage.forecast import forecast_period_total
from tracker.usage.queries import STEP_DIMENSIONS, GroupField, UsageFilter, query_usage

MAX_SAMPLE_RUNS = 1000
MAX_SAMPLE_STEPS = 10_000  # for a budget on parts of runs, whose spend is summed from their steps
MIN_SAMPLE_RUNS = 20
SUGGESTION_PERCENTILE = 95
SUGGESTION_HEADROOM = 1.25

# How much history a suggestion is based on, by budget period.
_LOOKBACK_DAYS = {"hour": 7, "day": 30, "week": 91, "month": 366}
# The rollup group of a burn-down series and its duration, by budget period.
_RESOLUTIONS: dict[str, tuple[GroupField, int]] = {
    "hour": ("slot", SLOT_US),
    "day": ("slot", SLOT_US),
    "week": ("hour", HOUR_US),
    "month": ("day", DAY_US),
    "total": ("day", DAY_US),
}
# A suggested limit is one of these, multiplied by a power of ten.
_ROUND_NUMBERS = (10, 12, 15, 20, 25, 30, 40, 50, 60, 75, 100)


class Forecast(NamedTuple):
    total: int  # the projected spend at the end of the period
    runs_out_us: int | None  # when spend is projected to reach the limit; None if it already has, or will not


class SpendPoint(NamedTuple):
    at_us: int
    spent: int  # cumulative


class BurnDown(NamedTuple):
    points: list[SpendPoint]
    forecast: int | None = None
    runs_out_us: int | None = None


class LimitSuggestion(NamedTuple):
    samples: int  # the number of past runs or periods with any spend
    median: int
    peak: int
    suggested: int
    trips: int  # the number of samples over the budget's limit, or over `suggested` if it has none


def build_burn_down(status: BudgetStatus, project: ProjectState) -> BurnDown:
    """Return the partition's cumulative spend up to now, with its forecast. Not for a `run` budget."""
    current_us = now_us()
    group, bucket_us = _RESOLUTIONS[status.budget.period]
    spend_by_bucket = query_spend_by_bucket(group, status, project, status.partition.start_us, status.resets_us)

    spent = 0
    points = [SpendPoint(status.partition.start_us or min(spend_by_bucket, default=current_us), spent)]
    for start_us, amount in spend_by_bucket.items():
        points.append(SpendPoint(start_us, spent))
        spent += amount
        points.append(SpendPoint(min(start_us + bucket_us, current_us), spent))
    points.append(SpendPoint(current_us, spent))
    distinct_points = list(dict.fromkeys(points))

    projection = compute_forecast(status, project, current_us)
    if projection is None:
        return BurnDown(distinct_points)
    return BurnDown(distinct_points, forecast=projection.total, runs_out_us=projection.runs_out_us)


def compute_forecast(status: BudgetStatus, project: ProjectState, at_us: int) -> Forecast | None:
    """Project the partition's spend at `at_us` to the end of its period, or return None if there is too little data."""

    def query_spend(since_us: int, until_us: int) -> int:
        return sum(query_spend_by_bucket("day", status, project, since_us, until_us).values())

    end_us = status.resets_us
    if not end_us or not status.partition.start_us <= at_us < end_us:
        return None
    total = forecast_period_total(status.spent, status.budget.period, at_us, project.zone, query_spend)
    if total is None:
        return None
    if not status.spent < status.limit < total:
        return Forecast(total, runs_out_us=None)
    time_to_limit_us = (end_us - at_us) * (status.limit - status.spent) // (total - status.spent)
    return Forecast(total, runs_out_us=at_us + time_to_limit_us)


def query_spend_by_bucket(
    group: GroupField, status: BudgetStatus, project: ProjectState, since_us: int, until_us: int | None
) -> dict[int, int]:
    """Return the spend of the partition's agent, end user and tag by the start of each slot, hour or day, in order."""
    agent = status.partition.agent or None
    user = status.partition.user or None
    dimensions = [*STEP_DIMENSIONS]
    if agent and status.budget.sub_agents:
        dimensions = [*dimensions, "delegated"]
    filters = UsageFilter(agent=agent, user=user, tags=status.partition.tags)
    usage = query_usage(project, since_us, until_us, by=[group], dimensions=dimensions, filters=filters)
    return {start_us: status.budget.get_spent(usage[start_us,].totals) for (start_us,) in sorted(usage)}


def suggest_limit(draft: Budget, project: ProjectState) -> LimitSuggestion | None:
    """Suggest a limit for `draft`, which may be unsaved and have no limit. Returns None if there is no past spend."""
    past_amounts = _query_past_amounts(draft, project)
    samples = np.sort(past_amounts[past_amounts != 0])
    if not len(samples):
        return None
    suggested = _round_up(int(samples[len(samples) * SUGGESTION_PERCENTILE // 100]) * SUGGESTION_HEADROOM)
    limit = draft.limit or suggested
    return LimitSuggestion(
        samples=len(samples),
        median=int(samples[len(samples) // 2]),
        peak=int(samples[-1]),
        suggested=suggested,
        trips=int(np.sum(samples > limit)),
    )


def _query_past_amounts(draft: Budget, project: ProjectState) -> Array:
    """Return the spend of the budget's recent runs or partitions."""
    if draft.period == Budget.Period.RUN:
        totals_by_partition = query_run_totals(project.id, _sample_run_partitions(draft), SPENT_COLUMNS[draft.unit])
        return np.array([*map(draft.get_spent, totals_by_partition.values())])
    since_us = None
    if lookback_days := _LOOKBACK_DAYS.get(draft.period):
        since_us, _ = get_period_bounds(draft.period, now_us() - lookback_days * DAY_US, project.zone)
    return compute_spent(draft, query_partition_usage(draft, project, since_us, None, SPENT_COLUMNS[draft.unit]))


def _sample_run_partitions(draft: Budget) -> list[BudgetPartition]:
    """Return the partitions that a `run` budget would have had in the latest runs."""
    index = BudgetIndex([draft])
    runs = find_covered_runs(draft).order_by("-started_us")[:MAX_SAMPLE_RUNS]
    partitions: list[BudgetPartition] = []
    summed_step_count = 0
    for step_count, *scope in runs.values_list("step_count", *RunScope._fields):
        run_partitions = [partition for _, partition in list_run_partitions(index, RunScope._make(scope))]
        partitions += run_partitions
        if any(partition.is_part_of_run for partition in run_partitions):
            summed_step_count += step_count
        if summed_step_count >= MAX_SAMPLE_STEPS and len(partitions) >= MIN_SAMPLE_RUNS:
            break
    return partitions


def _round_up(amount: float) -> int:
    scale = 10 ** max(0, len(str(int(amount))) - 2)
    return int(next(number for number in _ROUND_NUMBERS if number * scale >= amount) * scale)
