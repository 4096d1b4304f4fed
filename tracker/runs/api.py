"""The HTTP endpoints that read runs and steps."""

from collections.abc import Iterator
from contextlib import contextmanager

import orjson
from django.http import HttpResponse, StreamingHttpResponse
from django.http.response import HttpResponseBase
from ninja import Query, Router
from ninja.errors import HttpError

from runtab.core.names import normalize_name
from tracker.accounts.api_keys import ApiRequest, read_key
from tracker.common.http import build_json_response
from tracker.db.transactions import read_snapshot
from tracker.runs.content import load_steps_content
from tracker.runs.cost_breakdown import build_cost_breakdown
from tracker.runs.filters import RunSearchParams
from tracker.runs.models import Run, Step
from tracker.runs.schemas import (
    RunDetailOut,
    RunPageOut,
    StepDetailOut,
    StepPageOut,
    serialize_cost_line,
    serialize_matches,
    serialize_run,
    serialize_step,
)
from tracker.runs.search import find_run, search_runs
from tracker.runs.step_pages import STEP_BATCH_SIZE, StepPageParams, iterate_step_batches, load_step_page
from tracker.runs.time_range import InvalidQueryError

router = Router(tags=["runs"], auth=read_key)


@contextmanager
def handle_read_query() -> Iterator[None]:
    """Run the block on a read snapshot, and convert an `InvalidQueryError` to a 422 response."""
    try:
        with read_snapshot():
            yield
    except InvalidQueryError as error:
        raise HttpError(422, str(error)) from error


@router.get("/runs", response=RunPageOut)
def list_runs(request: ApiRequest, params: Query[RunSearchParams]) -> HttpResponse:
    """List the runs that match every filter. The default order is newest first."""
    with handle_read_query():
        page = search_runs(request.auth.project, params)
    if params.text:
        results = [serialize_run(run) | serialize_matches(page.matches_by_run_id[run.id]) for run in page.runs]
        return build_json_response({"results": results, "next": page.next, "timed_out": page.timed_out})
    return build_json_response({"results": [serialize_run(run) for run in page.runs], "next": page.next})


@router.get("/runs/{trace_id}", response=RunDetailOut)
def get_run(request: ApiRequest, trace_id: str, content: bool = True) -> HttpResponseBase:
    """Get one run, with all of its steps in order of start time. `content=false` omits inputs and outputs.

    A long run is streamed, so its steps can be newer than its totals.
    """
    with handle_read_query():
        run = get_run_or_404(request, trace_id)
        if run.step_count > STEP_BATCH_SIZE:
            return StreamingHttpResponse(_stream_run(run, content), content_type="application/json")
        steps = load_step_page(run.id, "", STEP_BATCH_SIZE, content).steps
    return build_json_response({**serialize_run(run), "steps": steps})


@router.get("/runs/{trace_id}/steps", response=StepPageOut)
def list_steps(request: ApiRequest, trace_id: str, params: Query[StepPageParams]) -> HttpResponse:
    """List a page of one run's steps, in order of start time."""
    with handle_read_query():
        page = load_step_page(get_run_or_404(request, trace_id).id, params.cursor, params.limit, params.content)
    return build_json_response({"results": page.steps, "next": page.next})


@router.get("/runs/{trace_id}/steps/{span_id}", response=StepDetailOut)
def get_step(request: ApiRequest, trace_id: str, span_id: str) -> HttpResponse:
    """Get one step, with the breakdown of its cost."""
    with handle_read_query():
        step = get_step_or_404(get_run_or_404(request, trace_id), span_id)
        content = load_steps_content([step]).get(step.id, {})
    cost_lines = [serialize_cost_line(line) for line in build_cost_breakdown(request.auth.project, step)]
    return build_json_response({**serialize_step(step, content), "working": cost_lines})


def get_run_or_404(request: ApiRequest, trace_id: str) -> Run:
    if run := find_run(request.auth.project.id, trace_id):
        return run
    raise HttpError(404, f"This project has no run with trace_id {normalize_name(trace_id)!r}.")


def get_step_or_404(run: Run, span_id: str) -> Step:
    span_id = normalize_name(span_id).lower()
    if step := run.steps.filter(span_id=span_id).first():
        return step
    raise HttpError(404, f"This run has no step with span_id {span_id!r}.")


def _stream_run(run: Run, include_content: bool) -> Iterator[bytes]:
    """Yield the JSON of `RunDetailOut`, one batch of steps at a time."""
    yield orjson.dumps(serialize_run(run), option=orjson.OPT_UTC_Z)[:-1] + b',"steps":['
    separator = b""
    for steps in iterate_step_batches(run.id, include_content):
        yield separator + orjson.dumps(steps, option=orjson.OPT_UTC_Z)[1:-1]
        separator = b","
    yield b"]}"
