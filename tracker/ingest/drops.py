"""Stores and summarizes the counts of what SDKs report as dropped, and of what the OTLP endpoints reject."""

from collections.abc import Mapping
from hashlib import blake2b
from typing import NamedTuple

from django.db.models import F, Max, Sum

from runtab.core.names import normalize_name
from runtab.core.protocol import DropReason, DropReport
from tracker.accounts.project_lock import lock_project
from tracker.common.timestamps import now_us
from tracker.ingest.models import DROP_REASON_LABELS, Drop, StoredDropCategory

MAX_SUMMARIES = 200

type DropKey = tuple[str, StoredDropCategory, DropReason]  # the first item is the service


class DropSummary(NamedTuple):
    """The drops of one category and reason, summed over the processes of one service."""

    service: str
    what: StoredDropCategory
    reason: DropReason
    total: int
    last_us: int

    @property
    def reason_label(self) -> str:
        return DROP_REASON_LABELS[self.reason]


def record_drop_counts(project_id: int, report: DropReport) -> None:
    """Store a process's cumulative drop counts. A count that is not higher than the stored one changes nothing."""
    with lock_project(project_id):
        for entry in report["counts"]:
            values = {"service": normalize_name(report["service"]), "count": entry["count"], "last_us": now_us()}
            drop, _ = Drop.objects.get_or_create(
                project_id=project_id,
                process=report["process"],
                what=entry["what"],
                reason=entry["reason"],
                defaults=values,
            )
            if drop.count < entry["count"]:
                Drop.objects.filter(id=drop.id).update(**values)


def add_drop_counts(project_id: int, counts: Mapping[DropKey, int]) -> None:
    """Add to the counts of what the tracker has rejected from senders that do not report their own drops."""
    with lock_project(project_id):
        for (service, category, reason), count in counts.items():
            name = normalize_name(service)
            drop, _ = Drop.objects.get_or_create(
                project_id=project_id,
                process=blake2b(name.encode(), digest_size=16).hexdigest(),
                what=category,
                reason=reason,
                defaults={"service": name, "count": 0, "last_us": 0},
            )
            Drop.objects.filter(id=drop.id).update(count=F("count") + count, last_us=now_us())


def list_drop_summaries(project_id: int, since_us: int = 0) -> list[DropSummary]:
    """Return the sums of the counts that have increased since `since_us`, most recent first."""
    rows = (
        Drop.objects.filter(project_id=project_id, last_us__gte=since_us)
        .values_list("service", "what", "reason")
        .annotate(total=Sum("count"), latest_us=Max("last_us"))
        .order_by("-latest_us", "service", "what", "reason")
    )
    return [DropSummary._make(row) for row in rows[:MAX_SUMMARIES]]
