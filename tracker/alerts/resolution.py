"""Resolves open alerts whose cause has ended. A rule decides that for each occurrence of an alert."""

from collections import defaultdict
from collections.abc import Sequence
from math import ceil

from django.db.models import Exists, OuterRef
from django.utils import timezone

from tracker.accounts.models import Project
from tracker.accounts.project_lock import get_project_state, lock_project
from tracker.alerts.models import Alert, Occurrence, RuleSettings
from tracker.alerts.rules import RULES
from tracker.alerts.rules.base import Trigger
from tracker.alerts.rules.context import RuleContext
from tracker.common.timestamps import SECOND_US, now_us
from tracker.db.transactions import read_snapshot

# One call checks one page of the open alerts. The page is chosen by the time, so that the job needs no stored cursor.
PAGE_SIZE = 200
PAGE_DURATION_US = 3 * SECOND_US
# One current occurrence keeps an alert open, so a full batch is checked only after a whole sample has been resolved.
SAMPLE_SIZE = 20
OCCURRENCE_BATCH_SIZE = 2000

type _OpenAlert = tuple[int, str, int]  # id, kind and occurrence count


def resolve_alerts(trigger: Trigger) -> bool:
    """Check the open alerts of the rules that resolve on `trigger`. Return whether any occurrence was resolved."""
    kinds = [
        rule.kind
        for rule in RULES.values()
        if rule.find_resolved and (rule.resolution_trigger or rule.trigger) is trigger
    ]
    open_alerts = Alert.objects.open().filter(kind__in=kinds)
    page_count = ceil(open_alerts.count() / PAGE_SIZE)
    if not page_count:
        return False
    offset = now_us() // PAGE_DURATION_US % page_count * PAGE_SIZE
    rows = open_alerts.order_by("project_id", "id").values_list("project_id", "id", "kind", "occurrence_count")
    alerts_by_project_id: defaultdict[int, list[_OpenAlert]] = defaultdict(list)
    for project_id, alert_id, kind, count in rows[offset : offset + PAGE_SIZE]:
        alerts_by_project_id[project_id].append((alert_id, kind, count))

    has_resolved = False
    for project_id, alerts in alerts_by_project_id.items():
        with read_snapshot():
            occurrences = _find_resolved_occurrences(project_id, alerts)
        if occurrences:
            _save_resolutions(project_id, occurrences)
            has_resolved = True
    return has_resolved


def _find_resolved_occurrences(project_id: int, alerts: Sequence[_OpenAlert]) -> list[Occurrence]:
    context = RuleContext(
        project=get_project_state(Project.all_objects.get(id=project_id)),
        settings=RuleSettings.get_for_project(project_id),
        now_us=now_us(),
    )
    unresolved = Occurrence.objects.filter(resolved_at=None)
    resolved = []
    small_alert_ids_by_kind = defaultdict(list)
    for alert_id, kind, count in alerts:
        if count <= SAMPLE_SIZE:
            small_alert_ids_by_kind[kind].append(alert_id)
            continue
        occurrences = unresolved.filter(alert_id=alert_id).order_by("id")
        resolved_sample = _run_rule(kind, context, list(occurrences[:SAMPLE_SIZE]))
        resolved += resolved_sample
        if len(resolved_sample) == SAMPLE_SIZE:
            resolved += _run_rule(kind, context, list(occurrences[SAMPLE_SIZE:OCCURRENCE_BATCH_SIZE]))
    for kind, alert_ids in small_alert_ids_by_kind.items():
        resolved += _run_rule(kind, context, list(unresolved.filter(alert_id__in=alert_ids)))
    return resolved


def _run_rule(kind: str, context: RuleContext, occurrences: Sequence[Occurrence]) -> list[Occurrence]:
    find_resolved = RULES[kind].find_resolved
    return list(find_resolved(context, occurrences)) if find_resolved and occurrences else []


def _save_resolutions(project_id: int, occurrences: Sequence[Occurrence]) -> None:
    """Mark `occurrences` as resolved, and each of their alerts that has no other. The lock excludes new occurrences."""
    now = timezone.now()
    unresolved = Occurrence.objects.filter(resolved_at=None)
    with lock_project(project_id):
        unresolved.filter(id__in=[occurrence.id for occurrence in occurrences]).update(resolved_at=now)
        alerts = Alert.objects.filter(id__in={occurrence.alert_id for occurrence in occurrences}, resolved_at=None)
        alerts.filter(~Exists(unresolved.filter(alert_id=OuterRef("id")))).update(resolved_at=now)
