"""Searches the audit log, for its page and its endpoint."""

from django.db.models import Q
from pydantic import Field

from tracker.accounts.project_lock import ProjectState
from tracker.audit.actions import Action, Category
from tracker.audit.models import AuditEntry
from tracker.common.schemas import Name
from tracker.db.pagination import Cursor, Page, get_page
from tracker.runs.time_range import TimeRangeParams


class AuditSearchParams(TimeRangeParams):
    category: Category | None = None
    action: Action | None = None
    actor: Name = Field(default="", description="A username, or `key NAME`, in any letter case")
    q: Name = Field(default="", description="Part of the actor or the summary, in any letter case")
    budget_id: int | None = None
    cursor: Cursor | None = None


def search_audit_log(project: ProjectState, params: AuditSearchParams, page_size: int) -> Page[AuditEntry]:
    """Return one page of the entries that match all of `params`, newest first."""
    entries = AuditEntry.objects.filter(project_id=project.id)
    since_us, until_us = params.get_bounds_us(project.zone)
    if since_us is not None:
        entries = entries.filter(at_us__gte=since_us)
    if until_us is not None:
        entries = entries.filter(at_us__lt=until_us)
    if params.category:
        entries = entries.in_category(params.category)
    if params.action:
        entries = entries.filter(action=params.action)
    if params.actor:
        entries = entries.filter(actor__iexact=params.actor)
    if params.q:
        entries = entries.filter(Q(actor__icontains=params.q) | Q(summary__icontains=params.q))
    if params.budget_id is not None:
        entries = entries.filter(budget_id=params.budget_id)
    return get_page(entries, params.cursor, page_size)
