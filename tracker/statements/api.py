"""Endpoints for statements, and for the schedules that send statements and digests."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from django.shortcuts import get_object_or_404
from ninja import Router, Status
from ninja.errors import HttpError
from pydantic import Field

from tracker.accounts.api_keys import ApiRequest, admin_key, read_key
from tracker.alerts.models import Channel
from tracker.runs.time_range import InvalidQueryError
from tracker.statements import schedules, schemas, services
from tracker.statements.models import Schedule, Statement
from tracker.statements.schemas import GroupBy, Month, ScheduleOut, StatementDetailOut

PAGE_SIZE = 1000

Offset = Annotated[int, Field(ge=0, lt=2**31)]
Limit = Annotated[int, Field(ge=1, le=10 * PAGE_SIZE)]

router = Router(tags=["statements"], auth=admin_key)


@router.get("/statements", response=schemas.StatementList, auth=read_key)
def list_statements(request: ApiRequest, offset: Offset = 0, limit: Limit = PAGE_SIZE) -> dict[str, Any]:
    """List the issued statements, latest month first."""
    end = offset + limit
    statements = list(services.list_statements(request.auth.project.id)[offset : end + 1])
    results = list(map(schemas.serialize_statement, statements[:limit]))
    return {"results": results, "next": end if len(statements) > limit else None}


@router.post("/statements", response={200: StatementDetailOut, 201: StatementDetailOut})
def issue_statement(request: ApiRequest, body: schemas.StatementIn) -> Status[dict[str, Any]]:
    """Issue the statement of an ended month. If it has already been issued, return that one, with status 200."""
    with _reject_invalid_query():
        statement, is_new = services.issue_statement(
            request.auth.project,
            services.parse_month(body.month),
            services.normalize_group_by(body.group_by),
            request.auth.name,
        )
    return Status(201 if is_new else 200, _serialize_detail(request, statement, 0, PAGE_SIZE))


@router.get("/statements/draft", response=StatementDetailOut, auth=read_key)
def get_draft(
    request: ApiRequest, month: Month, group_by: GroupBy, offset: Offset = 0, limit: Limit = PAGE_SIZE
) -> dict[str, Any]:
    """Return what a statement would contain if it were issued now."""
    with _reject_invalid_query():
        draft = services.build_draft(
            request.auth.project, services.parse_month(month), services.normalize_group_by(group_by)
        )
    return _serialize_detail(request, draft, offset, limit)


@router.get("/statements/{int:statement_id}", response=StatementDetailOut, auth=read_key)
def get_statement(
    request: ApiRequest, statement_id: int, offset: Offset = 0, limit: Limit = PAGE_SIZE
) -> dict[str, Any]:
    """Return a statement as it was issued, with the adjustment of each line since then."""
    return _serialize_detail(request, get_statement_or_404(request, statement_id), offset, limit)


@router.post("/statements/{int:statement_id}/send", response={202: None})
def send_statement(request: ApiRequest, statement_id: int, body: schemas.RecipientIn) -> Status[None]:
    """Queue the statement's total, costliest lines and link for a channel."""
    statement = get_statement_or_404(request, statement_id)
    schedules.send_statement(request.auth.project, statement, _get_channel(request, body.channel_id))
    return Status(202, None)


@router.get("/report-schedules", response=schemas.ScheduleList, auth=read_key)
def list_schedules(request: ApiRequest) -> schemas.ScheduleList:
    project = request.auth.project
    rows = Schedule.objects.filter(project_id=project.id).order_by("id")
    return schemas.ScheduleList(results=[schemas.serialize_schedule(schedule, project) for schedule in rows])


@router.post("/report-schedules", response={200: ScheduleOut, 201: ScheduleOut})
def create_schedule(request: ApiRequest, body: schemas.ScheduleIn) -> Status[ScheduleOut]:
    """Send a statement after each month, or a digest after each week. An equal schedule is returned with status 200."""
    project = request.auth.project
    with _reject_invalid_query():
        group_by = services.normalize_group_by(body.group_by)
    schedule, is_new = schedules.create_schedule(project, _get_channel(request, body.channel_id), body.kind, group_by)
    return Status(201 if is_new else 200, schemas.serialize_schedule(schedule, project))


@router.delete("/report-schedules/{int:schedule_id}", response={204: None})
def delete_schedule(request: ApiRequest, schedule_id: int) -> Status[None]:
    schedules.delete_schedule(get_object_or_404(Schedule, project_id=request.auth.project.id, id=schedule_id))
    return Status(204, None)


def get_statement_or_404(request: ApiRequest, statement_id: int) -> Statement:
    return get_object_or_404(services.list_statements(request.auth.project.id), id=statement_id)


@contextmanager
def _reject_invalid_query() -> Iterator[None]:
    try:
        yield
    except InvalidQueryError as error:
        raise HttpError(422, str(error)) from error


def _get_channel(request: ApiRequest, channel_id: int) -> Channel:
    if channel := Channel.objects.filter(project_id=request.auth.project.id, id=channel_id).first():
        return channel
    raise HttpError(422, f"channel_id: this project has no channel {channel_id}.")


def _serialize_detail(request: ApiRequest, statement: Statement, offset: int, limit: int) -> dict[str, Any]:
    lines = services.query_lines(request.auth.project, statement)
    return schemas.serialize_statement_detail(statement, lines, offset, limit)
