"""Relates occurrences to budget periods by time, so that they still match after the time zone has changed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from runtab.core.tags import parse_tags
from tracker.alerts.models import Occurrence
from tracker.alerts.rules.context import RuleContext, build_dedup_key
from tracker.budgets import status, versions
from tracker.budgets.counters import get_budget_index
from tracker.budgets.models import Budget
from tracker.budgets.overrides import find_exception
from tracker.budgets.partitions import BudgetPartition, get_partition, get_partition_start_us, get_reset_time_us
from tracker.budgets.status import BudgetStatus
from tracker.common.timestamps import to_datetime, to_us


def build_partition_dedup_key(kind: str, budget: Budget, partition: BudgetPartition) -> str:
    """Return the key of the partition's agent, end user and tag. The period's start belongs in the dedup stage."""
    names = (partition.agent, partition.user, *([partition.tag] if partition.tag else ()))
    return build_dedup_key(kind, budget.id, f"{budget.unit}/{budget.period}", 0, *names)


def build_partition_facts(context: RuleContext, budget: Budget, partition: BudgetPartition) -> dict[str, Any]:
    end_us = get_reset_time_us(budget, partition, context.project.zone)
    period_end = to_datetime(end_us).isoformat() if end_us else None
    facts = {"budget_id": budget.id, "user": partition.user, "period_end": period_end}
    return facts | {"tag": partition.tag} if partition.tag else facts


def load_reported(
    context: RuleContext, kind: str, partitions: Iterable[tuple[Budget, BudgetPartition]]
) -> Mapping[tuple[str, int], list[Occurrence]]:
    """Return the occurrences of `kind` about `partitions`, by dedup key and period start, as a `defaultdict`."""
    partitions = list(partitions)
    budgets_by_key = {build_partition_dedup_key(kind, budget, partition): budget for budget, partition in partitions}
    occurrences = Occurrence.objects.filter(
        project_id=context.project.id,
        dedup_key__in=budgets_by_key,
        created_at__gte=to_datetime(min((partition.start_us for _, partition in partitions), default=0)),
    )
    reported = defaultdict(list)
    for occurrence in occurrences:
        budget = budgets_by_key[occurrence.dedup_key]
        start_us = get_partition_start_us(budget, _get_time_in_period_us(occurrence), context.project.zone)
        reported[occurrence.dedup_key, start_us].append(occurrence)
    return reported


def query_current_statuses(
    context: RuleContext, kind: str, occurrences: Iterable[Occurrence]
) -> dict[Occurrence, BudgetStatus]:
    """Return the status of each occurrence's partition, unless its period has ended, or it is overridden or gone."""
    zone = context.project.zone
    partitions = {}
    for occurrence in occurrences:
        budget = versions.find_current_budget(context.project, occurrence.facts["budget_id"])
        if budget is None:
            continue
        user = occurrence.facts.get("user", budget.user)
        tags = parse_tags([occurrence.facts.get("tag", "")])
        partition = get_partition(budget, _get_time_in_period_us(occurrence), occurrence.agent, user, tags, "", zone)
        if find_exception(get_budget_index(context.project), budget, partition):
            continue
        is_current = partition.start_us == get_partition_start_us(budget, context.now_us, zone)
        if is_current and build_partition_dedup_key(kind, budget, partition) == occurrence.dedup_key:
            partitions[occurrence] = (budget, partition)
    return dict(zip(partitions, status.query_statuses(list(partitions.values()), zone), strict=True))


def _get_time_in_period_us(occurrence: Occurrence) -> int:
    """Return when the occurrence was reported or, if a late step caused it, the last instant of its period."""
    created_us = to_us(occurrence.created_at)
    period_end = occurrence.facts.get("period_end")
    return min(created_us, to_us(datetime.fromisoformat(period_end)) - 1) if period_end else created_us
