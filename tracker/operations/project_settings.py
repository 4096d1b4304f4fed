"""Changes a project's time zone, together with the data that depends on it."""

from tracker.accounts.models import Project
from tracker.accounts.project_lock import lock_project_for_policy_change
from tracker.accounts.projects import save_time_zone
from tracker.accounts.validators import clean_time_zone
from tracker.audit.log import OPERATOR_ACTOR
from tracker.budgets import services
from tracker.usage.rollups import rebuild_rollups


def set_time_zone(project_id: int, raw_time_zone: str, actor: str = OPERATOR_ACTOR) -> None:
    """Set the time zone. Day boundaries move, so the same transaction rebuilds rollups and budget counters."""
    time_zone = clean_time_zone(raw_time_zone)
    if not Project.objects.filter(id=project_id).exclude(time_zone=time_zone).exists():
        return
    with lock_project_for_policy_change(project_id) as project:
        save_time_zone(project, time_zone, actor)
        rebuild_rollups(project)
        services.apply_time_zone_change(project_id)
