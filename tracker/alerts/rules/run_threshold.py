"""The part of the `threshold` rule for per-run budgets. The runs that reach one threshold share an alert."""

from collections.abc import Iterable, Iterator, Sequence

from tracker.alerts.models import Alert, Occurrence
from tracker.alerts.rules import messages, overrun
from tracker.alerts.rules.context import RuleContext, RunState, build_dedup_key
from tracker.alerts.rules.run_limits import RunUsage, find_run_usages
from tracker.budgets import versions
from tracker.common import page_urls

KIND = "threshold"


def find_alerts(context: RuleContext) -> Iterator[Alert]:
    reached = {
        build_dedup_key(KIND, usage.budget.id, "run", usage.run.id, percent): (usage, percent)
        for usage, percent in _find_reached_thresholds(context, context.runs)
    }
    for dedup_key, (usage, percent) in context.filter_unreported(reached).items():
        run, budget, spent, limit, _ = usage
        yield Alert(
            dedup_key=dedup_key,
            group_key=build_dedup_key(KIND, budget.id, "run", percent, budget.limit),
            group_title=f"runs of {usage.agent} have reached {percent}% of their budget",
            severity=messages.get_threshold_severity(percent),
            agent=usage.agent,
            title=f"A run of {usage.agent} has reached {percent}% of its budget: "
            f"{budget.format_amount(spent)} of {budget.format_amount(limit)}",
            link=page_urls.build_run_url(context.project.id, run.trace_id),
            facts={
                "budget_id": budget.id,
                "run_id": run.trace_id,
                "user": run.user,
                "threshold": percent,
                **messages.build_amount_facts(budget.unit, spent=spent, limit=limit),
            },
        )


def find_resolved(context: RuleContext, occurrences: Sequence[Occurrence]) -> Iterator[Occurrence]:
    """Yield those whose run is no longer recent or at that threshold, or whose budget has been deleted."""
    reached = {
        (usage.budget.id, usage.run.trace_id, percent)
        for usage, percent in _find_reached_thresholds(context, context.load_recent_runs(occurrences).values())
        if versions.find_current_budget(context.project, usage.budget.id)
    }
    for occurrence in occurrences:
        facts = occurrence.facts
        if (facts["budget_id"], facts["run_id"], facts["threshold"]) not in reached:
            yield occurrence


def _find_reached_thresholds(context: RuleContext, runs: Iterable[RunState]) -> Iterator[tuple[RunUsage, int]]:
    """Yield the highest threshold that each run has reached of each budget, unless its overrun alert supersedes it."""
    usages = find_run_usages(
        context.project, runs, lambda budget, spent: budget.find_threshold(spent, budget.limit) > 0
    )
    has_overrun_alerts = overrun.KIND not in context.settings.kinds_off
    for usage in usages:
        percent = usage.budget.find_threshold(usage.spent, usage.limit)
        is_superseded = has_overrun_alerts and percent <= 100 and usage.spent > usage.limit
        if percent and not is_superseded:
            yield usage, percent
