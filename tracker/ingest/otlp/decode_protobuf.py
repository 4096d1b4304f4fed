"""Decodes OTLP's protobuf encoding."""

from base64 import b64encode
from collections.abc import Callable, Iterator, Set
from typing import Any

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from ninja.errors import HttpError
from opentelemetry.proto.common.v1 import common_pb2
from opentelemetry.proto.logs.v1 import logs_pb2
from opentelemetry.proto.resource.v1 import resource_pb2
from opentelemetry.proto.trace.v1 import trace_pb2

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

_DEFERRED_FIELDS = {"resource_spans", "scope_spans", "spans", "links", "array_value", "kvlist_value"}
# The string fields that are read.
_TEXT_FIELDS = {"key", "string_value", "name", "event_name", "message"}


def _build_schema(text_fields: Set[str]) -> DescriptorPool:
    """Return OTLP's schema with its `_DEFERRED_FIELDS`, and its strings other than `text_fields`, declared as bytes.

    The generated classes reject a whole request for one invalid UTF-8 sequence or one deeply nested value, and they
    build every span before the spans can be counted.
    """
    schema = DescriptorPool()
    for module in (common_pb2, resource_pb2, trace_pb2, logs_pb2):
        file = FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        nested_messages = [nested for message in file.message_type for nested in message.nested_type]
        for message in (*file.message_type, *nested_messages):
            for field in message.field:
                is_unread_string = field.type == FieldDescriptorProto.TYPE_STRING and field.name not in text_fields
                if is_unread_string or field.name in _DEFERRED_FIELDS:
                    field.type = FieldDescriptorProto.TYPE_BYTES
                    field.ClearField("type_name")
        schema.Add(file)
    return schema


_TEXT_SCHEMA = _build_schema(_TEXT_FIELDS)
_BYTES_SCHEMA = _build_schema(set())


def _build_parser(message_name: str) -> Callable[[bytes], Any]:
    """Return a function that parses one type of message, and replaces any invalid UTF-8 in it with U+FFFD."""
    full_name = f"opentelemetry.proto.{message_name}"
    parse_as_text = GetMessageClass(_TEXT_SCHEMA.FindMessageTypeByName(full_name)).FromString
    parse_as_bytes = GetMessageClass(_BYTES_SCHEMA.FindMessageTypeByName(full_name)).FromString

    def parse_message(encoded: bytes) -> Any:
        try:
            return parse_as_text(encoded)
        except DecodeError:
            message = parse_as_bytes(encoded)
            _replace_invalid_utf8(message)
            return parse_as_text(message.SerializeToString())

    return parse_message


def _replace_invalid_utf8(message: Any) -> None:
    for field, value in message.ListFields():
        if field.name in _TEXT_FIELDS:
            setattr(message, field.name, value.decode(errors="replace").encode())
        elif field.message_type:
            for child in to_bounded_list(value) if field.is_repeated else [value]:
                _replace_invalid_utf8(child)


# The export requests of all record types have the same field numbers in these three envelope messages.
_parse_request = _build_parser("trace.v1.TracesData")
_parse_resource_entry = _build_parser("trace.v1.ResourceSpans")
_parse_scope_entry = _build_parser("trace.v1.ScopeSpans")

_parse_span = _build_parser("trace.v1.Span")
_parse_log_record = _build_parser("logs.v1.LogRecord")
_parse_array = _build_parser("common.v1.ArrayValue")
_parse_key_value_list = _build_parser("common.v1.KeyValueList")


def decode_spans(body: bytes) -> Iterator[Span | InvalidRecord]:
    """Yield the spans of a trace export request."""
    return _decode_records(body, _decode_span)


def decode_logs(body: bytes) -> Iterator[LogRecord | InvalidRecord]:
    """Yield the records of a log export request."""
    return _decode_records(body, _decode_log_record)


def _decode_log_record(encoded_record: bytes, origin: Origin) -> LogRecord:
    record = _parse_log_record(encoded_record)
    return LogRecord(
        origin=origin,
        time_ns=record.time_unix_nano,
        observed_time_ns=record.observed_time_unix_nano,
        event_name=record.event_name,
        body=record.body.string_value,
        attributes=_decode_attributes(record.attributes),
    )


def _decode_span(encoded_span: bytes, origin: Origin) -> Span:
    span = _parse_span(encoded_span)
    status = span.status
    failed = status.code == STATUS_CODE_ERROR
    events = span.events
    return Span(
        origin=origin,
        trace_id=span.trace_id.hex(),
        id=span.span_id.hex(),
        parent_id=span.parent_span_id.hex(),
        name=span.name,
        start_ns=span.start_time_unix_nano,
        end_ns=span.end_time_unix_nano,
        failed=failed,
        status_message=status.message if failed else "",
        attributes=_decode_attributes(span.attributes),
        events=[_decode_event(event) for event in to_bounded_list(events)] if events else [],
    )


def _decode_event(event: Any) -> SpanEvent:
    return SpanEvent(event.name, _decode_attributes(event.attributes))


def _decode_records[Record](
    body: bytes, decode_record: Callable[[bytes, Origin], Record]
) -> Iterator[Record | InvalidRecord]:
    """Yield the records of an export request. A malformed envelope raises `HttpError` before the first one."""
    try:
        groups = _decode_envelope(body)
    except DecodeError as error:
        raise HttpError(400, "The body is not an OTLP export request in protobuf.") from error
    for origin, encoded_records in groups:
        for encoded_record in encoded_records:
            try:
                yield decode_record(encoded_record, origin)
            except DecodeError:
                yield InvalidRecord("it is not valid protobuf", origin)
            except HttpError as error:
                yield InvalidRecord(error.message, origin)


def _decode_envelope(body: bytes) -> list[RecordGroup]:
    """Decode the resources and scopes of a request, and check the number of its records."""
    groups: list[RecordGroup] = []
    record_count = 0
    resource_entries = _parse_request(body).resource_spans
    check_record_count(len(resource_entries))
    for resource_entry in map(_parse_resource_entry, resource_entries):
        check_record_count(len(groups) + len(resource_entry.scope_spans))
        resource = build_resource_origin(_decode_attributes(resource_entry.resource.attributes))
        for scope_entry in map(_parse_scope_entry, resource_entry.scope_spans):
            record_count += len(scope_entry.spans)
            check_record_count(record_count)
            origin = build_scope_origin(resource, scope_entry.scope.name)
            groups.append(RecordGroup(origin, scope_entry.spans[:]))
    return groups


def _decode_attributes(key_values: Any, depth: int = 0) -> Attributes:
    # This is the hottest loop of ingestion, so non-empty strings and non-zero integers are decoded inline.
    attributes = {}
    for key_value in to_bounded_list(key_values):
        value = key_value.value
        attributes[key_value.key] = value.string_value or value.int_value or _decode_any_value(value, depth)
    return attributes


def _decode_any_value(any_value: Any, depth: int) -> Any:
    """Convert an OTLP `AnyValue` to a Python value. An empty one becomes an empty string."""
    value_type = any_value.WhichOneof("value")
    match value_type:
        case "int_value" | "double_value" | "bool_value":
            return getattr(any_value, value_type)
        case "bytes_value":
            return b64encode(any_value.bytes_value).decode()
        case "array_value" | "kvlist_value" if depth == MAX_NESTING_DEPTH:
            return NESTING_LIMIT_MARKER
        case "array_value":
            items = _parse_array(any_value.array_value).values
            return decode_array(items, lambda item: _decode_any_value(item, depth + 1))
        case "kvlist_value":
            return _decode_attributes(_parse_key_value_list(any_value.kvlist_value).values, depth + 1)
    return any_value.string_value
