"""Alerts, once per provider and day, when the provider's bill differs from the recorded spend by over the threshold."""

from collections.abc import Iterator, Sequence
from datetime import timedelta

from runtab.core.money import format_usd, to_usd
from tracker.alerts.models import Alert, Occurrence, Severity
from tracker.alerts.rules.base import Rule, Trigger
from tracker.alerts.rules.context import RuleContext, build_dedup_key
from tracker.common import page_urls
from tracker.common.timestamps import to_datetime
from tracker.reconciliation.models import MONITORED_DAYS, BilledDay

KIND = "billing_gap"


def find_alerts(context: RuleContext) -> Iterator[Alert]:
    since = to_datetime(context.now_us).date() - timedelta(days=MONITORED_DAYS)
    billed_days = BilledDay.objects.filter(account__project_id=context.project.id, day__gte=since)
    gaps = billed_days.exclude(alert_gap_nanos=0).values_list("account__provider", "day", "alert_gap_nanos")
    for provider, day, gap_nanos in gaps:
        direction = "more" if gap_nanos > 0 else "less"
        yield Alert(
            dedup_key=build_dedup_key(KIND, provider, str(day)),
            severity=Severity.WARNING,
            title=f"{provider} billed {format_usd(abs(gap_nanos))} {direction} than runtab recorded for {day}",
            detail="The reconciliation page splits the difference into untracked spend, unpriced calls and rates.",
            link=page_urls.build_page_url(
                "reconciliation", context.project.id, {"provider": provider, "since": str(day), "until": str(day)}
            ),
            facts={"provider": provider, "day": str(day), "difference_usd": to_usd(gap_nanos)},
        )


def find_resolved(context: RuleContext, occurrences: Sequence[Occurrence]) -> Iterator[Occurrence]:
    """Yield those whose day no longer differs by over the threshold, or whose account has been removed."""
    billed_days = BilledDay.objects.filter(
        account__project_id=context.project.id, day__in={occurrence.facts["day"] for occurrence in occurrences}
    )
    gaps = billed_days.exclude(alert_gap_nanos=0).values_list("account__provider", "day")
    gap_keys = {build_dedup_key(KIND, provider, str(day)) for provider, day in gaps}
    return (occurrence for occurrence in occurrences if occurrence.dedup_key not in gap_keys)


RULE = Rule(
    kind=KIND,
    label="Bill differs",
    description="A provider's bill differs from the recorded spend",
    trigger=Trigger.TREND,
    find_alerts=find_alerts,
    find_resolved=find_resolved,
)
