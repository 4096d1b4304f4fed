"""Replays OTLP requests captured from real frameworks, and compares the result with each `expected.json`."""

import json
import random
from pathlib import Path

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from runtab.core.money import to_usd
from tests.support.otlp import JSON, PROTOBUF, load_step_content, post_traces
from tracker.ledger.verify import find_mismatches
from tracker.runs.models import Run, Step

pytestmark = pytest.mark.slow

CAPTURES_DIRECTORY = Path(__file__).parent / "captures"
CAPTURE_NAMES = sorted(directory.name for directory in CAPTURES_DIRECTORY.iterdir() if directory.is_dir())
SERVICE = "demo-app"
TOKEN_FIELDS = ("input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens")
CALL_FIELDS = ("agent", "model", *TOKEN_FIELDS)
TOTAL_FIELDS = (*TOKEN_FIELDS, "model_calls", "tool_calls", "tool_failures", "unpriced_calls", "cost_usd")

PROMPT = "What is the weather in Paris, and where is order A-1001?"
FINAL_RESPONSE = "It is 18C and sunny in Paris. I could not look up order A-1001."


def keep_order(bodies, content_type):
    return bodies


def send_twice(bodies, content_type):
    return bodies * 2


def reverse_spans(bodies, content_type):
    return split_requests(bodies, content_type)[::-1]


def shuffle_spans(bodies, content_type):
    single_span_bodies = split_requests(bodies, content_type)
    random.Random(bodies[0]).shuffle(single_span_bodies)
    return single_span_bodies


def split_requests(bodies, content_type):
    """Return a separate request body for each span."""
    if content_type == JSON:
        return [
            json.dumps({"resourceSpans": [resource | {"scopeSpans": [scope | {"spans": [span]}]}]})
            for body in bodies
            for resource in json.loads(body)["resourceSpans"]
            for scope in resource["scopeSpans"]
            for span in scope["spans"]
        ]
    return [
        ExportTraceServiceRequest(
            resource_spans=[{"resource": resource.resource, "scope_spans": [{"scope": scope.scope, "spans": [span]}]}]
        ).SerializeToString()
        for body in bodies
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]


def read_expected(name):
    return json.loads((CAPTURES_DIRECTORY / name / "expected.json").read_text())


def replay_capture(api, name, arrange=keep_order):
    """Post the requests of a capture, as rearranged by `arrange`, and return its expected results."""
    expected = read_expected(name)
    content_type = expected["capture"]["content_type"]
    path = expected["capture"]["path"]
    assert content_type in (JSON, PROTOBUF)
    bodies = [file.read_bytes() for file in sorted((CAPTURES_DIRECTORY / name).glob("0*"))]
    for body in arrange(bodies, content_type):
        assert post_traces(api, body, content_type, path).error_message == ""
    return expected


@pytest.mark.parametrize("arrange", [keep_order, reverse_spans, shuffle_spans, send_twice])
@pytest.mark.parametrize("name", CAPTURE_NAMES)
def test_capture_gives_expected_totals_in_any_delivery_order(api, name, arrange):
    expected = replay_capture(api, name, arrange)

    totals = api.get_totals()
    assert {key: totals[key] for key in TOTAL_FIELDS} == {key: expected[key] for key in TOTAL_FIELDS}
    is_wrong = expected["served"]["cost_usd"] != expected["cost_usd"]
    assert totals["estimated_calls"] + totals["unpriced_calls"] == (expected["model_calls"] if is_wrong else 0)
    calls = [
        {**{field: getattr(step, field) for field in CALL_FIELDS}, "cost_usd": to_usd(step.cost_nanos)}
        for step in Step.objects.filter(model_calls=1).order_by("started_us")
    ]
    assert calls == [
        {**{field: call[field] for field in (*CALL_FIELDS, "cost_usd")}, "agent": call["agent"] or SERVICE}
        for call in expected["calls"]
    ]
    agents = set(expected["agents"]) or {SERVICE}
    assert set(api.get_groups("agent")) == agents
    assert set(Step.objects.filter(kind="agent").values_list("name", flat=True)) == set(expected["agents"])
    assert Run.objects.count() == expected["traces"]
    runs = Run.objects.filter_visible()
    assert [run.status for run in runs] == ["ok"] * (2 if "two-turns" in name else 1)
    assert {run.agent for run in runs} <= agents
    assert list(find_mismatches()) == []


WITHOUT_MESSAGES = {"anthropic-sdk-native", "google-adk", "litellm-otel-v2-anthropic", "otel-openai-v2"}
WITHOUT_SESSION = {"openinference-openai-agents", "double-openinference-agents-openai-stream"}


@pytest.mark.parametrize("name", sorted(set(CAPTURE_NAMES) - WITHOUT_MESSAGES - {"pydantic-ai-subagent"}))
def test_capture_stores_normalized_messages(api, name):
    replay_capture(api, name)
    contents = [load_step_content(step) for step in Step.objects.filter(kind="model").order_by("started_us")]
    contents = [content for content in contents if "input" in content]
    first = contents[0]
    last = contents[-1]

    assert [message["role"] for message in first["input"]] == ["system", "user"]
    assert first["input"][1]["content"].endswith(PROMPT)
    [response] = first["output"]
    assert response["role"] == "assistant"
    assert [call["name"] for call in response["tool_calls"]] == ["get_weather", "lookup_order"]
    assert [call["arguments"] for call in response["tool_calls"]] == [{"city": "Paris"}, {"order_id": "A-1001"}]
    assert "tool" in [message["role"] for message in last["input"]]
    if name != "openinference-smolagents":  # it describes earlier tool calls in plain text
        assert [len(message.get("tool_calls", ())) for message in last["input"][:3]] == [0, 0, 2]
    assert FINAL_RESPONSE in json.dumps(last["output"])
    assert PROMPT not in json.dumps(first.get("attributes"))


@pytest.mark.parametrize("name", [name for name in CAPTURE_NAMES if read_expected(name)["tool_calls"]])
def test_capture_stores_tool_calls_and_conversation_id(api, name):
    replay_capture(api, name)
    weather = Step.objects.filter(kind="tool", name="get_weather").first()
    order = Step.objects.filter(kind="tool", name="lookup_order").first()

    assert (weather.status) == ("ok")
    assert (order.status) == ("error")
    assert 0 < len(order.error_message) < 150
    if name != "google-adk":  # it omits content by default
        assert load_step_content(weather)["input"] in ({"city": "Paris"}, "Paris")
        assert load_step_content(weather)["output"] in ("18C and sunny in Paris", {"result": "18C and sunny in Paris"})
    if name not in {*WITHOUT_SESSION, "openinference-smolagents"} and "vercel-ai7" not in name:
        assert {run.conversation for run in Run.objects.filter_visible()} == {"session-42"}
