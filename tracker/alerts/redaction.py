"""Removes deleted content and erased end users from alerts. `tracker.operations` selects what to remove."""

from collections.abc import Collection

from django.db.models import F

from tracker.accounts.project_lock import LockedProject
from tracker.alerts.models import Alert, EvaluationCursor, Occurrence
from tracker.alerts.rules import stopped
from tracker.alerts.rules.context import build_dedup_key
from tracker.runs.models import Run


def clear_stop_reasons(project: LockedProject, run_ids: Collection[int]) -> None:
    """Clear the detail of the runs' `stopped` alerts, which quotes an error message."""
    dedup_keys = [
        stopped.build_attempt_key(run_id, attempt)
        for run_id, attempt_count in Run.objects.filter(id__in=run_ids).values_list("id", "attempt_count")
        for attempt in range(1, attempt_count + 1)
    ]
    if dedup_keys:
        Alert.objects.filter(project_id=project.id, dedup_key__in=dedup_keys).update(detail="")
        discard_running_evaluations(project)


def discard_running_evaluations(project: LockedProject) -> None:
    """Make each evaluation that has already read its data start again, instead of storing its alerts."""
    EvaluationCursor.objects.get_or_create(project_id=project.id)
    EvaluationCursor.objects.filter(project_id=project.id).update(version=F("version") + 1)


def rename_in_dedup_key(alert: Alert | Occurrence, user: str, new_user: str, new_tag: str) -> str:
    """Return the key that `alert` would have if its budget partition had `new_user` for `user`, and `new_tag`."""
    if "budget_id" not in alert.facts:
        return alert.dedup_key
    new_names = {alert.facts["tag"]: new_tag} if "tag" in alert.facts else {}
    if alert.facts.get("user", user) == user:
        new_names[user] = new_user
    dedup_key = alert.dedup_key
    for name, new_name in new_names.items():  # an agent with the same name comes earlier in the key
        dedup_key = build_dedup_key("", new_name).join(dedup_key.rsplit(build_dedup_key("", name), 1))
    if dedup_key == alert.dedup_key:
        return dedup_key
    same_key = type(alert).objects.filter(
        project_id=alert.project_id, dedup_key=dedup_key, dedup_stage=alert.dedup_stage
    )
    return build_dedup_key(dedup_key, alert.id) if same_key.exists() else dedup_key
