"""Alerts when the ledger detects that a run repeats the same tool calls with the same results, or with failures."""

from collections.abc import Iterator, Sequence

from django.db.models import Count

from runtab.core.money import format_usd
from tracker.alerts.models import Alert, Occurrence, Severity
from tracker.alerts.rules import messages
from tracker.alerts.rules.base import Rule, Trigger
from tracker.alerts.rules.context import RuleContext
from tracker.common import page_urls
from tracker.runs.models import Status, Step

KIND = "looping"


def find_alerts(context: RuleContext) -> Iterator[Alert]:
    runs = context.filter_unreported_runs(KIND, (run for run in context.runs if run.looping))
    if not runs:
        return
    run_ids = [run.id for run in runs.values()]
    top_costs = messages.describe_top_cost_in_runs(dict.fromkeys(run_ids, "usd"))
    tool_calls = Step.objects.filter(run_id__in=run_ids, kind="tool").values_list("run_id", "name")
    # In ascending order, so that each run's most called tool overwrites its others.
    call_counts = tool_calls.annotate(count=Count("id")).order_by("count")
    most_called_tools = {run_id: (name, count) for run_id, name, count in call_counts}
    for dedup_key, run in runs.items():
        tool, call_count = most_called_tools.get(run.id, ("a tool", 0))
        yield Alert(
            dedup_key=dedup_key,
            severity=Severity.WARNING,
            agent=run.agent,
            title=f"A run of {run.agent} is looping, and has spent {format_usd(run.cost_nanos)}",
            detail=f"It keeps getting the same results, and has called {tool} {call_count:,} times. "
            f"{top_costs[run.id]}",
            link=page_urls.build_run_url(context.project.id, run.trace_id),
            facts={"run_id": run.trace_id, "tool": tool, **messages.build_amount_facts("usd", spent=run.cost_nanos)},
        )


def find_resolved(context: RuleContext, occurrences: Sequence[Occurrence]) -> Iterator[Occurrence]:
    """Yield those whose run was stopped, which raises its own alert, or is no longer recent."""
    runs = context.load_recent_runs(occurrences)
    for occurrence in occurrences:
        run = runs.get(occurrence.facts["run_id"])
        if not run or run.status == Status.STOPPED:
            yield occurrence


RULE = Rule(
    kind=KIND,
    label="Run looping",
    description="A run is looping",
    trigger=Trigger.CHANGE,
    find_alerts=find_alerts,
    find_resolved=find_resolved,
)
