"""Endpoints for heartbeats, in which an agent process reports its open runs and its drop counts."""

from datetime import datetime

from ninja import Body, Router, Schema

from runtab.core.protocol import DropReason, Heartbeat
from tracker.accounts.api_keys import ApiRequest, ingest_key, read_key
from tracker.common.timestamps import to_datetime
from tracker.ingest import drops
from tracker.ingest.models import StoredDropCategory
from tracker.ledger.expiry import renew_runs

router = Router(tags=["native protocol"])


class DropOut(Schema):
    service: str
    what: StoredDropCategory
    reason: DropReason
    count: int
    last_at: datetime


class DropList(Schema):
    results: list[DropOut]


@router.post("/heartbeat", response={204: None}, auth=ingest_key)
def post_heartbeat(request: ApiRequest, body: Body[Heartbeat]) -> None:
    """Send a heartbeat every 20 seconds while runs are open. A run with none for 90 seconds is marked abandoned."""
    project_id = request.auth.project.id
    renew_runs(project_id, body["trace_ids"])
    if report := body["drops"]:
        drops.record_drop_counts(project_id, report)


@router.get("/drops", response=DropList, auth=read_key, tags=["runs"])
def list_drops(request: ApiRequest) -> DropList:
    """List what SDKs dropped and OTLP rejected, latest first. `paid_steps` and `requests` mean missing spend."""
    return DropList(
        results=[
            DropOut(
                service=summary.service,
                what=summary.what,
                reason=summary.reason,
                count=summary.total,
                last_at=to_datetime(summary.last_us),
            )
            for summary in drops.list_drop_summaries(request.auth.project.id)
        ]
    )
