"""Replays the OTLP requests of real coding agents, and compares the result with each `expected.json`."""

import json
import random
from decimal import Decimal
from pathlib import Path

import pytest
import time_machine

from tests.support.otlp import JSON, PROTOBUF, encode_request
from tracker.common.timestamps import DAY_US, now_us, to_datetime
from tracker.ledger.expiry import abandon_idle_runs
from tracker.ledger.verify import find_mismatches
from tracker.runs.models import Run, Step

pytestmark = pytest.mark.slow

CAPTURES_DIRECTORY = Path(__file__).parent / "captures"
CAPTURE_NAMES = ["claude-code", "claude-code-with-traces", "codex", "codex-with-traces", "gemini-cli"]
ENVELOPE_KEYS = {
    "traces": ("resourceSpans", "scopeSpans", "spans"),
    "logs": ("resourceLogs", "scopeLogs", "logRecords"),
    "metrics": ("resourceMetrics", "scopeMetrics", "metrics"),
}
MAX_SPLIT_REQUESTS = 40  # for each captured request


def load_requests(name):
    """Return the signal and the content of each request of a capture."""
    files = sorted((CAPTURES_DIRECTORY / name).glob("0*"))
    return [(file.name.split(".")[1], json.loads(file.read_text())) for file in files]


def split_requests(requests):
    """Deal the records of each request among many requests, so that adjacent records are separated."""
    result = []
    for signal, request in requests:
        resources_key, scopes_key, records_key = ENVELOPE_KEYS[signal]
        for resource in request[resources_key]:
            for scope in resource[scopes_key]:
                for index in range(min(MAX_SPLIT_REQUESTS, len(scope[records_key]))):
                    part = scope | {records_key: scope[records_key][index::MAX_SPLIT_REQUESTS]}
                    result.append((signal, {resources_key: [resource | {scopes_key: [part]}]}))
    return result


def keep_order(requests):
    return requests


def reverse_requests(requests):
    return requests[::-1]


def send_twice(requests):
    return requests * 2


def shuffle_records(requests):
    parts = split_requests(requests)
    random.Random(len(parts)).shuffle(parts)
    return parts


def post_requests(api, requests, content_type=JSON):
    for signal, request in requests:
        response = api.client.post(f"/v1/{signal}", encode_request(request, content_type), content_type)
        assert response.status_code == 200
        assert response.content == (b"{}" if content_type == JSON else b"")


def assert_expected_totals(api, name, multiplier=1):
    expected = json.loads((CAPTURES_DIRECTORY / name / "expected.json").read_text())
    expected.pop("calls", None)
    totals = api.get_totals()
    assert {key: Decimal(totals[key]) for key in expected} == {
        key: Decimal(value) * multiplier for key, value in expected.items()
    }
    assert totals["estimated_calls"] == 0
    assert list(find_mismatches()) == []


@pytest.mark.parametrize(
    ("arrange", "content_type"),
    [
        (keep_order, JSON),
        (keep_order, PROTOBUF),
        (reverse_requests, JSON),
        (send_twice, JSON),
        (shuffle_records, JSON),
    ],
)
@pytest.mark.parametrize("name", CAPTURE_NAMES)
def test_capture_is_one_finished_run_with_the_expected_totals(api, name, arrange, content_type):
    post_requests(api, arrange(load_requests(name)), content_type)

    assert_expected_totals(api, name)
    with time_machine.travel(to_datetime(now_us() + DAY_US)):
        abandon_idle_runs()
    run = Run.objects.filter_visible().get()
    agent = name.removesuffix("-with-traces")
    assert run.name == run.agent == agent
    assert run.status == "ok"
    assert run.tool_failures == 1
    assert run.conversation
    assert run.get_labels("tag") == (["env:dev", "team:platform"] if agent == "codex" else ["team:platform"])
    assert set(api.get_groups("agent")) == {agent}
    assert set(api.get_groups("user")) == {run.user} == {"dev-one"}


@pytest.mark.parametrize("arrange", [keep_order, reverse_requests, send_twice, shuffle_records])
@pytest.mark.parametrize("name", ["claude-code-with-traces", "claude-code-bare-spans", "codex-with-traces"])
def test_spans_without_logs_give_the_expected_totals(api, name, arrange):
    post_requests(api, arrange([request for request in load_requests(name) if request[0] == "traces"]))

    assert_expected_totals(api, name)
    assert Run.objects.filter_visible().get().status == "ok"
    assert "" not in api.get_groups("model")


@pytest.mark.parametrize("name", ["claude-code-with-traces", "codex-with-traces"])
def test_spans_supply_the_calls_of_a_lost_log_batch(api, name):
    requests = load_requests(name)
    log_parts = split_requests([request for request in requests if request[0] == "logs"])
    post_requests(api, [request for request in requests if request[0] == "traces"] + log_parts[:12])

    assert set(Step.objects.filter(model_calls=1).values_list("source", flat=True)) == {
        "coding-agent/logs",
        "coding-agent/spans",
    }
    assert_expected_totals(api, name)


@pytest.mark.parametrize("name", ["claude-code-with-traces", "codex-with-traces", "gemini-cli"])
def test_simultaneous_sessions_with_equal_calls_are_counted_separately(api, name):
    requests = load_requests(name)
    post_requests(api, requests)
    text = json.dumps(requests)
    for trace_id, conversation in Run.objects.values_list("trace_id", "conversation"):
        text = text.replace(trace_id, trace_id[::-1]).replace(conversation, conversation.upper())
    post_requests(api, json.loads(text)[::-1])

    assert_expected_totals(api, name, multiplier=2)
    assert Run.objects.filter_visible().count() == 2
