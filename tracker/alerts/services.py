"""User actions on alerts and rule settings. `actor` is the name recorded as having performed one."""

from datetime import timedelta
from typing import Any, NamedTuple

from django.db.models import QuerySet
from django.utils import timezone

from tracker.accounts.project_lock import lock_project
from tracker.alerts.models import Alert, AlertQuerySet, Mute, RuleSettings
from tracker.db.transactions import write_transaction


class Bounds(NamedTuple):
    minimum: int
    maximum: int


RULE_SETTING_BOUNDS = {
    "spike_factor": Bounds(2, 1000),
    "failure_percent": Bounds(0, 99),
    "failure_min_calls": Bounds(1, 10**6),
}


def acknowledge_alerts(alerts: AlertQuerySet, actor: str) -> int:
    """Acknowledge those of `alerts` that are not acknowledged yet, and return their number."""
    with write_transaction():
        return alerts.filter(acknowledged_at=None).update(acknowledged_at=timezone.now(), acknowledged_by=actor)


def create_mute(alert: Alert, hours: int, actor: str) -> Mute:
    """Mute alerts with the kind and agent of `alert` for `hours`, and acknowledge those that are open."""
    filters: dict[str, Any] = {"project_id": alert.project_id, "kind": alert.kind, "agent": alert.agent}
    until = timezone.now() + timedelta(hours=hours)
    with lock_project(alert.project_id):
        acknowledge_alerts(Alert.objects.open().filter(**filters), actor)
        mute, _ = Mute.objects.update_or_create(**filters, defaults={"until": until, "muted_by": actor})
    return mute


def get_active_mutes(project_id: int) -> QuerySet[Mute]:
    return Mute.objects.filter(project_id=project_id, until__gt=timezone.now()).order_by("until", "id")


def delete_mute(mute: Mute) -> None:
    with write_transaction():
        mute.delete()


def update_rule_settings(project_id: int, **fields: Any) -> RuleSettings:
    with lock_project(project_id):
        rule_settings, _ = RuleSettings.objects.update_or_create(project_id=project_id, defaults=fields)
    return rule_settings
