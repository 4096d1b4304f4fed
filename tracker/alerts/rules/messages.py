"""Phrases and facts that several rules share, including the sentence that names the largest cost."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from django.db.models import Case, Sum, When
from django.db.models.functions import Greatest

from runtab.core.money import format_amount
from runtab.core.tags import Tags
from tracker.accounts.project_lock import ProjectState
from tracker.alerts.models import Severity
from tracker.budgets import counters, partitions
from tracker.budgets.models import Budget
from tracker.budgets.partitions import BudgetPartition
from tracker.common.amount_parser import serialize_amount
from tracker.runs.labels import LabelSetField
from tracker.runs.models import TOTAL_TOKENS, Run, Step
from tracker.usage.queries import UsageFilter, query_usage
from tracker.usage.row_source import MAX_TIMESTAMP_US

_PERIOD_ADJECTIVES = {
    "run": "per-run",
    "hour": "hourly",
    "day": "daily",
    "week": "weekly",
    "month": "monthly",
    "total": "total",
}


class _CostItem(NamedTuple):
    """One agent's use of one model or tool. Items are ordered by `amount`, in nano-dollars or tokens."""

    amount: int
    agent: str
    name: str
    call_count: int


def describe_partition_owner(partition: BudgetPartition) -> str:
    """Return the end user, tag, agent or project of `partition`, as the subject of a sentence."""
    of_agent = f" of {partition.agent}" if partition.agent else ""
    if partition.user:
        return f"End user {partition.user}{of_agent}" + (f" under {partition.tag}" if partition.tag else "")
    if partition.tag:
        return f"Tag {partition.tag}{of_agent}"
    return partition.agent or "The project"


def describe_budget(budget: Budget) -> str:
    return f"{_PERIOD_ADJECTIVES[budget.period]} budget"


def get_threshold_severity(percent: int) -> Severity:
    return Severity.CRITICAL if percent >= 100 else Severity.WARNING


def build_amount_facts(unit: str, **amounts: int) -> dict[str, Any]:
    """Return `unit` and `amounts` in the API's format: USD as a decimal string, and tokens as a number."""
    return {"unit": str(unit), **{name: serialize_amount(amount, unit) for name, amount in amounts.items()}}


def describe_top_cost_in_runs(unit_by_run_id: Mapping[int, str]) -> dict[int, str]:
    """Describe the most expensive model or tool of each run, measured in that run's unit."""
    if not unit_by_run_id:
        return {}
    rows = (
        Step.objects.filter(run_id__in=unit_by_run_id)
        .exclude(cost_nanos=0, input_tokens=0, output_tokens=0)
        .values_list("run_id", "agent", Case(When(kind="tool", then="name"), default="model"))
        .annotate(calls=Sum(Greatest("model_calls", "tool_calls")), cost=Sum("cost_nanos"), tokens=Sum(TOTAL_TOKENS))
    )
    items_by_run_id: dict[int, list[_CostItem]] = {run_id: [] for run_id in unit_by_run_id}
    for run_id, agent, name, call_count, cost_nanos, token_count in rows:
        amount = cost_nanos if unit_by_run_id[run_id] == Budget.Unit.USD else token_count
        items_by_run_id[run_id].append(_CostItem(int(amount), agent, name, int(call_count)))
    return {run_id: _describe_top_item(items, unit_by_run_id[run_id]) for run_id, items in items_by_run_id.items()}


def describe_top_cost_in_range(
    project: ProjectState, since_us: int, until_us: int | None, agent: str | None, unit: str, tags: Tags | None = None
) -> str:
    """Describe the most expensive model or tool in a time range, for `agent` or for all agents, and `tags`."""
    get_amount = Budget(unit=unit).get_spent
    items = []
    usage = query_usage(
        project, since_us, until_us, by=["agent", "name"], filters=UsageFilter(agent=agent, tags=tags or {})
    )
    for (agent_name, name), aggregate in usage.items():
        totals = aggregate.totals
        items.append(_CostItem(get_amount(totals), agent_name, name, totals.model_calls or totals.tool_calls))
    return _describe_top_item(items, unit)


def describe_top_cost_in_partition(project: ProjectState, budget: Budget, partition: BudgetPartition) -> str:
    """Describe the most expensive model or tool in a budget partition or, for an end user, the most expensive run."""
    until_us = partitions.get_reset_time_us(budget, partition, project.zone)
    if not partition.user:
        return describe_top_cost_in_range(
            project, partition.start_us, until_us, partition.agent or None, budget.unit, partition.tags
        )
    # Rollups do not split an end user's spend by model, but runs are indexed by end user.
    runs = Run.objects.filter(
        project_id=project.id,
        user=partition.user,
        started_us__gte=partition.start_us,
        started_us__lt=until_us or MAX_TIMESTAMP_US,
    )
    if partition.agent:
        runs = runs.filter(agent=partition.agent)
    if partition.tag:
        runs = runs.filter(LabelSetField.build_filter("labels", "tag", partition.tag))
    run = runs.order_by(counters.SPENT_EXPRESSIONS[budget.unit].desc()).first()
    return f"Costliest: a run of {run.agent}, {budget.format_amount(budget.get_spent(run.totals))}." if run else ""


def _describe_top_item(items: Iterable[_CostItem], unit: str) -> str:
    """Return a sentence about the largest of `items`, or "" if none has a positive amount."""
    item = max(items, default=None)
    if item is None or item.amount <= 0:
        return ""
    name = item.name or "an unnamed model"
    calls = "1 call" if item.call_count == 1 else f"{item.call_count:,} calls"
    return f"Costliest: {name} in {item.agent}, {format_amount(item.amount, unit)} over {calls}."
