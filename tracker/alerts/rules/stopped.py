"""Alerts when a budget, a limit set in code or a user rejects one of a run's calls.

The runs of one agent that are stopped for one reason share an alert.
"""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import cache, partial
from typing import Any, NamedTuple
from zlib import crc32

from runtab.core import budget_errors
from runtab.core.money import format_usd
from tracker.alerts.models import Alert, Occurrence, Severity
from tracker.alerts.rules import messages
from tracker.alerts.rules.base import Rule, Trigger
from tracker.alerts.rules.context import RuleContext, build_dedup_key
from tracker.budgets import versions
from tracker.budgets.partitions import get_partition_start_us
from tracker.budgets.policy import get_stops
from tracker.common import page_urls
from tracker.common.amount_parser import serialize_amount
from tracker.common.timestamps import to_us
from tracker.runs.models import Status, Step

KIND = "stopped"


class _Cause(NamedTuple):
    key: str
    phrase: str  # follows "were stopped"
    facts: dict[str, Any]


def find_alerts(context: RuleContext) -> Iterator[Alert]:
    runs = context.filter_unreported(
        {build_attempt_key(run.id, run.attempt_count): run for run in context.runs if run.outcome == Status.STOPPED}
    )
    if not runs:
        return
    run_ids = [run.id for run in runs.values()]
    top_costs = messages.describe_top_cost_in_runs(dict.fromkeys(run_ids, "usd"))
    # The ancestors of a rejected call are stopped too. The call ends first, so in this order it overwrites them.
    steps = Step.objects.filter(run_id__in=run_ids, status=Status.STOPPED).order_by("-ended_us", "started_us")
    resumed_us_by_run_id = {run.id: run.resumed_us for run in runs.values()}
    rejected_calls = {
        run_id: (span_id, reason)
        for run_id, span_id, reason, started_us in steps.values_list("run_id", "span_id", "error_message", "started_us")
        if started_us >= resumed_us_by_run_id[run_id]
    }
    find_cause = cache(partial(_find_cause, context))
    for dedup_key, run in runs.items():
        span_id, reason = rejected_calls.get(run.id, ("", ""))
        cause = find_cause(reason.partition(" this call: ")[0])  # without the amounts
        for_user = f" for end user {run.user}" if run.user else ""
        detail = f"{reason.rstrip('.')}. {top_costs[run.id]}" if reason else top_costs[run.id]
        facts = {"run_id": run.trace_id, **cause.facts, **messages.build_amount_facts("usd", spent=run.cost_nanos)}
        if run.checkpoint:
            detail = f"{detail} To resume it, start it again with the checkpoint {run.checkpoint}.".lstrip()
            facts |= {"checkpoint": run.checkpoint, "attempt": run.attempt_count}
        yield Alert(
            dedup_key=dedup_key,
            group_key=build_dedup_key(KIND, cause.key),
            group_title=f"runs of {run.agent} were stopped{cause.phrase}",
            severity=Severity.WARNING,
            agent=run.agent,
            title=f"A run of {run.agent}{for_user} was stopped after spending {format_usd(run.cost_nanos)}",
            detail=detail,
            link=page_urls.build_run_url(context.project.id, run.trace_id, span_id),
            facts=facts,
        )


def find_resolved(context: RuleContext, occurrences: Sequence[Occurrence]) -> Iterator[Occurrence]:
    """Yield those whose run is no longer recent, whose run or agent was resumed, or whose budget has room again."""
    runs = context.load_recent_runs(occurrences)
    suspended_agents = get_stops(context.project).suspended_agents
    for occurrence in occurrences:
        facts = occurrence.facts
        is_resumed = "suspended_agent" in facts and facts["suspended_agent"] not in suspended_agents
        is_resumed |= facts["run_id"] in runs and runs[facts["run_id"]].attempt_count > facts.get("attempt", 1)
        if facts["run_id"] not in runs or is_resumed or ("budget_id" in facts and _is_relaxed(context, occurrence)):
            yield occurrence


def build_attempt_key(run_id: int, attempt: int) -> str:
    """Each attempt of a run has its own alert."""
    return build_dedup_key(KIND, run_id, attempt) if attempt > 1 else build_dedup_key(KIND, run_id)


def _find_cause(context: RuleContext, reason: str) -> _Cause:
    """Identify the budget or suspension that the error message `reason` names. Steps store no id for it."""
    for budget_versions in versions.get_versions_by_budget_id(context.project).values():
        budget = budget_versions[-1].budget
        if budget.is_blocking and not budget.deleted_at and f" budget of {budget} cannot " in reason:
            facts = {"budget_id": budget.id, "budget_limit": serialize_amount(budget.limit, budget.unit)}
            return _Cause(f"budget {budget.id} {budget.limit}", f" by the budget of {budget}", facts)
    for agent in get_stops(context.project).suspended_agents:
        if reason == str(budget_errors.make_stop_error("suspended", agent)):
            return _Cause(f"suspended {agent}", f" because {agent} is suspended", {"suspended_agent": agent})
    # The hash keeps the message, which is erasable content, out of the key.
    return _Cause(str(crc32(reason.encode())), " for the same reason", {})


def _is_relaxed(context: RuleContext, occurrence: Occurrence) -> bool:
    """Return whether the budget has been deleted, made non-blocking, raised or reset since `occurrence`."""
    budget = versions.find_current_budget(context.project, occurrence.facts["budget_id"])
    if not budget or not budget.is_blocking:
        return True
    is_raised = Decimal(serialize_amount(budget.limit, budget.unit)) > Decimal(occurrence.facts["budget_limit"])
    return is_raised or get_partition_start_us(budget, context.now_us, context.project.zone) > to_us(
        occurrence.created_at
    )


RULE = Rule(
    kind=KIND,
    label="Run stopped",
    description="A run is stopped",
    trigger=Trigger.CHANGE,
    find_alerts=find_alerts,
    find_resolved=find_resolved,
)
