"""Approvals: requests to raise the limit of an exhausted `pause` budget, and their decisions."""

from collections.abc import Sequence
from zoneinfo import ZoneInfo

from django.db.models import F, Q, QuerySet

from runtab.core.names import normalize_name
from runtab.core.protocol import HoldRequest
from tracker.accounts.models import Project
from tracker.accounts.project_lock import LockedProject, ProjectState, get_project_state, lock_project
from tracker.audit.actions import Action
from tracker.audit.log import record_action
from tracker.budgets import services, status
from tracker.budgets.counters import get_budget_index
from tracker.budgets.hold_decisions import Shortfall
from tracker.budgets.models import Approval, Budget
from tracker.budgets.overrides import find_exception
from tracker.budgets.partitions import get_approval_partition, get_partition_start_us
from tracker.budgets.run_partitions import RunScope
from tracker.budgets.status import BudgetStatus
from tracker.common.timestamps import SECOND_US, get_period_bounds, now_us
from tracker.db.transactions import read_snapshot, write_transaction
from tracker.runs.models import Run
from tracker.runs.models import Status as RunStatus

_NANOS_PER_CENT = 10**7


class AlreadyDecidedError(ValueError):
    """The approval is not pending, or its decision can no longer be undone."""


def get_or_create_approval(project: LockedProject, request: HoldRequest, shortfall: Shortfall) -> Approval:
    """Return the approval that applies to a paused call. The call waits if it is pending, and is refused otherwise."""
    current_us = now_us()
    approvals = Approval.objects.filter(budget_id=shortfall.budget.id, version=None, **shortfall.partition._asdict())
    latest = approvals.order_by("-id").first()
    if latest and latest.status == Approval.Status.PENDING and latest.expires_us <= current_us:
        latest.status = Approval.Status.EXPIRED
        latest.save(update_fields=["status"])
    if latest and latest.status == Approval.Status.DENIED and latest.limit == shortfall.balance.limit:
        return latest
    if request["approval_id"]:
        # A call whose approval has expired is refused, even if a later call has created a new one.
        expired = approvals.filter(id=request["approval_id"], status=Approval.Status.EXPIRED).first()
        if expired:
            return expired
    if latest and latest.status == Approval.Status.PENDING:
        return latest
    return Approval.objects.create(
        project_id=project.id,
        budget_id=shortfall.budget.id,
        **shortfall.partition._asdict(),
        call_agent=request["agent"],
        call_user=request["user"] or request["run_user"] or "",
        call_trace_id=request["trace_id"],
        call_name=request["name"] or "",
        limit=shortfall.balance.limit,
        spent=shortfall.balance.spent,
        needed=shortfall.needed,
        created_us=current_us,
        expires_us=current_us + shortfall.budget.pause_timeout_s * SECOND_US,
    )


def list_pending_approvals(project_id: int) -> QuerySet[Approval]:
    """Return the approvals that can still be decided, soonest expiry first, with `budget` prefetched."""
    pending = Approval.objects.filter(project_id=project_id, status=Approval.Status.PENDING, expires_us__gt=now_us())
    return pending.prefetch_related("budget").order_by("expires_us")


def list_active_denials(project: ProjectState) -> list[Approval]:
    """Return the denials that refuse calls, newest first, with `budget` loaded."""
    denials = Approval.objects.filter(project_id=project.id, status=Approval.Status.DENIED, version=None)
    if not denials.exists():  # the usual case, and several times faster than compiling the query below
        return []
    current_us = now_us()
    is_current = Q(trace_id__in=status.filter_running_runs(Q(project_id=project.id)).values("trace_id"))
    is_current |= Q(budget__period=Budget.Period.TOTAL)
    for period in (Budget.Period.HOUR, Budget.Period.DAY, Budget.Period.WEEK, Budget.Period.MONTH):
        is_current |= Q(budget__period=period, start_us=get_period_bounds(period, current_us, project.zone)[0])
    rows = list(denials.filter(is_current).select_related("budget").order_by("-id"))
    overridden = _find_overridden(project, rows)
    return [denial for denial in rows if denial not in overridden]


def compute_minimum_grants(approvals: Sequence[Approval], zone: ZoneInfo) -> list[int]:
    """Return the grant that lets each pending approval's first call proceed, at the current spend and holds.

    Dollars are rounded up to two significant digits or to cents, so that the displayed amount is exact.
    """
    grants = []
    for approval, budget_status in zip(approvals, _query_statuses(approvals, zone), strict=True):
        grant = max(approval.shortfall, _compute_shortfall(approval, budget_status), 1)
        if approval.budget.unit == Budget.Unit.USD:
            grant += -grant % min(_NANOS_PER_CENT, 10 ** max(0, len(str(grant)) - 2))
        grants.append(grant)
    return grants


def decide_approval(approval: Approval, actor: str, grant: int | None) -> Approval:
    """Add `grant`, in the budget's unit, to the limit of the approval's partition, or deny it if `grant` is None.

    A denial applies until the partition's run or period ends, or its budget changes. Raises AlreadyDecidedError.
    """
    with lock_project(approval.project_id) as project:
        approval = Approval.objects.select_related("budget").get(id=approval.id)
        if approval.status != Approval.Status.PENDING:
            by_actor = f" by {approval.decided_by}" if approval.decided_by else ""
            raise AlreadyDecidedError(f"This request is no longer open: it is {approval.status}{by_actor}.")
        budget = approval.budget
        if grant:
            approval.status = Approval.Status.GRANTED
            approval.granted = grant
            action = Action.GRANTED
            summary = f"granted {budget.format_amount(grant)} more"
        else:
            approval.status = Approval.Status.DENIED
            action = Action.DENIED
            summary = "denied more"
        approval.decided_by = normalize_name(actor)
        approval.decided_us = now_us()
        approval.save()
        _record_decision(project, approval, actor, action, summary)
    return approval


def is_undoable(approval: Approval, zone: ZoneInfo) -> bool:
    """Return whether the approval has a grant or denial that applies to a current period or a run in progress."""
    budget = approval.budget
    if approval.status == Approval.Status.DENIED:
        is_applicable = approval.version_id is None
    else:
        requested = approval.requested_budget
        has_same_amounts = (requested.period, requested.unit) == (budget.period, budget.unit)
        is_applicable = approval.status == Approval.Status.GRANTED and has_same_amounts and not budget.deleted_at
    if is_applicable and approval.trace_id:
        return status.filter_running_runs(Q(project_id=approval.project_id, trace_id=approval.trace_id)).exists()
    return is_applicable and approval.start_us == get_partition_start_us(budget, now_us(), zone)


def undo_decision(approval: Approval, actor: str) -> Approval:
    """Reverse a grant or denial, so that the next call over the limit pauses and makes a new request.

    It has no effect on an approval that is pending or already undone. Raises AlreadyDecidedError.
    """
    with lock_project(approval.project_id) as project:
        approval = Approval.objects.select_related("budget", "version").get(id=approval.id)
        if approval.status in (Approval.Status.PENDING, Approval.Status.UNDONE):
            return approval
        if not is_undoable(approval, project.zone):
            raise AlreadyDecidedError(
                f"This request is {approval.status}, and has no decision that applies to a current period or run."
            )
        decision = f"grant of {approval.budget.format_amount(approval.granted)}" if approval.granted else "denial"
        approval.status = Approval.Status.UNDONE
        approval.granted = 0
        approval.decided_by = normalize_name(actor)
        approval.decided_us = now_us()
        approval.save()
        _record_decision(project, approval, actor, Action.DECISION_UNDONE, f"undid the {decision}")
    return approval


def withdraw_stale_approvals() -> None:
    """Withdraw the pending approvals whose first call no longer waits. Any other waiting call makes a new request."""
    pending = Approval.objects.filter(status=Approval.Status.PENDING)
    stale_ids = []
    with read_snapshot():
        for project in Project.objects.filter(id__in=pending.values("project_id")):
            stale_ids += _find_stale_approval_ids(project)
    if stale_ids:
        with write_transaction():
            pending.filter(id__in=stale_ids).update(status=Approval.Status.WITHDRAWN)


def expire_approvals() -> None:
    """Mark pending approvals past their timeout as expired, including those whose callers have exited."""
    overdue = Approval.objects.filter(status=Approval.Status.PENDING, expires_us__lte=now_us())
    if overdue.exists():
        with write_transaction():
            overdue.update(status=Approval.Status.EXPIRED)


def _find_stale_approval_ids(project: Project) -> list[int]:
    """Return those whose period has ended, whose call fits or has an exception, or whose run has ended since."""
    current_us = now_us()
    approvals = list(list_pending_approvals(project.id))
    runs = Run.objects.filter_by_trace_ids(project.id, *{approval.call_trace_id for approval in approvals})
    ended_runs = runs.exclude(status__in=(RunStatus.RUNNING, RunStatus.ABANDONED))
    ended_us_by_trace_id = dict(ended_runs.values_list("trace_id", F("started_us") + F("duration_us")))
    overridden = _find_overridden(get_project_state(project), approvals)
    return [
        approval.id
        for approval, budget_status in zip(approvals, _query_statuses(approvals, project.zone), strict=True)
        if (budget_status.resets_us and budget_status.resets_us <= current_us)
        or _compute_shortfall(approval, budget_status) <= 0
        or approval in overridden
        or approval.created_us < ended_us_by_trace_id.get(approval.call_trace_id, 0) <= current_us
    ]


def _find_overridden(project: ProjectState, approvals: Sequence[Approval]) -> set[Approval]:
    """Return those of `approvals` in whose partition an exception has replaced the budget."""
    if not approvals or not (budgets := get_budget_index(project)).has_overrides:
        return set()
    rows = Run.objects.filter_by_trace_ids(project.id, *{approval.trace_id for approval in approvals} - {""})
    runs = {run.trace_id: run for run in map(RunScope._make, rows.values_list(*RunScope._fields))}
    return {
        approval
        for approval in approvals
        if find_exception(budgets, approval.budget, get_approval_partition(approval), runs.get(approval.trace_id))
    }


def _query_statuses(approvals: Sequence[Approval], zone: ZoneInfo) -> list[BudgetStatus]:
    return status.query_statuses([(approval.budget, get_approval_partition(approval)) for approval in approvals], zone)


def _compute_shortfall(approval: Approval, budget_status: BudgetStatus) -> int:
    return budget_status.spent + budget_status.held + approval.needed - budget_status.limit


def _record_decision(project: LockedProject, approval: Approval, actor: str, action: Action, summary: str) -> None:
    """Audit a decision, whose `summary` is followed by its end user and budget, and schedule alert evaluation."""
    budget = approval.budget
    if budget.user:
        summary += f" for end user {approval.end_user}"
    if approval.tag:
        summary += f" for {approval.tag}"
    record_action(
        project.id,
        actor,
        action,
        f"{summary} on the budget of {budget}",
        budget_id=budget.id,
        agent=approval.call_agent,
        trace_id=approval.call_trace_id,
    )
    services.schedule_alert_evaluation(project, budget, get_approval_partition(approval))
