"""The transactional outbox: an alert, its occurrences and its deliveries are inserted in one transaction."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import orjson
from django.db import connection
from django.utils import timezone

from tracker.accounts.project_lock import LockedProject
from tracker.alerts.models import Alert, Channel, Delivery, Mute, Occurrence, Severity
from tracker.common import page_urls
from tracker.db import bulk

GROUP_WINDOW = timedelta(days=1)  # an alert collects repeats for this long, so a lasting cause alerts daily

_UNIQUE_COLUMNS = ("project_id", "dedup_key", "dedup_stage")


class _AlertRow(NamedTuple):
    """The database values of a new alert, named by column."""

    id: int
    project_id: int
    dedup_key: str
    dedup_stage: str
    group_key: str
    group_title: str
    occurrence_count: int
    kind: str
    severity: str
    agent: str
    link: str
    title: str
    detail: str
    facts: str
    muted: bool
    created_at: Any
    acknowledged_by: str = ""


class _OccurrenceRow(NamedTuple):
    alert_id: int
    project_id: int
    dedup_key: str
    dedup_stage: str
    agent: str
    link: str
    title: str
    facts: str
    created_at: Any


class _GroupId(NamedTuple):
    """Identifies the repeats that share an alert. Channels and mutes select by agent, so agents never share one."""

    group_key: str
    agent: str
    is_muted: bool


def filter_new_alerts(project_id: int, alerts: Iterable[Alert]) -> list[Alert]:
    """Return those of `alerts` whose dedup key and stage are not stored yet."""
    alerts_by_key = {(project_id, alert.dedup_key, alert.dedup_stage): alert for alert in alerts}
    for stored_key in bulk.select_by_keys(Occurrence, _UNIQUE_COLUMNS, _UNIQUE_COLUMNS, alerts_by_key):
        del alerts_by_key[stored_key]
    return list(alerts_by_key.values())


def save_alerts(project: LockedProject, alerts: Iterable[Alert]) -> None:
    """Store each new one of `alerts` as an occurrence: of the recent unresolved alert of its group, or of a new alert.

    Unless it is muted, a new alert gets a delivery per channel that accepts it.
    """
    new_alerts = filter_new_alerts(project.id, alerts)
    if not new_alerts:
        return
    now = timezone.now()
    mutes = set(Mute.objects.filter(project_id=project.id, until__gt=now).values_list("kind", "agent"))
    groups: defaultdict[_GroupId | int, list[Alert]] = defaultdict(list)
    for index, alert in enumerate(new_alerts):
        alert.muted = (alert.kind, alert.agent) in mutes
        groups[_GroupId(alert.group_key, alert.agent, alert.muted) if alert.group_key else index].append(alert)

    repeats_by_alert_id = {}
    count_rows = []
    for group_id, (alert_id, count) in _query_joinable_alerts(project, new_alerts, now).items():
        if repeats := groups.pop(group_id, None):
            repeats_by_alert_id[alert_id] = repeats
            count_rows.append((count + len(repeats), alert_id))
    bulk.update_rows(Alert, ("occurrence_count",), count_rows)

    created_at = connection.ops.adapt_datetimefield_value(now)
    new_groups = dict(zip(bulk.allocate_ids(Alert, len(groups)), groups.values(), strict=True))
    alert_rows = [_build_alert_row(project, alert_id, repeats, created_at) for alert_id, repeats in new_groups.items()]
    occurrence_rows = [
        _build_occurrence_row(project, alert_id, alert, created_at)
        for alert_id, repeats in (repeats_by_alert_id | new_groups).items()
        for alert in repeats
    ]
    channels = list(Channel.objects.filter(project_id=project.id).defer("secrets"))
    delivery_rows = [
        (alert_id, channel.id)
        for alert_id, (alert, *_) in new_groups.items()
        for channel in channels
        if not alert.muted and channel.accepts_alert(alert)
    ]
    bulk.insert_rows(Alert, _AlertRow._fields, alert_rows)
    bulk.insert_rows(Occurrence, _OccurrenceRow._fields, occurrence_rows)
    bulk.insert_rows(Delivery, ("alert_id", "channel_id"), delivery_rows)


def save_report(project: LockedProject, report: Alert, channel_id: int) -> None:
    """Queue a statement or a digest for one channel, whatever its filters, unless its dedup key and stage are stored.

    It is stored as acknowledged, because it needs no action. Its `detail` must have been made printable.
    """
    if not filter_new_alerts(project.id, [report]):
        return
    report.project_id = project.id
    report.severity = Severity.INFO
    report.title = replace_unprintable(report.title)
    report.acknowledged_at = report.created_at
    report.save()
    created_at = connection.ops.adapt_datetimefield_value(report.created_at)
    bulk.insert_rows(
        Occurrence, _OccurrenceRow._fields, [_build_occurrence_row(project, report.id, report, created_at)]
    )
    Delivery.objects.create(alert=report, channel_id=channel_id)


def _query_joinable_alerts(
    project: LockedProject, new_alerts: Sequence[Alert], now: datetime
) -> dict[_GroupId, tuple[int, int]]:
    """Return the id and occurrence count of each stored alert that one of `new_alerts` may join."""
    rows = Alert.objects.filter(
        project_id=project.id,
        group_key__in={alert.group_key for alert in new_alerts if alert.group_key},
        created_at__gt=now - GROUP_WINDOW,
        resolved_at=None,
    ).values_list("group_key", "agent", "muted", "id", "occurrence_count")
    return {_GroupId(key, agent, is_muted): (alert_id, count) for key, agent, is_muted, alert_id, count in rows}


def _build_alert_row(project: LockedProject, alert_id: int, repeats: Sequence[Alert], created_at: Any) -> _AlertRow:
    first = repeats[0]
    first.occurrence_count = len(repeats)
    return _AlertRow(
        id=alert_id,
        project_id=project.id,
        dedup_key=first.dedup_key,
        dedup_stage=first.dedup_stage,
        group_key=first.group_key,
        group_title=replace_unprintable(first.group_title),
        occurrence_count=len(repeats),
        kind=first.kind,
        severity=str(first.severity),
        agent=first.agent,
        link=page_urls.build_alert_url(project.id, alert_id) if first.is_grouped else first.link,
        title=replace_unprintable(first.current_title),
        detail=replace_unprintable(f"First: {first.title}. {first.detail}" if first.is_grouped else first.detail),
        facts=orjson.dumps(first.facts).decode(),
        muted=first.muted,
        created_at=created_at,
    )


def _build_occurrence_row(project: LockedProject, alert_id: int, alert: Alert, created_at: Any) -> _OccurrenceRow:
    return _OccurrenceRow(
        alert_id=alert_id,
        project_id=project.id,
        dedup_key=alert.dedup_key,
        dedup_stage=alert.dedup_stage,
        agent=alert.agent,
        link=alert.link,
        title=replace_unprintable(alert.title),
        facts=orjson.dumps(alert.facts).decode(),
        created_at=created_at,
    )


def replace_unprintable(text: str) -> str:
    """Replace unprintable characters with spaces, so that a name cannot inject a line, header or bidi override."""
    if not text.isprintable():
        text = "".join(character if character.isprintable() else " " for character in text)
    return text.strip()
