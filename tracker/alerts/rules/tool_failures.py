"""Alerts when the failure rate of one of an agent's tools exceeds the limit, over a minimum number of calls."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from django.db.models import Count

from tracker.alerts.models import Alert, Occurrence, Severity
from tracker.alerts.rules.base import Rule, Trigger
from tracker.alerts.rules.context import RuleContext, build_dedup_key
from tracker.common import page_urls
from tracker.common.timestamps import HOUR_US, MINUTE_US, SLOT_US
from tracker.runs.models import Step
from tracker.usage.queries import query_usage

KIND = "tool_failures"
MAX_WINDOW_SLOTS = 5
COOLDOWN_US = 24 * HOUR_US


@dataclass
class _Window:
    since_us: int = 0
    calls: int = 0
    failures: int = 0

    def exceeds_failure_percent(self, percent: int) -> bool:
        return 100 * self.failures > percent * self.calls


def find_alerts(context: RuleContext) -> Iterator[Alert]:
    settings = context.settings
    for (agent, tool), window in _load_windows(context).items():
        if window.calls < settings.failure_min_calls or not window.exceeds_failure_percent(settings.failure_percent):
            continue
        dedup_key = build_dedup_key(KIND, agent, tool)
        if dedup_stage := context.get_stage_after_cooldown(dedup_key, COOLDOWN_US):
            minutes = (context.now_us - window.since_us) // MINUTE_US + 1
            yield Alert(
                dedup_key=dedup_key,
                dedup_stage=dedup_stage,
                severity=Severity.WARNING,
                agent=agent,
                title=f"{tool} is failing for {agent}: "
                f"{window.failures:,} of {window.calls:,} calls in the last {minutes} min",
                detail=_describe_most_common_error(context.project.id, agent, tool, window.since_us),
                link=page_urls.build_agent_url(context.project.id, agent),
                facts={"tool": tool, "calls": window.calls, "failures": window.failures},
            )


def _load_windows(context: RuleContext) -> dict[tuple[str, str], _Window]:
    """Return, by agent and tool, the shortest window of recent slots that has `failure_min_calls` calls.

    A frequently called tool is therefore evaluated on its latest calls only.
    """
    since_us = (context.now_us // SLOT_US - MAX_WINDOW_SLOTS + 1) * SLOT_US
    usage = query_usage(context.project, since_us, by=["slot", "agent", "name"], dimensions=["tool"])
    windows: defaultdict[tuple[str, str], _Window] = defaultdict(_Window)
    for slot_us, agent, tool in sorted(usage, key=lambda key: -key[0]):
        window = windows[agent, tool]
        if window.calls < context.settings.failure_min_calls:
            totals = usage[slot_us, agent, tool].totals
            window.since_us = slot_us
            window.calls += totals.tool_calls
            window.failures += totals.tool_failures
    return windows


def _describe_most_common_error(project_id: int, agent: str, tool: str, since_us: int) -> str:
    """Name the most common error type. Error messages are content, which must remain erasable and never be sent."""
    failed_steps = Step.objects.filter(
        project_id=project_id, name=tool, billed_us__gte=since_us, tool_failures=1, agent=agent
    )
    counts = failed_steps.exclude(error_type="").values_list("error_type").annotate(count=Count("id"))
    most_common = counts.order_by("-count").first()
    if not most_common:
        return ""
    error_type, count = most_common
    return f"Commonest error: {error_type} ({count:,})."


def find_resolved(context: RuleContext, occurrences: Sequence[Occurrence]) -> Iterator[Occurrence]:
    """Yield those whose tool's recent failure rate is within the limit, or that has had no recent calls."""
    windows = _load_windows(context)
    for occurrence in occurrences:
        window = windows.get((occurrence.agent, occurrence.facts["tool"]), _Window())
        if not window.exceeds_failure_percent(context.settings.failure_percent):
            yield occurrence


RULE = Rule(
    kind=KIND,
    label="Tool failing",
    description="A tool fails too often",
    trigger=Trigger.TREND,
    find_alerts=find_alerts,
    find_resolved=find_resolved,
)
