"""Writes the audit log."""

from runtab.core.names import normalize_name
from tracker.audit.actions import Action
from tracker.audit.models import AuditEntry
from tracker.common.timestamps import now_us

# The actor of a command that runs on the server. A username has no spaces, so no account can have this name.
OPERATOR_ACTOR = "the server's operator"


def record_action(
    project_id: int,
    actor: str,
    action: Action,
    summary: str,
    *,
    budget_id: int | None = None,
    agent: str = "",
    trace_id: str = "",
) -> None:
    """Add an audit entry. Call this in the transaction that makes the change.

    `actor` is a username, or the `Caller.name` of a key. `summary` is displayed after it, to every member of the
    project, so it must contain no secret.
    """
    AuditEntry.objects.create(
        project_id=project_id,
        at_us=now_us(),
        actor=normalize_name(actor),
        action=action,
        summary=summary,
        budget_id=budget_id,
        agent=agent,
        trace_id=trace_id,
    )
