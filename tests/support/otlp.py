"""Builds OTLP requests and posts them. A span is a dict in OTLP's JSON encoding."""

import base64
import itertools
import json

from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest, ExportLogsServiceResponse
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from tracker.common.timestamps import now_us
from tracker.runs.content import load_steps_content

PROTOBUF = "application/x-protobuf"
JSON = "application/json"

_REQUEST_CLASSES = {"resourceLogs": ExportLogsServiceRequest, "resourceMetrics": ExportMetricsServiceRequest}
_ids = itertools.count(2**32)  # distinct from the ids of `tests.support.steps`


def make_any_value(content):
    """Return a Python value as an OTLP `AnyValue`."""
    match content:
        case bool():
            return {"boolValue": content}
        case int():
            return {"intValue": str(content)}
        case float():
            return {"doubleValue": content}
        case list():
            return {"arrayValue": {"values": [make_any_value(item) for item in content]}}
        case dict():
            return {"kvlistValue": {"values": make_key_values(content)}}
    return {"stringValue": content}


def make_key_values(attributes):
    return [{"key": key, "value": make_any_value(content)} for key, content in attributes.items()]


def add_key_prefix(prefix, **values):
    """Return `values` as attributes whose keys start with `prefix`."""
    return {f"{prefix}{key}": value for key, value in values.items()}


def make_span(name="span", attributes=(), parent=None, *, scope="app", events=(), **fields):
    """Return a one-second span: a child of `parent`, or the root of a new trace.

    `scope` is not an OTLP span field: `make_export_request` groups spans by it.
    """
    start_ns = parent["startTimeUnixNano"] if parent else (now_us() - 10**7) * 1000
    return {
        "scope": scope,
        "traceId": parent["traceId"] if parent else f"{next(_ids):032x}",
        "spanId": f"{next(_ids):016x}",
        "parentSpanId": parent["spanId"] if parent else "",
        "name": name,
        "startTimeUnixNano": start_ns,
        "endTimeUnixNano": start_ns + 10**9,
        "attributes": make_key_values(dict(attributes)),
        "events": [{"name": event_name, "attributes": make_key_values(values)} for event_name, values in events],
        **fields,
    }


def make_chat_span(parent=None, attributes=(), **fields):
    """Return a model span that costs $0.0035 with the default attributes."""
    default_attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "gpt-4o",
        "gen_ai.usage.input_tokens": 1000,
        "gen_ai.usage.output_tokens": 100,
    }
    return make_span("chat", default_attributes | dict(attributes), parent, **fields)


def make_agent_span(name="bot", parent=None, attributes=(), **fields):
    default_attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
    return make_span(f"invoke_agent {name}", default_attributes | dict(attributes), parent, **fields)


def make_tool_span(parent=None, name="search", attributes=(), **fields):
    default_attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
    return make_span(f"execute_tool {name}", default_attributes | dict(attributes), parent, **fields)


def make_export_request(*spans, service="demo-app", resource=()):
    """Return an export request with one resource, and a scope for each sequence of spans with the same `scope`."""
    scopes = [
        {"scope": {"name": scope}, "spans": list(scope_spans)}
        for scope, scope_spans in itertools.groupby(spans, lambda span: span["scope"])
    ]
    attributes = make_key_values({"service.name": service, **dict(resource)})
    return {"resourceSpans": [{"resource": {"attributes": attributes}, "scopeSpans": scopes}]}


def make_log_request(*events, scope="app", resource=()):
    """Return a log export request. Each event is a dict of attributes, and they are one second apart."""
    start_ns = (now_us() - 10**8) * 1000
    records = [
        {"timeUnixNano": start_ns + index * 10**9, "attributes": make_key_values(event)}
        for index, event in enumerate(events)
    ]
    scopes = [{"scope": {"name": scope}, "logRecords": records}]
    return {"resourceLogs": [{"resource": {"attributes": make_key_values(dict(resource))}, "scopeLogs": scopes}]}


def encode_request(message, content_type):
    """Serialize an export request as JSON or protobuf."""
    text = json.dumps(message)
    if content_type == JSON:
        return text.encode()

    message = json.loads(text, object_hook=_convert_ids_to_base64)
    request_class = _REQUEST_CLASSES.get(next(iter(message), None), ExportTraceServiceRequest)
    return ParseDict(message, request_class(), ignore_unknown_fields=True).SerializeToString()


def _convert_ids_to_base64(fields):
    """OTLP's JSON has ids in hex, but protobuf's JSON parser expects bytes in base64."""
    id_keys = fields.keys() & {"traceId", "spanId", "parentSpanId"}
    return fields | {key: base64.b64encode(bytes.fromhex(fields[key])).decode() for key in id_keys}


def post_traces(api, body, content_type=JSON, path="/v1/traces"):
    """Post `body`, assert a 200, and return its `partial_success`, which is empty if every span was accepted."""
    response = api.client.post(path, body, content_type)
    assert response.status_code == 200, response.content
    assert response["Content-Type"] == content_type
    if content_type == JSON:
        return ParseDict(response.json(), ExportTraceServiceResponse()).partial_success
    return ExportTraceServiceResponse.FromString(response.content).partial_success


def post_logs(api, request, content_type=JSON):
    """Post a log export request, assert a 200, and return its `partial_success`."""
    response = api.client.post("/v1/logs", encode_request(request, content_type), content_type)
    assert response.status_code == 200, response.content
    if content_type == JSON:
        return ParseDict(response.json(), ExportLogsServiceResponse()).partial_success
    return ExportLogsServiceResponse.FromString(response.content).partial_success


def export_spans(api, *spans, content_type=JSON):
    """Post `spans`, and assert that all were accepted."""
    body = encode_request(make_export_request(*spans), content_type)
    assert post_traces(api, body, content_type).error_message == ""


def load_step_content(step):
    """Return the stored input, output and attributes of a `Step`."""
    return load_steps_content([step]).get(step.id, {})
