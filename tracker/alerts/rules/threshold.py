"""Alerts when the spend of a period or run reaches one of its budget's thresholds. Held amounts do not count as spend.

The end users or tag values that reach one threshold share an alert.
"""

from collections.abc import Iterator, Sequence
from decimal import Decimal

from runtab.core.budget import split_tag
from tracker.alerts.models import Alert, Occurrence
from tracker.alerts.rules import budget_periods, messages, run_threshold
from tracker.alerts.rules.base import Rule, Trigger
from tracker.alerts.rules.context import MAX_ALERT_AGE_US, RuleContext, build_dedup_key
from tracker.budgets import versions
from tracker.budgets.models import Budget
from tracker.budgets.overrides import find_exception
from tracker.budgets.partitions import BudgetPartition, get_counter_partition, get_reset_time_us, query_limits
from tracker.budgets.status import PartitionUsage
from tracker.common import page_urls
from tracker.common.amount_parser import serialize_amount
from tracker.common.timestamps import to_datetime

KIND = run_threshold.KIND


def find_alerts(context: RuleContext) -> Iterator[Alert]:
    yield from run_threshold.find_alerts(context)
    candidates = list(_find_candidates(context))
    if not candidates:
        return
    partitions = [(candidate.budget, candidate.partition) for candidate in candidates]
    reported = budget_periods.load_reported(context, KIND, partitions)
    described_groups = set()
    for (budget, partition, totals), limit in zip(candidates, query_limits(partitions), strict=True):
        spent = budget.get_spent(totals)
        percent = budget.find_threshold(spent, limit)
        dedup_key = budget_periods.build_partition_dedup_key(KIND, budget, partition)
        occurrences = reported[dedup_key, partition.start_us]
        call_count = totals.model_calls + totals.tool_calls
        past_period = _describe_past_period(context, budget, partition)
        threshold_amount = Decimal(serialize_amount(limit * percent // 100, budget.unit))
        # A threshold alerts again if a higher limit has moved it above the spend that was reported, or if its alert
        # was resolved and the current period has had new calls.
        is_reported = any(
            occurrence.facts["threshold"] >= percent
            and Decimal(occurrence.facts["spent"]) >= threshold_amount
            and (past_period or not occurrence.resolved_at or call_count <= occurrence.facts.get("calls", 0))
            for occurrence in occurrences
        )
        if not percent or is_reported:
            continue
        reached = f"reached {percent}% of their {messages.describe_budget(budget)}"
        alert = Alert(
            dedup_key=dedup_key,
            dedup_stage=f"{partition.start_us} {percent}% of {limit} #{len(occurrences)}",
            severity=messages.get_threshold_severity(percent),
            agent=partition.agent,
            title=f"{messages.describe_partition_owner(partition)} has reached {percent}% of its "
            f"{messages.describe_budget(budget)}{past_period}: "
            f"{budget.format_amount(spent)} of {budget.format_amount(limit)}",
            link=page_urls.build_budget_url(context.project.id, budget.id),
            facts={
                **budget_periods.build_partition_facts(context, budget, partition),
                "threshold": percent,
                "calls": call_count,
                **messages.build_amount_facts(budget.unit, spent=spent, limit=limit),
            },
        )
        if partition.user or (partition.tag and partition.tag != budget.tag):
            alert.group_key = build_dedup_key(KIND, budget.id, partition.start_us, percent, budget.limit)
            of_agent = f" of {partition.agent}" if partition.agent else ""
            spenders = "end users" if partition.user else f"values of the tag {split_tag(partition.tag)[0]}"
            alert.group_title = (
                f"{spenders}{of_agent} have {reached} of {budget.format_amount(budget.limit)}{past_period}"
            )
        # The detail costs a query, and only that of a group's first occurrence is stored.
        if not alert.group_key or (alert.group_key, alert.agent) not in described_groups:
            described_groups.add((alert.group_key, alert.agent))
            alert.detail = messages.describe_top_cost_in_partition(context.project, budget, partition)
        yield alert


def find_resolved(context: RuleContext, occurrences: Sequence[Occurrence]) -> Iterator[Occurrence]:
    """Yield those whose period has ended, or whose threshold is no longer the highest that its spend has reached."""
    yield from run_threshold.find_resolved(context, [item for item in occurrences if "run_id" in item.facts])
    period_occurrences = [item for item in occurrences if "run_id" not in item.facts]
    statuses = budget_periods.query_current_statuses(context, KIND, period_occurrences)
    for occurrence in period_occurrences:
        status = statuses.get(occurrence)
        if not status or status.budget.find_threshold(status.spent, status.limit) != occurrence.facts["threshold"]:
            yield occurrence


def _find_candidates(context: RuleContext) -> Iterator[PartitionUsage]:
    """Yield the changed counters of current and recent periods that reach a threshold before grants are added."""
    for counter in context.counters:
        partition = get_counter_partition(counter)
        budget = counter.budget
        period_end_us = get_reset_time_us(budget, partition, context.project.zone)
        if period_end_us and period_end_us <= context.now_us:
            budget_versions = versions.get_versions_by_budget_id(context.project)[budget.id]
            version = versions.find_period_version(budget_versions, period_end_us)
            is_recent = period_end_us > context.now_us - MAX_ALERT_AGE_US
            if not (is_recent and version.exists and version.budget.counter_definition == budget.counter_definition):
                continue
            budget = version.budget
        totals = counter.totals
        has_threshold = budget.find_threshold(budget.get_spent(totals), budget.limit)
        if has_threshold and not find_exception(
            versions.get_index_at(context.project, period_end_us), budget, partition
        ):
            yield PartitionUsage(budget, partition, totals)


def _describe_past_period(context: RuleContext, budget: Budget, partition: BudgetPartition) -> str:
    """Return a phrase that identifies the period if it has ended, or "" for the current one.

    Late steps can reach a threshold in a past period, which the reader must not mistake for the current one.
    """
    period_end_us = get_reset_time_us(budget, partition, context.project.zone)
    if period_end_us is None or period_end_us > context.now_us:
        return ""
    start = to_datetime(partition.start_us, context.project.zone)
    return f" for the {budget.period} from {start:%a} {start.day} {start:%b, %H:%M %Z}"


RULE = Rule(
    kind=KIND,
    label="Budget threshold",
    description="A budget reaches one of its thresholds",
    trigger=Trigger.CHANGE,
    find_alerts=find_alerts,
    find_resolved=find_resolved,
)
