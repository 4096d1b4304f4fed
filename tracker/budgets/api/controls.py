"""Endpoints for approvals, run stops and agent controls."""

from datetime import datetime
from typing import Any

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404
from ninja import Router, Schema
from ninja.errors import HttpError
from pydantic import Field

from runtab.core.protocol import TraceId
from tracker.accounts.api_keys import ApiRequest, admin_key, read_key
from tracker.budgets import approvals, controls
from tracker.budgets.models import Approval
from tracker.budgets.schemas import ApprovalOut, serialize_approvals
from tracker.common.amount_parser import parse_amount
from tracker.common.schemas import BoundedName, Strict
from tracker.common.timestamps import to_datetime
from tracker.db.pagination import Cursor, get_offset_page, get_page
from tracker.runs.models import Agent, Run

PAGE_SIZE = 100

router = Router(tags=["budgets"], auth=admin_key)


class ApprovalList(Schema):
    results: list[ApprovalOut]
    next: int | None


class GrantIn(Strict):
    amount: str | int | float = Field(description="Added to the limit of this run or period, in the budget's unit")


class StopOut(Schema):
    run_id: str
    stopped_by: str
    stopped_at: datetime


class ControlIn(Strict):
    agent: BoundedName
    suspended: bool | None = None
    stop_loops: bool | None = None


class ControlOut(Schema):
    agent: str = Field(validation_alias="name")
    suspended: bool
    stop_loops: bool


class ControlList(Schema):
    results: list[ControlOut]
    next: int | None


@router.get("/approvals", response=ApprovalList, auth=read_key)
def list_approvals(
    request: ApiRequest, status: Approval.Status | None = None, cursor: Cursor | None = None
) -> ApprovalList:
    queryset = _get_approvals(request)
    if status:
        queryset = queryset.filter(status=status)
    rows, next_cursor = get_page(queryset, cursor, PAGE_SIZE)
    zone = request.auth.project.zone
    return ApprovalList(results=serialize_approvals(rows, zone), next=next_cursor)


@router.get("/approvals/{int:approval_id}", response=ApprovalOut, auth=read_key)
def get_approval(request: ApiRequest, approval_id: int) -> ApprovalOut:
    approval = get_object_or_404(_get_approvals(request), id=approval_id)
    return serialize_approvals([approval], request.auth.project.zone)[0]


@router.post("/approvals/{int:approval_id}/grant", response=ApprovalOut)
def grant_approval(request: ApiRequest, approval_id: int, body: GrantIn) -> ApprovalOut:
    approval = get_object_or_404(_get_approvals(request), id=approval_id)
    try:
        amount = parse_amount(body.amount, approval.budget.unit)
    except ValueError as error:
        raise HttpError(422, f"amount: {error}") from error
    return _decide_approval(request, approval, grant=amount)


@router.post("/approvals/{int:approval_id}/deny", response=ApprovalOut)
def deny_approval(request: ApiRequest, approval_id: int) -> ApprovalOut:
    approval = get_object_or_404(_get_approvals(request), id=approval_id)
    return _decide_approval(request, approval, grant=None)


@router.post("/approvals/{int:approval_id}/undo", response=ApprovalOut)
def undo_decision(request: ApiRequest, approval_id: int) -> ApprovalOut:
    """Reverse a grant or denial in a current period or run. The next call over the limit makes a new request."""
    approval = get_object_or_404(_get_approvals(request), id=approval_id)
    try:
        approval = approvals.undo_decision(approval, request.auth.name)
    except approvals.AlreadyDecidedError as error:
        raise HttpError(409, str(error)) from error
    return serialize_approvals([approval], request.auth.project.zone)[0]


@router.post("/runs/{run_id}/stop", response=StopOut)
def stop_run(request: ApiRequest, run_id: TraceId) -> StopOut:
    """Stop a run: its next model or tool call raises `BudgetExceeded`."""
    project = request.auth.project
    get_object_or_404(Run.objects.filter_by_trace_ids(project.id, run_id))
    stop = controls.stop_run(project.id, run_id, request.auth.name)
    return StopOut(run_id=run_id, stopped_by=stop.stopped_by, stopped_at=to_datetime(stop.stopped_us, project.zone))


@router.get("/controls", response=ControlList, auth=read_key)
def list_controls(request: ApiRequest, cursor: Cursor | None = None) -> dict[str, Any]:
    """List the agents that have `suspended` or `stop_loops` set."""
    agents = Agent.objects.filter(project_id=request.auth.project.id)
    page = get_offset_page(agents.exclude(suspended=False, stop_loops=False).order_by("name"), cursor)
    return {"results": page.rows, "next": page.next_cursor}


@router.post("/controls", response=ControlOut)
def set_controls(request: ApiRequest, body: ControlIn) -> Agent:
    """Suspend or resume an agent, or set whether its looping runs are stopped. The agent need not exist yet."""
    if not body.agent or (body.suspended is None and body.stop_loops is None):
        raise HttpError(422, "Set agent to a non-empty name, and at least one of suspended and stop_loops.")
    project_id = request.auth.project.id
    if body.suspended is not None:
        agent = controls.suspend_agent(project_id, body.agent, request.auth.name, body.suspended)
    if body.stop_loops is not None:
        agent = controls.set_stop_loops(project_id, body.agent, request.auth.name, body.stop_loops)
    return agent


def _get_approvals(request: ApiRequest) -> QuerySet[Approval]:
    return Approval.objects.filter(project_id=request.auth.project.id).select_related("budget", "version")


def _decide_approval(request: ApiRequest, approval: Approval, grant: int | None) -> ApprovalOut:
    try:
        approval = approvals.decide_approval(approval, request.auth.name, grant)
    except approvals.AlreadyDecidedError as error:
        raise HttpError(409, str(error)) from error
    return serialize_approvals([approval], request.auth.project.zone)[0]
