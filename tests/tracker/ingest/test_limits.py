"""Input that exceeds a limit is rejected with an error that names the limit, and other input is unaffected."""

import gzip
import json
import tracemalloc

import pytest

from tests.support import otlp
from tests.support.steps import make_agent_step, make_model_step, make_tool_step, make_trace_id
from tracker.common.timestamps import DAY_US, now_us
from tracker.ingest import cardinality, request_body
from tracker.ingest.native import steps
from tracker.ingest.otlp import records
from tracker.runs.models import Step

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("path", ["/api/v1/steps", "/v1/traces"])
@pytest.mark.parametrize(
    ("fragment", "repeat_count", "status", "expected_message"),
    [
        (b" ", 2 * request_body.MAX_BODY_BYTES, 413, "64 MiB"),
        (b"{},", request_body.MAX_BODY_BYTES // 4, 413, "objects and lists"),
        (b"[", 5000, 400, "recursion limit"),
    ],
)
def test_highly_compressed_body_is_rejected_with_bounded_memory(
    api, path, fragment, repeat_count, status, expected_message
):
    compressed_body = gzip.compress(b'{"steps": [' + fragment * repeat_count + b"{}]}", 1)
    tracemalloc.start()
    response = api.client.post(path, compressed_body, otlp.JSON, headers={"Content-Encoding": "gzip"})
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (response.status_code) == (status)
    assert expected_message in response.text
    assert peak_bytes < 3 * request_body.MAX_BODY_BYTES


def test_batch_with_too_many_steps_is_rejected_entirely(api):
    response = api.request("post", "/steps", {"steps": [make_model_step()] * (steps.MAX_STEPS + 1)})
    assert (response.status_code) == (413)
    assert "10,000 steps" in response.text
    assert (Step.objects.count()) == (0)


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"tags": [None] * 100_000}, "tags.0: Input should be a valid string"),
        ({"call": {"usage": {str(n): 1 for n in range(101)}}}, "at most 100 items"),
        ({"call": {"usage": {"k" * 101: 1}}}, "at most 100 characters"),
    ],
)
def test_step_with_oversized_collection_is_rejected_individually(api, fields, expected_message):
    result = api.post("/steps", {"steps": [make_model_step(**fields), make_model_step()]})
    assert (result["accepted"]) == (1)
    assert (result["rejected"][0]["reason"].count(expected_message)) == (1)


def test_long_call_context_is_truncated_without_losing_the_cost(api):
    api.send(make_model_step(call={"context": {"k" * 10**5: "v" * 10**5}}))
    assert (api.get_totals()["cost_usd"]) == ("0.0035")
    assert len(Step.objects.get().call_json) < 1000


@pytest.mark.parametrize("content_type", [otlp.PROTOBUF, otlp.JSON])
def test_long_array_is_truncated_but_too_many_attributes_reject_the_span(api, monkeypatch, content_type):
    monkeypatch.setattr(records, "MAX_ATTRIBUTES", 50)
    request = otlp.make_export_request(
        otlp.make_chat_span(None, {"ids": [7] * 1200}), otlp.make_chat_span(None, {f"a{n}": n for n in range(50)})
    )
    partial_success = otlp.post_traces(api, otlp.encode_request(request, content_type), content_type)
    assert (partial_success.rejected_spans) == (1)
    assert "at most 50 attributes" in partial_success.error_message
    assert otlp.load_step_content(Step.objects.get())["attributes"]["ids"][999:] == [7, "… [cut: 200 items]"]


@pytest.mark.parametrize(
    ("kind", "make_named_step"),
    [
        ("agent", make_agent_step),
        ("agent", lambda name: make_model_step(service=name)),
        ("model", lambda name: make_model_step(model=name)),
        ("tool", lambda name: make_tool_step(name=name)),
    ],
)
def test_daily_limit_rejects_only_new_names(api, monkeypatch, kind, make_named_step):
    monkeypatch.setattr(cardinality, "MAX_NEW_NAMES_PER_DAY", 2)
    result = api.post("/steps", {"steps": [make_named_step(name) for name in "abca"]})
    [rejected] = result["rejected"]
    assert (rejected["index"]) == (2)
    assert (Step.objects.count()) == (3)
    assert rejected["reason"].startswith(f"{kind} 'c': this project has had 2 new {kind} names today")

    cardinality.known_name_cache.clear()  # simulates another process
    api.send(make_named_step("b"))
    monkeypatch.setattr(cardinality, "now_us", lambda: now_us() + DAY_US)
    api.send(make_named_step("c"))


def test_hold_with_name_over_the_daily_limit_is_rejected(api, monkeypatch):
    monkeypatch.setattr(cardinality, "MAX_NEW_NAMES_PER_DAY", 1)
    call = {"model": "gpt-4o", "usage": {"input_tokens": 1}}
    bodies = [{"trace_id": make_trace_id(), "id": "1" * 16, "agent": agent, "call": call} for agent in "ab"]
    first, second = (api.request("post", "/holds", json.dumps(body)) for body in bodies)
    assert (first.json()["status"]) == ("granted")
    assert (second.status_code) == (422)
    assert "new agent names" in second.text


def test_calls_above_the_maximum_cost_are_unpriced(api):
    call = {"usage": {"web_searches": 10**9}}
    api.send(*(make_model_step(model="claude-sonnet-4-5", call=call) for _ in range(1000)))
    assert (api.get_totals()["unpriced_calls"]) == (1000)
    assert (api.get_totals()["cost_usd"]) == ("0")
