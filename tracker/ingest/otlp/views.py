"""The OTLP/HTTP endpoints: `POST /v1/traces`, `/v1/logs` and `/v1/metrics`."""

import logging
from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from django.contrib.auth.decorators import login_not_required
from django.http import HttpRequest, HttpResponse
from django.views.decorators.csrf import csrf_exempt
from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message
from google.rpc.status_pb2 import Status
from ninja.errors import HttpError
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from runtab.core.protocol import DropReason
from tracker.accounts.api_keys import Caller, ingest_key
from tracker.common.http import (
    DATABASE_UNAVAILABLE_ERRORS,
    INVALID_API_KEY_MESSAGE,
    OverloadedError,
    build_database_unavailable_response,
    build_retry_response,
)
from tracker.ingest.drops import add_drop_counts
from tracker.ingest.otlp.signals import JSON, PROTOBUF, ingest_logs, ingest_spans
from tracker.ingest.process_pool import ingest_pool
from tracker.ingest.request_body import read_body

logger = logging.getLogger(__name__)

MAX_REPORTED_REJECTIONS = 5

_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 405: {"Allow": "POST"}}


@csrf_exempt
@login_not_required
def export_signal(request: HttpRequest, signal: str) -> HttpResponse:
    """Handle an export request. Accepted records are committed before the response, and a resend changes nothing."""
    try:
        if request.method != "POST":
            raise HttpError(405, f"Send {signal} with POST.")
        result = _HANDLERS_BY_SIGNAL[signal](request, _authenticate_request(request))
    except HttpError as error:
        return _build_error_response(request, error.message, error.status_code)
    except OverloadedError as error:
        return build_retry_response(str(error), partial(_build_error_response, request))
    except DATABASE_UNAVAILABLE_ERRORS as error:
        return build_database_unavailable_response(error, partial(_build_error_response, request))
    return _build_response(request, result, 200)


def _export_traces(request: HttpRequest, caller: Caller) -> Message:
    result = ExportTraceServiceResponse()
    if errors := _ingest_request(request, caller, ingest_spans):
        result.partial_success.rejected_spans = len(errors)
        result.partial_success.error_message = _summarize_errors(errors)
    return result


def _export_logs(request: HttpRequest, caller: Caller) -> Message:
    result = ExportLogsServiceResponse()
    if errors := _ingest_request(request, caller, ingest_logs):
        result.partial_success.rejected_log_records = len(errors)
        result.partial_success.error_message = _summarize_errors(errors)
    return result


def _export_metrics(request: HttpRequest, _caller: Caller) -> Message:
    """Discard the metrics, which repeat the usage in logs and spans."""
    _read_export_body(request)
    return ExportMetricsServiceResponse()


_HANDLERS_BY_SIGNAL = {"traces": _export_traces, "logs": _export_logs, "metrics": _export_metrics}


def _ingest_request(
    request: HttpRequest, caller: Caller, ingest_body: Callable[[Caller, str, bytes], list[str]]
) -> list[str]:
    """Return the result of `ingest_body`. Log every rejection, because most exporters do not.

    A request that is rejected entirely is counted as a drop, because exporters do not retry it.
    """
    try:
        body = _read_export_body(request)
        errors = ingest_pool.run_or_offload(partial(ingest_body, caller, str(request.content_type)), body)
    except HttpError as error:
        logger.warning("Rejected a request to %s: %s", request.path_info, error.message)
        reason: DropReason = "too_large" if error.status_code == 413 else "unreadable"
        add_drop_counts(caller.project.id, {(request.path_info.rstrip("/"), "requests", reason): 1})
        raise
    if errors:
        logger.warning("Rejected %d OTLP records: %s", len(errors), _summarize_errors(errors))
    return errors


def _read_export_body(request: HttpRequest) -> bytes:
    if request.content_type not in (PROTOBUF, JSON):
        raise HttpError(415, f"Content-Type must be {PROTOBUF} or {JSON}, got {request.content_type!r:.100}.")
    return read_body(request)


def _summarize_errors(errors: list[str]) -> str:
    return "; ".join(errors[:MAX_REPORTED_REJECTIONS])


def _authenticate_request(request: HttpRequest) -> Caller:
    """Return the caller of the request's API key. Raise `HttpError` unless the key may ingest."""
    scheme, _, api_key = request.META.get("HTTP_AUTHORIZATION", "").strip().partition(" ")
    if scheme.lower() == "basic":  # Langfuse's SDKs send their secret key as the password
        with suppress(ValueError):
            api_key = b64decode(api_key).decode().partition(":")[2]
    caller = ingest_key.authenticate(request, api_key)
    if not caller:
        raise HttpError(401, INVALID_API_KEY_MESSAGE)
    return caller


def _build_error_response(request: HttpRequest, message: str, status: int) -> HttpResponse:
    return _build_response(request, Status(message=message), status)


def _build_response(request: HttpRequest, message: Message, status: int) -> HttpResponse:
    """Serialize `message` in the encoding of the request, as OTLP requires."""
    headers = _HEADERS_BY_STATUS.get(status)
    if request.content_type == PROTOBUF:
        return HttpResponse(message.SerializeToString(), content_type=PROTOBUF, status=status, headers=headers)
    return HttpResponse(MessageToJson(message, indent=None), content_type=JSON, status=status, headers=headers)
