"""Alerts when a run exceeds a limit: a per-run budget, including its grants, or the limit set in the run's code.

A run raises one alert, regardless of how many limits it exceeds and by how much.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from runtab.core.money import format_amount
from tracker.accounts.project_lock import ProjectState
from tracker.alerts.models import Alert, Occurrence, Severity
from tracker.alerts.rules import messages
from tracker.alerts.rules.base import Rule, Trigger
from tracker.alerts.rules.context import RuleContext, RunState
from tracker.alerts.rules.run_limits import find_run_usages
from tracker.budgets import versions
from tracker.budgets.models import Budget
from tracker.common import page_urls
from tracker.runs.models import Run, Status

KIND = "overrun"


class Breach(NamedTuple):
    """A limit that a run has exceeded."""

    budget_id: int | None  # None for the limit set in code
    unit: str
    spent: int
    limit: int
    agent: str  # whose run, or part of the run, has the limit


def find_breaches(project: ProjectState, runs: Sequence[RunState]) -> dict[int, Breach]:
    """Return, by run id, the limit that each run exceeds by the largest ratio. Runs within their limits are omitted."""
    breaches_by_run = defaultdict(list)
    for run in runs:
        if 0 < run.limit_nanos < run.cost_nanos:
            breach = Breach(None, Budget.Unit.USD, spent=run.cost_nanos, limit=run.limit_nanos, agent=run.agent)
            breaches_by_run[run.id].append(breach)
    for usage in find_run_usages(project, runs, lambda budget, spent: spent > budget.limit):
        run, budget, spent, limit, _ = usage
        if spent > limit:
            breaches_by_run[run.id].append(Breach(budget.id, budget.unit, spent=spent, limit=limit, agent=usage.agent))
    return {
        run_id: max(breaches, key=lambda breach: breach.spent / breach.limit)
        for run_id, breaches in breaches_by_run.items()
    }


def find_alerts(context: RuleContext) -> Iterator[Alert]:
    breaches = find_breaches(context.project, context.runs)
    runs = context.filter_unreported_runs(KIND, (run for run in context.runs if run.id in breaches))
    top_costs = messages.describe_top_cost_in_runs({run.id: breaches[run.id].unit for run in runs.values()})
    for dedup_key, run in runs.items():
        breach = breaches[run.id]
        running_note = "It is still running. " if run.status == Status.RUNNING else ""
        amount_facts = messages.build_amount_facts(breach.unit, spent=breach.spent, limit=breach.limit)
        yield Alert(
            dedup_key=dedup_key,
            severity=Severity.CRITICAL,
            agent=breach.agent,
            title=f"A run of {breach.agent} has used {format_amount(breach.spent, breach.unit)}, "
            f"over its limit of {format_amount(breach.limit, breach.unit)}",
            detail=f"{running_note}{top_costs[run.id]}",
            link=page_urls.build_run_url(context.project.id, run.trace_id),
            facts={"run_id": run.trace_id, "budget_id": breach.budget_id, **amount_facts},
        )


def find_resolved(context: RuleContext, occurrences: Sequence[Occurrence]) -> Iterator[Occurrence]:
    """Yield those whose run is within its limits, after a grant or repricing, or whose budget has been deleted."""
    runs = Run.objects.filter_by_trace_ids(context.project.id, *(item.facts["run_id"] for item in occurrences))
    overrun_by_trace_id = dict(runs.values_list("trace_id", "overrun"))
    for occurrence in occurrences:
        budget_id = occurrence.facts["budget_id"]
        is_deleted = budget_id and not versions.find_current_budget(context.project, budget_id)
        if is_deleted or not overrun_by_trace_id.get(occurrence.facts["run_id"]):
            yield occurrence


RULE = Rule(
    kind=KIND,
    label="Run over its limit",
    description="A run goes over its limit",
    trigger=Trigger.CHANGE,
    find_alerts=find_alerts,
    find_resolved=find_resolved,
)
