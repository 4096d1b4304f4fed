"""A coding agent's call that both the gateway and the program's own log export report."""

from itertools import permutations

import pytest

from tests.support.otlp import make_log_request, post_logs
from tests.support.steps import make_model_step
from tests.tracker.ingest.otlp.coding_agents.test_events import (
    CLAUDE_COUNTS,
    export_events,
    make_claude_event,
    make_codex_event,
)
from tracker.ledger.verify import find_mismatches
from tracker.runs.models import Step


@pytest.mark.parametrize(
    ("gateway_fields", "expected_count"),
    [
        ({"proxied": True, "request_id": "req_1"}, 1),
        ({"proxied": True}, 1),
        ({"proxied": True, "request_id": "req_2"}, 2),
        ({}, 2),
    ],
)
def test_call_counts_once_despite_clock_skew_unless_it_is_another_request(api, gateway_fields, expected_count):
    export_events(api, make_claude_event(**CLAUDE_COUNTS, request_id="req_1"))
    start_us = Step.objects.get(kind="model").started_us - 10 * 10**6
    call = {"response_id": "msg_1", **gateway_fields}
    api.send(make_model_step(model="claude-sonnet-4-5", call=call, start_us=start_us, agent="claude-code"))
    assert api.get_totals()["model_calls"] == expected_count


@pytest.mark.parametrize("order", [*permutations(["searches", "responses", "gateway"]), ("gateway", "all")], ids=str)
def test_hosted_search_fee_counts_once_in_any_order(api, order):
    """Of two responses, the gateway reports the first, in which one of two logged searches was billed."""
    search = make_codex_event("sse_event", {"event.kind": "response.web_search_call.completed"})
    first_response, second_response = (
        make_codex_event(
            "sse_event", {"event.kind": "response.completed", "input_token_count": count, "output_token_count": 100}
        )
        for count in (1000, 2000)
    )
    request = make_log_request(search, search, first_response, search, second_response)
    [scope_logs] = request["resourceLogs"][0]["scopeLogs"]
    records = scope_logs["logRecords"]
    indexes = {"searches": (0, 1, 3), "responses": (2, 4), "all": range(5)}
    call = {"proxied": True, "usage": {"input_tokens": 1000, "output_tokens": 100, "web_searches": 1}}
    for part in order:
        if part == "gateway":
            api.send(make_model_step(model="gpt-5", call=call, start_us=records[0]["timeUnixNano"] // 1000))
        else:
            scope_logs["logRecords"] = [records[index] for index in indexes[part]]
            post_logs(api, request)

    assert api.get_totals()["cost_usd"] == "0.02575"  # two fees, 3,000 input tokens and 200 output tokens
    assert list(find_mismatches()) == []
