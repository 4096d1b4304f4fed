"""Endpoints for the holds and steps of a client that leaves the parsing of providers' formats to the tracker."""

from functools import partial
from typing import Any

from django.http import HttpResponse, JsonResponse
from ninja import Router
from ninja.errors import HttpError
from pydantic import TypeAdapter, ValidationError

from runtab.core.exchange_protocol import Exchange, ExchangeHoldRequest, ExchangeHoldResponse, ExchangeStepsRequest
from runtab.core.protocol import HoldRequest, HoldResponse, RejectedStep, StepsResponse
from tracker.accounts.api_keys import ApiRequest, Caller, ingest_key
from tracker.budgets import hold_requests
from tracker.common.http import build_json_response
from tracker.ingest.native.exchanges.holds import request_exchange_hold
from tracker.ingest.native.exchanges.shapes import InvalidShapeError
from tracker.ingest.native.exchanges.steps import expand_step
from tracker.ingest.native.hold_validation import prepare_hold_request
from tracker.ingest.native.steps import parse_raw_steps
from tracker.ingest.pipeline import format_validation_error, ingest_steps
from tracker.ingest.process_pool import ingest_pool
from tracker.ingest.request_body import build_openapi_request_body, parse_json, read_body
from tracker.runs.models import SDK_SOURCE

# A larger hold request takes so long to parse that it uses the capacity of ingest, not that of other holds.
MAX_SMALL_HOLD_BYTES = 2**20

router = Router(tags=["native protocol"], auth=ingest_key)

_hold_request_adapter = TypeAdapter(ExchangeHoldRequest)
_exchange_adapter = TypeAdapter(Exchange)


@router.post(
    "/holds/exchange", response=ExchangeHoldResponse, openapi_extra=build_openapi_request_body(ExchangeHoldRequest)
)
def post_exchange_hold(request: ApiRequest) -> HttpResponse:
    """Request a hold for a provider request, from its shape. Treat the response's `hold` as that of `POST /holds`."""
    body = read_body(request)
    task = partial(_answer_hold_body, request.auth)
    response = ingest_pool.run_or_offload(task, body) if len(body) > MAX_SMALL_HOLD_BYTES else task(body)
    return build_json_response(response)


@router.post("/steps/exchanges", response=StepsResponse, openapi_extra=build_openapi_request_body(ExchangeStepsRequest))
def post_exchange_steps(request: ApiRequest) -> HttpResponse:
    """Record a batch as `POST /steps` does. A step with an `exchange` gets its call and content from that."""
    body = read_body(request)
    return JsonResponse(ingest_pool.run_or_offload(partial(_ingest_body, request.auth), body))


def _answer_hold_body(caller: Caller, body: bytes) -> ExchangeHoldResponse:
    try:
        request = _hold_request_adapter.validate_python(parse_json(body))
        return request_exchange_hold(caller.project, request, partial(_request_hold, caller))
    except (ValidationError, InvalidShapeError) as error:
        raise HttpError(422, _describe_error(error)) from error


def _request_hold(caller: Caller, hold_request: HoldRequest) -> HoldResponse:
    prepare_hold_request(caller.project, caller.binding, hold_request)
    return hold_requests.request_hold(caller.project, hold_request)


def _ingest_body(caller: Caller, body: bytes) -> StepsResponse:
    raw_steps = parse_raw_steps(body)
    steps: list[Any] = []
    source_indexes: list[int] = []  # for each of `steps`, the index in `raw_steps` that it came from
    reason_by_index: dict[int, str] = {}
    for index, step in enumerate(raw_steps):
        try:
            has_exchange = isinstance(step, dict) and "exchange" in step
            steps += expand_step(step, _exchange_adapter.validate_python(step["exchange"])) if has_exchange else [step]
        except (ValidationError, InvalidShapeError) as error:
            reason_by_index[index] = f"exchange: {_describe_error(error)}"
        source_indexes += [index] * (len(steps) - len(source_indexes))
    for rejection in ingest_steps(caller.project, ((step, SDK_SOURCE) for step in steps), caller.binding):
        reason_by_index.setdefault(source_indexes[rejection.step_index], rejection.reason)
    rejected = [RejectedStep(index=index, reason=reason) for index, reason in sorted(reason_by_index.items())]
    return {"accepted": len(raw_steps) - len(rejected), "rejected": rejected}


def _describe_error(error: ValidationError | InvalidShapeError) -> str:
    return format_validation_error(error) if isinstance(error, ValidationError) else str(error)
