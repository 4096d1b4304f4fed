"""Corrupted input never causes a 500, and never causes the loss of valid input in the same request."""

import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support import otlp
from tests.support.steps import make_model_step, make_trace_id
from tracker.accounts.project_lock import get_project_state
from tracker.ingest.otlp.decode_protobuf import decode_spans
from tracker.ingest.otlp.traces.convert import convert_span
from tracker.ingest.otlp.traces.dialects import DIALECTS
from tracker.ingest.pipeline import ingest_steps
from tracker.ledger.verify import find_mismatches
from tracker.runs.models import Step

pytestmark = pytest.mark.slow

CAPTURES_DIRECTORY = Path(__file__).parent / "captures"
CAPTURED_BODIES = [file.read_bytes() for file in sorted(CAPTURES_DIRECTORY.glob("*/001.pb"))]
SPAN_LOCATIONS = [(body, index) for body in CAPTURED_BODIES for index, _ in enumerate(decode_spans(body))]
ATTRIBUTE_KEYS = sorted({key for dialect in DIALECTS for keys in dialect.fields.values() for key in keys})
JSON_KEYS = ["role", "parts", "content", "type", "text", "tool_calls", "function", "tool_call", "usage", "input", "id"]

strings = st.sampled_from(JSON_KEYS) | st.text(st.characters(), max_size=5) | st.sampled_from(["\0", "\ud83d", "NaN"])
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | strings | st.sampled_from([2**63, 10**30, -1, 1e308]),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(strings, children, max_size=3),
    max_leaves=6,
)
# Each patch is a relative offset and the bytes to write there.
byte_patches = st.lists(st.tuples(st.floats(0, 1), st.binary(min_size=1, max_size=3)), max_size=4)
# All examples of a test share one database, so each uses new trace ids.
fuzz_settings = settings(suppress_health_check=list(HealthCheck), max_examples=150)


def mutate_value(data, value):
    """Return a copy of `value` with one element replaced, at any depth, including inside a JSON string."""
    if isinstance(value, str) and value.startswith(("{", "[")) and data.draw(st.integers(0, 5)):
        try:
            return json.dumps(mutate_value(data, json.loads(value)))
        except ValueError:
            return value[:-1]
    if not value or not isinstance(value, dict | list) or data.draw(st.integers(0, 9)) == 9:
        return data.draw(json_values)
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    mutated = value.copy()
    mutated[key] = mutate_value(data, value[key])
    return mutated


def apply_patches(encoded, patches):
    patched = bytearray(encoded)
    for relative_offset, replacement in patches:
        offset = int(relative_offset * len(encoded))
        patched[offset : offset + len(replacement)] = replacement
    return bytes(patched)


def is_stored(trace_id):
    return Step.objects.filter(run__trace_id=trace_id).exists()


def decode_captured_span(body, index):
    span = list(decode_spans(body))[index]
    span.trace_id = make_trace_id()
    return span


def make_detailed_span():
    messages = '[{"role": "user", "parts": [{"type": "text", "content": "Hi"}]}]'
    attributes = {"gen_ai.input.messages": messages, "a": [{}]}
    return otlp.make_chat_span(None, attributes, status={"code": 2}, events=[("exception", {"exception.type": "E"})])


def check_only_corrupted_span_can_be_rejected(api, body, content_type, valid_span):
    """Post a request of `valid_span` and one corrupted span. Each must be either stored or reported as rejected."""
    initial_step_count = Step.objects.count()
    rejected_count = otlp.post_traces(api, body, content_type).rejected_spans
    assert is_stored(valid_span["traceId"])
    assert Step.objects.count() - initial_step_count == 2 - rejected_count


def check_request_is_atomic(api, body, content_type, valid_span):
    """Post a request with a corrupted envelope. A 200 must store `valid_span`, and a 400 must store nothing."""
    initial_step_count = Step.objects.count()
    response = api.client.post("/v1/traces", body, content_type)
    if response.status_code == 200:
        assert is_stored(valid_span["traceId"])
    else:
        assert response.status_code == 400
        assert Step.objects.count() == initial_step_count


@settings(fuzz_settings, max_examples=400)
@given(
    st.sampled_from(SPAN_LOCATIONS),
    st.dictionaries(st.sampled_from(ATTRIBUTE_KEYS), json_values, max_size=2),
    st.data(),
)
def test_span_with_mutated_attributes_is_stored_or_rejected_individually(project, location, extra_attributes, data):
    valid_span = decode_captured_span(*location)
    span = decode_captured_span(*location)
    if span.attributes:
        key = data.draw(st.sampled_from(sorted(span.attributes)))
        span.attributes[key] = mutate_value(data, span.attributes[key])
    span.attributes |= extra_attributes

    raw_steps = [(step, span.origin.source) for step in (*convert_span(span), *convert_span(valid_span))]
    rejections = ingest_steps(get_project_state(project), raw_steps)

    assert is_stored(valid_span.trace_id)
    assert [rejection.step_index for rejection in rejections] == ([] if is_stored(span.trace_id) else [0])
    for rejection in rejections:
        # Only an invalid count or cost, or a lone surrogate in a name, is a reason to lose a span.
        assert rejection.reason.startswith("call.") or "unicode" in rejection.reason


@fuzz_settings
@given(st.sampled_from(CAPTURED_BODIES), byte_patches)
def test_corrupted_protobuf_span_does_not_affect_other_spans(api, captured_body, patches):
    valid_span = otlp.make_chat_span()
    request = ExportTraceServiceRequest.FromString(
        otlp.encode_request(otlp.make_export_request(valid_span), otlp.PROTOBUF)
    )
    span = ExportTraceServiceRequest.FromString(captured_body).resource_spans[0].scope_spans[0].spans[0]
    span.trace_id = bytes.fromhex(make_trace_id())
    request.resource_spans[0].scope_spans[0].spans.insert(0, span)

    encoded_span = span.SerializeToString()
    corrupted_span = apply_patches(encoded_span, patches)[: len(encoded_span)]
    prefix, suffix = request.SerializeToString().split(encoded_span)
    check_only_corrupted_span_can_be_rejected(api, prefix + corrupted_span + suffix, otlp.PROTOBUF, valid_span)


@fuzz_settings
@given(st.sampled_from(CAPTURED_BODIES), byte_patches)
def test_corrupted_protobuf_request_is_accepted_or_rejected_entirely(api, captured_body, patches):
    valid_span = otlp.make_chat_span()
    # Concatenated protobuf messages are merged.
    body = otlp.encode_request(otlp.make_export_request(valid_span), otlp.PROTOBUF) + apply_patches(
        captured_body, patches
    )
    check_request_is_atomic(api, body, otlp.PROTOBUF, valid_span)


@fuzz_settings
@given(st.data())
def test_corrupted_json_span_does_not_affect_other_spans(api, data):
    valid_span = make_detailed_span()
    request = otlp.make_export_request(valid_span)
    request["resourceSpans"][0]["scopeSpans"][0]["spans"].insert(0, mutate_value(data, make_detailed_span()))
    check_only_corrupted_span_can_be_rejected(api, json.dumps(request), otlp.JSON, valid_span)


@fuzz_settings
@given(st.data())
def test_corrupted_json_request_is_accepted_or_rejected_entirely(api, data):
    valid_span = make_detailed_span()
    request = otlp.make_export_request(valid_span)
    [resource_entry] = otlp.make_export_request(make_detailed_span())["resourceSpans"]
    request["resourceSpans"].append(mutate_value(data, resource_entry))
    check_request_is_atomic(api, json.dumps(request), otlp.JSON, valid_span)


@fuzz_settings
@given(json_values | st.fixed_dictionaries({"resourceSpans": json_values}))
def test_json_that_is_no_export_request_stores_nothing(api, request_body):
    assert api.client.post("/v1/traces", json.dumps(request_body), otlp.JSON).status_code in (200, 400)
    assert not Step.objects.exists()


@fuzz_settings
@given(st.data())
def test_corrupted_native_step_does_not_affect_other_steps(api, data):
    call = {"context": {"service_tier": "flex"}, "response_id": "r", "provider": "openai", "definition_tokens": 5}
    fields = {"input": {"a": [1]}, "output": "x", "user": "u", "tags": ["t"], "error_message": "e", "limit_usd": "1"}
    valid_step = make_model_step(call=call, **fields)
    corrupted_step = mutate_value(data, make_model_step(call=call, **fields))
    initial_step_count = Step.objects.count()

    result = api.post("/steps", json.dumps({"steps": [corrupted_step, valid_step]}))

    assert is_stored(valid_step["trace_id"])
    assert [rejection["index"] for rejection in result["rejected"]] == ([] if result["accepted"] == 2 else [0])
    assert Step.objects.count() - initial_step_count == result["accepted"]
    assert list(find_mismatches()) == []
