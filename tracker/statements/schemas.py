"""Request and response schemas of the statements API, and the functions that build the responses."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from runtab.core.money import to_usd
from tracker.accounts.project_lock import ProjectState
from tracker.common.schemas import Strict
from tracker.common.timestamps import to_datetime
from tracker.statements import schedules
from tracker.statements.lines import Amounts, Line, LineTable
from tracker.statements.models import Schedule, Statement

GroupBy = Annotated[str, Field(max_length=500, description="As in /usage, such as `tag:team` or `user,model`")]
Month = Annotated[str, Field(examples=["2026-12"])]
RowId = Annotated[int, Field(ge=0, lt=2**63)]


class StatementIn(Strict):
    month: Month
    group_by: GroupBy


class RecipientIn(Strict):
    channel_id: RowId


class ScheduleIn(RecipientIn):
    kind: Literal["monthly_statement", "weekly_digest"]
    group_by: GroupBy = "agent"


class ScheduleOut(BaseModel):
    id: int
    kind: str
    group_by: str
    channel_id: int
    next_at: datetime


class ScheduleList(BaseModel):
    results: list[ScheduleOut]


class AmountsOut(BaseModel):
    cost_usd: str
    model_calls: int
    tool_calls: int
    input_tokens: int
    output_tokens: int
    unpriced_calls: int
    estimated_calls: int


class TotalsOut(AmountsOut):
    """The amounts as they were issued."""

    adjustment: AmountsOut = Field(description="The change since then, from late steps or repricing")


class LineOut(TotalsOut):
    keys: list[str] = Field(description='A value for each dimension, or "" for the spend that has none')


class StatementOut(BaseModel):
    id: int | None = Field(description="Null for a draft, as are `issued_at` and `issued_by`")
    month: str
    group_by: str
    time_zone: str
    since: datetime
    until: datetime
    issued_at: datetime | None
    issued_by: str | None
    cost_usd: str


class StatementDetailOut(StatementOut):
    totals: TotalsOut
    line_count: int
    adjusted_line_count: int
    lines: list[LineOut]
    next: int | None = Field(description="The `offset` of the next page of lines")


class StatementList(BaseModel):
    results: list[StatementOut]
    next: int | None = Field(description="The `offset` of the next page")


def serialize_statement(statement: Statement) -> dict[str, Any]:
    return {
        "id": statement.id,
        "month": f"{statement.month:%Y-%m}",
        "group_by": statement.group_by,
        "time_zone": statement.time_zone,
        "since": to_datetime(statement.since_us, statement.zone),
        "until": to_datetime(statement.until_us, statement.zone),
        "issued_at": to_datetime(statement.issued_us, statement.zone) if statement.id else None,
        "issued_by": statement.issued_by or None,
        "cost_usd": to_usd(statement.cost_nanos or 0),
    }


def serialize_statement_detail(statement: Statement, lines: LineTable, offset: int, limit: int) -> dict[str, Any]:
    total = lines.compute_total()
    end = offset + limit
    return {
        **serialize_statement(statement),
        "cost_usd": to_usd(total.issued.cost_nanos),
        "totals": _serialize_line_amounts(total),
        "line_count": len(lines),
        "adjusted_line_count": len(lines.select_adjusted()),
        "lines": [{"keys": line.keys, **_serialize_line_amounts(line)} for line in lines[offset:end]],
        "next": end if end < len(lines) else None,
    }


def serialize_amounts(amounts: Amounts) -> dict[str, Any]:
    """Return the fields of `AmountsOut`, in its order."""
    counts = amounts._asdict()
    return {"cost_usd": to_usd(counts.pop("cost_nanos")), **counts}


def serialize_schedule(schedule: Schedule, project: ProjectState) -> ScheduleOut:
    return ScheduleOut(
        id=schedule.id,
        kind=schedule.kind,
        group_by=schedule.group_by,
        channel_id=schedule.channel_id,
        next_at=to_datetime(schedules.get_due_us(schedule, project), project.zone),
    )


def _serialize_line_amounts(line: Line) -> dict[str, Any]:
    return {**serialize_amounts(line.issued), "adjustment": serialize_amounts(line.adjustment)}
