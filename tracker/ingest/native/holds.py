"""Endpoints for holds and the policy. Every paid call waits for them, so they bypass Ninja's parsing."""

from django.http import HttpResponse
from ninja import Router
from ninja.errors import HttpError
from pydantic import TypeAdapter, ValidationError

from runtab.core.protocol import (
    HoldKeysRequest,
    HoldRequest,
    HoldResponse,
    Policy,
    RenewRequest,
    RenewResponse,
    RunContext,
    SpanId,
    TraceId,
)
from tracker.accounts.api_keys import ApiRequest, Caller, ingest_key
from tracker.budgets import hold_requests, holds, policy, shared_limits
from tracker.common.http import build_json_response
from tracker.ingest.native.hold_validation import prepare_hold_request
from tracker.ingest.pipeline import format_validation_error
from tracker.ingest.request_body import build_openapi_request_body, parse_json, read_body

MAX_BODY_BYTES = 128 * 1024

router = Router(tags=["native protocol"], auth=ingest_key)

_hold_request_adapter = TypeAdapter(HoldRequest)
_hold_keys_adapter = TypeAdapter(HoldKeysRequest)
_renew_request_adapter = TypeAdapter(RenewRequest)
_run_context_adapter = TypeAdapter(RunContext)


@router.post("/holds", response=HoldResponse, openapi_extra=build_openapi_request_body(HoldRequest))
def post_hold(request: ApiRequest) -> HttpResponse:
    """Request a hold. Make the call only on `granted`. On `wait` or `paused`, repeat the request after a delay."""
    hold_request = parse_hold_request(request.auth, read_body(request, MAX_BODY_BYTES))
    return build_json_response(hold_requests.request_hold(request.auth.project, hold_request))


@router.post("/holds/renew", response=RenewResponse, openapi_extra=build_openapi_request_body(RenewRequest))
def renew_holds(request: ApiRequest) -> RenewResponse:
    """Renew holds. Renew each several times per `ttl_s`, until its finished step has been accepted."""
    body = _parse_body(request, _renew_request_adapter)
    return {"missing": holds.renew_holds(request.auth.project.id, body["holds"], body["ttl_s"])}


@router.post("/holds/release", response={204: None}, openapi_extra=build_openapi_request_body(HoldKeysRequest))
def release_holds(request: ApiRequest) -> HttpResponse:
    """Release the holds of calls that were never made. A finished step releases its own hold."""
    keys = _parse_body(request, _hold_keys_adapter)["holds"]
    holds.release_holds(request.auth.project.id, keys)
    return HttpResponse(status=204)


@router.post("/contexts", response={204: None}, openapi_extra=build_openapi_request_body(RunContext))
def publish_context(request: ApiRequest, trace_id: TraceId, span_id: SpanId) -> HttpResponse:
    """Publish a step's limits in code, agents, end user and tags, before another process gets its `traceparent`."""
    context = _parse_body(request, _run_context_adapter)
    if tags := request.auth.binding.apply_tags(context.get("tags", ())):
        context["tags"] = tags
    if request.auth.binding.user:
        context["user"] = request.auth.binding.user
    shared_limits.publish_context(request.auth.project.id, trace_id, span_id, context)
    return HttpResponse(status=204)


@router.get("/contexts", response=RunContext)
def get_context(request: ApiRequest, trace_id: TraceId, span_id: SpanId) -> HttpResponse:
    """Return the context that was published for a step, or an empty one. Send it with each hold request."""
    return build_json_response(shared_limits.find_context(request.auth.project.id, trace_id, span_id))


@router.get("/policy", response={200: Policy, 204: None})
def get_policy(request: ApiRequest, version: str = "") -> HttpResponse:
    """Return the policy, or 204 if its version is still `version`."""
    project = request.auth.project
    if version == project.policy_version:
        return HttpResponse(status=204)
    return build_json_response(policy.get_policy_json(project, request.auth.binding))


def parse_hold_request(caller: Caller, body: bytes) -> HoldRequest:
    """Return the validated and normalized request, or raise HttpError."""
    hold_request = _validate_body(body, _hold_request_adapter)
    prepare_hold_request(caller.project, caller.binding, hold_request)
    return hold_request


def _parse_body[BodyT](request: ApiRequest, adapter: TypeAdapter[BodyT]) -> BodyT:
    return _validate_body(read_body(request, MAX_BODY_BYTES), adapter)


def _validate_body[BodyT](body: bytes, adapter: TypeAdapter[BodyT]) -> BodyT:
    try:
        return adapter.validate_python(parse_json(body))
    except ValidationError as error:
        raise HttpError(422, format_validation_error(error)) from error
