"""The API's representation of usage, runs and steps.

The pydantic models only document the responses. The `serialize_*` functions build them as dicts, which is much faster.
"""

from typing import Any

import orjson
from pydantic import BaseModel, Field

from runtab.core.money import to_usd
from tracker.common.schemas import Timestamp
from tracker.common.timestamps import to_datetime
from tracker.runs.content import CONTENT_FIELDS
from tracker.runs.content_search import MatchField, RunMatches
from tracker.runs.cost_breakdown import CostLine, get_missing_items
from tracker.runs.models import Kind, Run, Status, Step
from tracker.runs.totals import Totals


class UsageOut(BaseModel):
    model_calls: int
    input_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    output_tokens: int
    tool_calls: int
    tool_failures: int
    unpriced_calls: int
    estimated_calls: int
    unenforced_calls: int
    cost_usd: str
    cache_saved_usd: str
    tool_definitions_usd: str


class RunOut(UsageOut):
    id: str = Field(description="The trace id")
    name: str
    agent: str
    status: Status
    awaiting_worker: bool = Field(description="Its work was handed off, and no process has continued it yet")
    user: str
    conversation: str
    tags: list[str]
    models: list[str]
    tools: list[str]
    started_at: Timestamp
    duration_us: int = Field(description="While the run is running, the time since it started")
    step_count: int
    limit_usd: str | None = Field(description="The limit set in the agent's code")
    checkpoint: str = Field(description="The name of the checkpoint from which it can be resumed; or empty")
    attempt_count: int
    replayed_calls: int
    replay_saved_usd: str
    overrun: bool
    looping: bool


class MatchOut(BaseModel):
    """A step that contains the searched text. `before`, `match` and `after` together are an excerpt."""

    step_id: str
    kind: Kind
    name: str
    field: MatchField
    before: str
    match: str
    after: str


class ListedRunOut(RunOut):
    matches: list[MatchOut] = Field(default=[], description="Only with `text`: the first steps that contain it")
    has_more_matches: bool = Field(default=False, description="Only with `text`: whether other steps contain it too")


class RunPageOut(BaseModel):
    results: list[ListedRunOut]
    next: str | None = Field(description="The `cursor` of the next page")
    timed_out: bool = Field(
        default=False, description="Only with `text`: the page is not full, and the search must go on from `next`"
    )


class StepOut(UsageOut):
    """A step. Its usage is what it adds to the totals, which is zero if it duplicates another step."""

    id: str
    parent_id: str | None
    kind: Kind
    name: str
    status: Status
    agent: str
    user: str
    model: str
    started_at: Timestamp
    duration_us: int
    source: str
    call: dict[str, Any] = Field(description="The reported model call")
    price_source: str = Field(description="stated, override, catalogue, reported or unpriced; otherwise empty")
    priced_as: str
    missing: list[str] = Field(
        description="Why the cost is estimated or unpriced: `rate:KEY`, `rate:KEY=VALUE` or `count:KEY`"
    )
    repeats: str = Field(description="`children` or `copy` if the step is a duplicate; otherwise empty")
    error_type: str
    error_message: str
    input: Any
    output: Any
    attributes: Any


class RunDetailOut(RunOut):
    steps: list[StepOut]


class StepPageOut(BaseModel):
    results: list[StepOut]
    next: str | None = Field(description="The `cursor` of the next page")


class CostLineOut(BaseModel):
    label: str
    count: int | None
    rate: str
    cost_usd: str


class StepDetailOut(StepOut):
    working: list[CostLineOut] = Field(description="Lines that sum to the step's cost")


def serialize_usage(totals: Totals) -> dict[str, Any]:
    fields = totals._asdict()
    fields["cost_usd"] = to_usd(fields.pop("cost_nanos"))
    fields["cache_saved_usd"] = to_usd(fields.pop("cache_saved_nanos"))
    fields["tool_definitions_usd"] = to_usd(fields.pop("definition_nanos"))
    return fields


def serialize_run(run: Run) -> dict[str, Any]:
    return {
        "id": run.trace_id,
        "name": run.name,
        "agent": run.agent,
        "status": run.status,
        "awaiting_worker": run.is_awaiting_worker,
        "user": run.user,
        "conversation": run.conversation,
        "tags": run.get_labels("tag"),
        "models": run.get_labels("model"),
        "tools": run.get_labels("tool"),
        "started_at": to_datetime(run.started_us),
        "duration_us": run.elapsed_us,
        "step_count": run.step_count,
        "limit_usd": to_usd(run.limit_nanos) if run.limit_nanos else None,
        "checkpoint": run.checkpoint,
        "attempt_count": run.attempt_count,
        "replayed_calls": run.replayed_calls,
        "replay_saved_usd": to_usd(run.replay_saved_nanos),
        "overrun": run.overrun,
        "looping": run.looping,
        **serialize_usage(run.totals),
    }


def serialize_matches(matches: RunMatches) -> dict[str, Any]:
    steps = [
        {"step_id": step.span_id, "kind": step.kind, "name": step.name, "field": step.field, **step.excerpt._asdict()}
        for step in matches.steps
    ]
    return {"matches": steps, "has_more_matches": matches.has_more}


def serialize_step(step: Step, content: dict[str, Any]) -> dict[str, Any]:
    return {
        "id": step.span_id,
        "parent_id": step.parent_id or None,
        "kind": step.kind,
        "name": step.name,
        "status": step.status,
        "agent": step.agent,
        "user": step.user,
        "model": step.model,
        "started_at": to_datetime(step.started_us),
        "duration_us": step.ended_us - step.started_us,
        "source": step.source,
        "call": step.call,
        "price_source": step.price_source,
        "priced_as": step.priced_as,
        "missing": get_missing_items(step),
        "repeats": step.repeats,
        "error_type": step.error_type,
        "error_message": step.error_message,
        **serialize_usage(step.totals),
        # Serialized separately, because content alone may reach orjson's nesting limit.
        **{field: orjson.Fragment(orjson.dumps(content.get(field))) for field in CONTENT_FIELDS},
    }


def serialize_cost_line(line: CostLine) -> dict[str, Any]:
    return {"label": line.label, "count": line.count, "rate": line.rate, "cost_usd": to_usd(line.nanos)}
