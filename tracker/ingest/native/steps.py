"""The native protocol endpoint for steps."""

from functools import partial
from typing import Any

from django.http import HttpResponse, JsonResponse
from ninja import Router
from ninja.errors import HttpError

from runtab.core.protocol import StepsRequest, StepsResponse
from tracker.accounts.api_keys import ApiRequest, Caller, ingest_key
from tracker.ingest.pipeline import Rejection, ingest_steps
from tracker.ingest.process_pool import ingest_pool
from tracker.ingest.request_body import build_openapi_request_body, parse_json, read_body
from tracker.runs.models import SDK_SOURCE

MAX_STEPS = 10_000

router = Router(tags=["native protocol"], auth=ingest_key)


@router.post("/steps", response=StepsResponse, openapi_extra=build_openapi_request_body(StepsRequest))
def post_steps(request: ApiRequest) -> HttpResponse:
    """Record a batch of steps. Accepted steps are committed before the response. Resending a step has no effect."""
    body = read_body(request)
    return JsonResponse(ingest_pool.run_or_offload(partial(_ingest_body, request.auth), body))


def _ingest_body(caller: Caller, body: bytes) -> StepsResponse:
    steps = parse_raw_steps(body)
    rejections = ingest_steps(caller.project, ((step, SDK_SOURCE) for step in steps), caller.binding)
    return build_steps_response(len(steps), rejections)


def build_steps_response(step_count: int, rejections: list[Rejection]) -> StepsResponse:
    return {
        "accepted": step_count - len(rejections),
        "rejected": [{"index": rejection.step_index, "reason": rejection.reason} for rejection in rejections],
    }


def parse_raw_steps(body: bytes) -> list[Any]:
    """Return the steps unvalidated. Ingest validates each separately, so that an invalid one rejects only itself."""
    document = parse_json(body)
    steps = document.get("steps") if isinstance(document, dict) else None
    if not isinstance(steps, list):
        raise HttpError(422, 'The body must be an object with a list of "steps".')
    if len(steps) > MAX_STEPS:
        raise HttpError(413, f"A batch may have at most {MAX_STEPS:,} steps, got {len(steps):,}.")
    return steps
