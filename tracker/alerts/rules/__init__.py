"""The registry of alert rules. To add one, define a `Rule` in a new module and list it here."""

from tracker.alerts.models import Alert
from tracker.alerts.rules import (
    billing_gap,
    forecast,
    looping,
    overrun,
    paused,
    spike,
    stopped,
    threshold,
    tool_failures,
    unpriced,
)
from tracker.alerts.rules.base import Rule, Trigger
from tracker.alerts.rules.context import RuleContext

# By kind, in the order in which rules run and are displayed.
RULES: dict[str, Rule] = {
    rule.kind: rule
    for rule in (
        threshold.RULE,
        overrun.RULE,
        stopped.RULE,
        paused.RULE,
        looping.RULE,
        forecast.RULE,
        spike.RULE,
        tool_failures.RULE,
        unpriced.RULE,
        billing_gap.RULE,
    )
}
# The kinds of the reports that share the alerts' outbox, and have no rule.
REPORT_LABELS = {"statement": "Statement", "digest": "Weekly digest"}


def get_rule_label(kind: str) -> str:
    return REPORT_LABELS.get(kind) or RULES[kind].label


def run_rules(trigger: Trigger, context: RuleContext) -> list[Alert]:
    """Run the project's enabled rules that have this `trigger`, and return their unsaved alerts."""
    alerts = []
    for rule in RULES.values():
        if rule.trigger is trigger and rule.kind not in context.settings.kinds_off:
            for alert in rule.find_alerts(context):
                alert.kind = rule.kind
                alerts.append(alert)
    return alerts
