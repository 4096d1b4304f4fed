"""Reads a run's steps in order of start time, in bounded memory."""

import re
from collections.abc import Iterator
from itertools import batched
from typing import Any, NamedTuple

from django.db.models import Q
from pydantic import BaseModel, Field

from tracker.db.transactions import read_snapshot
from tracker.runs.content import load_steps_content
from tracker.runs.models import Step
from tracker.runs.schemas import serialize_step
from tracker.runs.time_range import InvalidQueryError

STEP_BATCH_SIZE = 200
MAX_STEP_PAGE_SIZE = 1000
KEY_BATCH_SIZE = 25_000  # no index has this order, so each batch of keys costs a scan of the run's steps

_CURSOR = re.compile(r"(?P<started_us>[0-9]{1,18})\.(?P<id>[0-9]{1,18})")


class StepPageParams(BaseModel):
    content: bool = Field(default=True, description="Whether to include inputs, outputs and attributes")
    limit: int = Field(default=STEP_BATCH_SIZE, ge=1, le=MAX_STEP_PAGE_SIZE)
    cursor: str = Field(default="", description="The `next` value of the previous page")


class _StepKey(NamedTuple):
    started_us: int
    id: int


class StepPage(NamedTuple):
    steps: list[dict[str, Any]]  # serialized
    next: str | None


def load_step_page(run_id: int, cursor: str, limit: int, include_content: bool) -> StepPage:
    """Return the `limit` steps that follow `cursor`."""
    keys = _select_keys(run_id, _parse_cursor(cursor), limit + 1)
    next_cursor = "{}.{}".format(*keys[limit - 1]) if len(keys) > limit else None
    return StepPage(_serialize_steps([key.id for key in keys[:limit]], include_content), next_cursor)


def iterate_step_batches(run_id: int, include_content: bool) -> Iterator[list[dict[str, Any]]]:
    """Yield all serialized steps in batches. No transaction stays open while the consumer has a batch."""
    keys = _select_keys(run_id, None, KEY_BATCH_SIZE)
    while keys:
        for batch in batched(keys, STEP_BATCH_SIZE, strict=False):
            with read_snapshot():
                steps = _serialize_steps([key.id for key in batch], include_content)
            yield steps
        keys = _select_keys(run_id, keys[-1], KEY_BATCH_SIZE) if len(keys) == KEY_BATCH_SIZE else []


def _parse_cursor(cursor: str) -> _StepKey | None:
    if not cursor:
        return None
    match = _CURSOR.fullmatch(cursor)
    if not match:
        raise InvalidQueryError(f"`cursor` must be the `next` of a page of steps, got {cursor[:50]!r}.")
    return _StepKey(int(match["started_us"]), int(match["id"]))


def _select_keys(run_id: int, after: _StepKey | None, count: int) -> list[_StepKey]:
    steps = Step.objects.filter(run=run_id)
    if after:
        steps = steps.filter(Q(started_us__gt=after.started_us) | Q(started_us=after.started_us, id__gt=after.id))
    return list(map(_StepKey._make, steps.order_by(*_StepKey._fields).values_list(*_StepKey._fields)[:count]))


def _serialize_steps(step_ids: list[int], include_content: bool) -> list[dict[str, Any]]:
    steps = Step.objects.in_bulk(step_ids)
    content_by_step_id = load_steps_content(steps.values()) if include_content else {}
    return [serialize_step(steps[step_id], content_by_step_id.get(step_id, {})) for step_id in step_ids]
