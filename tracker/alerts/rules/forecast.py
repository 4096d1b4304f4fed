"""Alerts when, at its current rate of spend, a budget will be exhausted before its period ends."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from runtab.core.budget import EACH
from tracker.alerts.models import Alert, Occurrence, Severity
from tracker.alerts.rules import budget_periods, messages
from tracker.alerts.rules.base import Rule, Trigger
from tracker.alerts.rules.context import RuleContext
from tracker.budgets import forecast, status
from tracker.budgets.models import Budget
from tracker.common import page_urls
from tracker.common.timestamps import get_period_bounds, to_datetime
from tracker.usage.queries import GroupField

KIND = "forecast"

# A single burst does not establish a rate, so at least MIN_ACTIVE_BUCKETS of a period's buckets must have spend.
_BUCKET_BY_PERIOD: dict[str, GroupField] = {
    Budget.Period.DAY: "hour",
    Budget.Period.WEEK: "day",
    Budget.Period.MONTH: "day",
}
MIN_ACTIVE_BUCKETS = 3
MIN_OVERSPEND_RATIO = 1.1  # of the forecast to the limit
MAX_PARTITIONS = 200  # per budget; the most used ones are evaluated


def find_alerts(context: RuleContext) -> Iterator[Alert]:
    budgets = Budget.objects.filter(project_id=context.project.id, period__in=_BUCKET_BY_PERIOD).exclude(user=EACH)
    for budget in budgets:
        yield from _find_budget_alerts(context, budget)


def _find_budget_alerts(context: RuleContext, budget: Budget) -> Iterator[Alert]:
    """Yield an alert for each partition of `budget` whose forecast exceeds its limit."""
    project = context.project
    start_us, end_us = get_period_bounds(budget.period, context.now_us, project.zone)
    candidates = [
        budget_status
        for budget_status in status.list_current_statuses(budget, project.zone, MAX_PARTITIONS)
        if _is_ahead_of_limit(context, budget_status, MIN_OVERSPEND_RATIO)
    ]
    reported = budget_periods.load_reported(context, KIND, ((budget, candidate.partition) for candidate in candidates))
    for budget_status in candidates:
        dedup_key = budget_periods.build_partition_dedup_key(KIND, budget, budget_status.partition)
        if reported[dedup_key, start_us]:
            continue
        spend_by_bucket = forecast.query_spend_by_bucket(
            _BUCKET_BY_PERIOD[budget.period], budget_status, project, start_us, end_us
        )
        if sum(1 for amount in spend_by_bucket.values() if amount) < MIN_ACTIVE_BUCKETS:
            continue
        prediction = forecast.compute_forecast(budget_status, project, context.now_us)
        if not prediction or not prediction.runs_out_us:
            continue
        if prediction.total <= MIN_OVERSPEND_RATIO * budget_status.limit:
            continue
        partition = budget_status.partition
        exhausted_at = _format_exhaustion_time(budget, to_datetime(prediction.runs_out_us, project.zone))
        amount_facts = messages.build_amount_facts(
            budget.unit, spent=budget_status.spent, limit=budget_status.limit, expected=prediction.total
        )
        yield Alert(
            dedup_key=dedup_key,
            dedup_stage=str(start_us),
            severity=Severity.INFO,
            agent=partition.agent,
            title=f"{messages.describe_partition_owner(partition)} is on course to use up its "
            f"{messages.describe_budget(budget)} around {exhausted_at}: "
            f"{budget.format_amount(budget_status.spent)} of {budget.format_amount(budget_status.limit)} so far",
            detail=f"This {budget.period} would come to {budget.format_amount(prediction.total)}. "
            f"{messages.describe_top_cost_in_partition(project, budget, partition)}",
            link=page_urls.build_budget_url(project.id, budget.id),
            facts=budget_periods.build_partition_facts(context, budget, partition) | amount_facts,
        )


def _is_ahead_of_limit(context: RuleContext, budget_status: status.BudgetStatus, min_ratio: float) -> bool:
    """Return whether a linear projection exceeds `min_ratio` times the limit, and no threshold has been reached."""
    start_us, end_us = get_period_bounds(budget_status.budget.period, context.now_us, context.project.zone)
    elapsed_fraction = (context.now_us - start_us + 1) / (end_us - start_us)
    is_ahead = min_ratio * elapsed_fraction * budget_status.limit < budget_status.spent < budget_status.limit
    return is_ahead and not budget_status.budget.find_threshold(budget_status.spent, budget_status.limit)


def _format_exhaustion_time(budget: Budget, time: datetime) -> str:
    return f"{time:%H:00 %Z}" if budget.period == Budget.Period.DAY else f"{time:%a} {time.day} {time:%b}"


def find_resolved(context: RuleContext, occurrences: Sequence[Occurrence]) -> Iterator[Occurrence]:
    """Yield those whose period has ended, that a threshold supersedes, or whose spend rate now fits the limit."""
    statuses = budget_periods.query_current_statuses(context, KIND, occurrences)
    for occurrence in occurrences:
        if occurrence not in statuses or not _is_ahead_of_limit(context, statuses[occurrence], min_ratio=1):
            yield occurrence


RULE = Rule(
    kind=KIND,
    label="Budget forecast",
    description="A budget is on course to run out early",
    trigger=Trigger.TREND,
    find_alerts=find_alerts,
    find_resolved=find_resolved,
    resolution_trigger=Trigger.CHANGE,
)
