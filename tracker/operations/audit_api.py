"""The API for the audit log."""

from datetime import datetime
from zoneinfo import ZoneInfo

from ninja import Query, Router, Schema

from tracker.accounts.api_keys import ApiRequest, read_key
from tracker.audit.actions import Category
from tracker.audit.models import AuditEntry
from tracker.common.timestamps import to_datetime
from tracker.operations.audit_search import AuditSearchParams, search_audit_log
from tracker.runs.api import handle_read_query

PAGE_SIZE = 100

router = Router(tags=["project"], auth=read_key)


class AuditOut(Schema):
    id: int
    at: datetime
    actor: str
    category: Category
    action: str
    summary: str
    budget_id: int | None
    agent: str | None
    run_id: str | None


class AuditList(Schema):
    results: list[AuditOut]
    next: int | None


@router.get("/audit", response=AuditList)
def list_audit_entries(request: ApiRequest, params: Query[AuditSearchParams]) -> AuditList:
    """List the changes to the project and its budgets, prices, keys, members and channels, newest first."""
    project = request.auth.project
    with handle_read_query():
        entries, next_cursor = search_audit_log(project, params, PAGE_SIZE)
    return AuditList(results=[_serialize_entry(entry, project.zone) for entry in entries], next=next_cursor)


def _serialize_entry(entry: AuditEntry, zone: ZoneInfo) -> AuditOut:
    return AuditOut(
        id=entry.id,
        at=to_datetime(entry.at_us, zone),
        actor=entry.actor,
        category=entry.category,
        action=entry.action,
        summary=entry.summary,
        budget_id=entry.budget_id,
        agent=entry.agent or None,
        run_id=entry.trace_id or None,
    )
