"""Decodes OTLP's JSON encoding, in which ids are hex and any field may be null or omitted."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ninja.errors import HttpError

from tracker.ingest.otlp.log_record import LogRecord
from tracker.ingest.otlp.records import (
    MAX_NESTING_DEPTH,
    NESTING_LIMIT_MARKER,
    Attributes,
    InvalidRecord,
    Origin,
    RecordGroup,
    build_resource_origin,
    build_scope_origin,
    check_record_count,
    decode_array,
    to_bounded_list,
)
from tracker.ingest.otlp.span import STATUS_CODE_ERROR, Span, SpanEvent
from tracker.ingest.request_body import parse_json

# The exceptions that decoding raises when a JSON value has an unexpected type.
_WRONG_TYPE_ERRORS = (AttributeError, TypeError, ValueError, OverflowError)


class _EnvelopeKeys(NamedTuple):
    """The names of the three nested lists of an export request, which depend on the type of record."""

    resources: str
    scopes: str
    records: str


_TRACE_KEYS = _EnvelopeKeys(resources="resourceSpans", scopes="scopeSpans", records="spans")
_LOG_KEYS = _EnvelopeKeys(resources="resourceLogs", scopes="scopeLogs", records="logRecords")


def decode_spans(body: bytes) -> Iterator[Span | InvalidRecord]:
    """Yield the spans of a trace export request."""
    return _decode_records(body, _TRACE_KEYS, _decode_span)


def decode_logs(body: bytes) -> Iterator[LogRecord | InvalidRecord]:
    """Yield the records of a log export request."""
    return _decode_records(body, _LOG_KEYS, _decode_log_record)


def _decode_log_record(record: Any, origin: Origin) -> LogRecord:
    return LogRecord(
        origin=origin,
        time_ns=int(record.get("timeUnixNano") or 0),
        observed_time_ns=int(record.get("observedTimeUnixNano") or 0),
        event_name=_get_string(record, "eventName"),
        body=_get_string(record.get("body") or {}, "stringValue"),
        attributes=_decode_attributes(_get_list(record, "attributes")),
    )


def _decode_span(span: Any, origin: Origin) -> Span:
    status = span.get("status") or {}
    return Span(
        origin=origin,
        trace_id=_get_string(span, "traceId"),
        id=_get_string(span, "spanId"),
        parent_id=_get_string(span, "parentSpanId"),
        name=_get_string(span, "name"),
        start_ns=int(span.get("startTimeUnixNano") or 0),
        end_ns=int(span.get("endTimeUnixNano") or 0),
        failed=status.get("code") in (STATUS_CODE_ERROR, "STATUS_CODE_ERROR"),
        status_message=_get_string(status, "message"),
        attributes=_decode_attributes(_get_list(span, "attributes")),
        events=[_decode_event(event) for event in to_bounded_list(_get_list(span, "events"))],
    )


def _decode_event(event: Any) -> SpanEvent:
    return SpanEvent(_get_string(event, "name"), _decode_attributes(_get_list(event, "attributes")))


def _decode_records[Record](
    body: bytes, keys: _EnvelopeKeys, decode_record: Callable[[Any, Origin], Record]
) -> Iterator[Record | InvalidRecord]:
    """Yield the records of an export request. A malformed envelope raises `HttpError` before the first one."""
    try:
        groups = _decode_envelope(parse_json(body) if body else {}, keys)
    except _WRONG_TYPE_ERRORS as error:
        raise HttpError(400, "The body is not an OTLP export request in JSON.") from error
    for origin, encoded_records in groups:
        for encoded_record in encoded_records:
            try:
                yield decode_record(encoded_record, origin)
            except _WRONG_TYPE_ERRORS:
                yield InvalidRecord("one of its fields has the wrong type", origin)
            except HttpError as error:
                yield InvalidRecord(error.message, origin)


def _decode_envelope(request: Any, keys: _EnvelopeKeys) -> list[RecordGroup]:
    """Decode the resources and scopes of a request, and check the number of its records."""
    groups: list[RecordGroup] = []
    record_count = 0
    resource_entries = _get_list(request, keys.resources)
    check_record_count(len(resource_entries))
    for resource_entry in resource_entries:
        resource_attributes = _decode_attributes(_get_list(resource_entry.get("resource") or {}, "attributes"))
        resource = build_resource_origin(resource_attributes)
        for scope_entry in _get_list(resource_entry, keys.scopes):
            encoded_records = _get_list(scope_entry, keys.records)
            origin = build_scope_origin(resource, _get_string(scope_entry.get("scope") or {}, "name"))
            groups.append(RecordGroup(origin, encoded_records))
            record_count += len(encoded_records)
            check_record_count(max(record_count, len(groups)))
    return groups


def _decode_attributes(key_values: list[Any], depth: int = 0) -> Attributes:
    return {
        _get_string(key_value, "key"): _decode_any_value(key_value.get("value") or {}, depth)
        for key_value in to_bounded_list(key_values)
    }


def _decode_any_value(any_value: Any, depth: int) -> Any:
    """Convert an OTLP `AnyValue` to a Python value. An empty one becomes an empty string."""
    for value_type, content in any_value.items():
        match value_type:
            case _ if content is None:
                continue
            case "stringValue" | "bytesValue":
                return str(content)
            case "boolValue":
                return bool(content)
            case "intValue":
                number = int(content)
                return number if -(2**63) <= number < 2**63 else str(number)
            case "doubleValue":
                return float(content)
            case "arrayValue" | "kvlistValue" if depth == MAX_NESTING_DEPTH:
                return NESTING_LIMIT_MARKER
            case "arrayValue":
                return decode_array(_get_list(content, "values"), lambda item: _decode_any_value(item or {}, depth + 1))
            case "kvlistValue":
                return _decode_attributes(_get_list(content, "values"), depth + 1)
    return ""


def _get_string(message: Any, field: str) -> str:
    return str(message.get(field) or "")


def _get_list(message: Any, field: str) -> list[Any]:
    items = message.get(field) or []
    if not isinstance(items, list):
        raise TypeError(f"{field} must be a list, got {type(items).__name__}")
    return items
