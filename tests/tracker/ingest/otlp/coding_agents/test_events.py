"""The events of coding agents that the captures do not contain: errors, sub-agents and several prompts."""

import pytest

from tests.support.otlp import (
    JSON,
    PROTOBUF,
    encode_request,
    export_spans,
    load_step_content,
    make_chat_span,
    make_export_request,
    make_log_request,
    make_span,
    post_logs,
    post_traces,
)
from tracker.runs.models import Run, Step

pytestmark = pytest.mark.slow

CLAUDE_SCOPE = "com.anthropic.claude_code.events"
CLAUDE_SPAN_SCOPE = "com.anthropic.claude_code.tracing"
CLAUDE_COUNTS = {"input_tokens": 1000, "output_tokens": 100}  # $0.0045


def make_claude_event(name="api_request", prompt="p1", **attributes):
    return {"event.name": name, "session.id": "s1", "prompt.id": prompt, "model": "claude-sonnet-4-5", **attributes}


def make_codex_event(name, attributes):
    return {"event.name": f"codex.{name}", "conversation.id": "c1", "model": "gpt-5", **attributes}


def make_gemini_event(name="api_response", prompt_id="s1########0", **attributes):
    common = {"event.name": f"gemini_cli.{name}", "session.id": "s1", "model": "gemini-2.5-flash"}
    return {**common, "prompt_id": prompt_id, **attributes}


def export_events(api, *events, resource=()):
    scope = "app" if "." in events[0]["event.name"] else CLAUDE_SCOPE
    request = make_log_request(*events, scope=scope, resource=resource)
    assert post_logs(api, request).error_message == ""
    return request


def test_each_claude_code_prompt_is_a_run_that_includes_its_sub_agents(api):
    export_events(
        api,
        make_claude_event("user_prompt", prompt="p0", command_name="clear"),
        make_claude_event(**CLAUDE_COUNTS),
        make_claude_event(**CLAUDE_COUNTS, **{"agent.name": "Explore"}),
        make_claude_event(**CLAUDE_COUNTS, prompt="p2"),
    )
    runs = Run.objects.filter_visible().order_by("started_us")
    assert [run.model_calls for run in runs] == [2, 1]
    assert {run.conversation for run in runs} == {"s1"}
    assert api.get_groups("agent") == {"claude-code": "0.0135"}


def test_gemini_sub_agent_calls_join_their_prompt_or_else_the_session(api):
    prompt_ids = ["s1########1", "s1########1-investigator-x7#0", "s1########10", "k3j2#0", "k3j2#1", "s1"]
    export_events(api, *(make_gemini_event(prompt_id=prompt_id, input_token_count=9) for prompt_id in prompt_ids))
    assert [run.model_calls for run in Run.objects.order_by("started_us")] == [2, 1, 3]


@pytest.mark.parametrize(
    ("event", "expected_status", "expected_unpriced_calls"),
    [
        (make_claude_event("api_error", error="Overloaded", status_code=529), "error", 0),
        (make_claude_event("api_error", error="Request timed out.", status_code="undefined"), "error", 1),
        (make_claude_event("api_error", error="Request was aborted."), "cancelled", 1),
        (make_codex_event("api_request", {"http.response.status_code": "429", "error.message": "slow"}), "error", 0),
        (make_codex_event("sse_event", {"event.kind": "response.completed", "error.message": "closed"}), "error", 1),
        (make_gemini_event("api_error", status_code=503, **{"error.message": "Unavailable"}), "error", 0),
    ],
)
def test_failed_call_ends_the_run_and_is_free_only_if_rejected(api, event, expected_status, expected_unpriced_calls):
    export_events(api, event)
    run = Run.objects.get()
    assert run.status == expected_status
    assert run.model_calls == 1
    assert run.unpriced_calls == expected_unpriced_calls
    assert Step.objects.get().error_message


@pytest.mark.parametrize("is_reversed", [False, True])
def test_run_that_recovers_from_an_api_error_is_ok(api, is_reversed):
    events = [make_claude_event("api_error", status_code=500), make_claude_event(**CLAUDE_COUNTS)]
    request = make_log_request(*events, scope=CLAUDE_SCOPE)
    scope = request["resourceLogs"][0]["scopeLogs"][0]
    for record in scope["logRecords"][:: -1 if is_reversed else 1]:
        scope["logRecords"] = [record]
        post_logs(api, request)
    assert Run.objects.get().status == "ok"


@pytest.mark.parametrize(
    ("event", "expected_cost"),
    [
        (make_claude_event(cache_creation_tokens="1000", cache_creation_1h_tokens="400"), "0.00465"),
        (make_claude_event(cache_creation_tokens=1000, cache_ttl="1h"), "0.006"),
        (make_claude_event(**CLAUDE_COUNTS, model="claude-sonnet-4-5[1m]", speed="normal", cost_usd=9.0), "0.0045"),
        (make_claude_event(**CLAUDE_COUNTS, model="in-house-model", cost_usd="0.25"), "0.25"),
        (make_gemini_event(input_token_count=900, tool_token_count=100, thoughts_token_count=100), "0.00055"),
        (
            make_codex_event(
                "sse_event",
                {
                    "event.kind": "response.completed",
                    "input_token_count": "1000",
                    "output_token_count": "100",
                    "service_tier": "priority",
                },
            ),
            "0.0045",
        ),
    ],
)
def test_call_is_priced_with_its_counts_and_modifiers(api, event, expected_cost):
    export_events(api, event)
    assert api.get_totals()["cost_usd"] == expected_cost


@pytest.mark.parametrize(
    "event",
    [
        make_claude_event(**CLAUDE_COUNTS, query_source="web_search_tool"),
        make_claude_event(input_tokens=1000),
        make_claude_event(**CLAUDE_COUNTS, **{"anthropic.provider": "vertex"}),
        make_gemini_event(input_token_count=900, output_token_count=100, role="utility_tool"),
        make_codex_event("sse_event", {"event.kind": "response.completed", "input_token_count": "9"}),
        make_codex_event("api_request", {"endpoint": "/responses/compact", "http.response.status_code": "200"}),
    ],
)
def test_call_with_an_incomplete_report_is_not_exact(api, event):
    export_events(api, event)
    totals = api.get_totals()
    assert totals["estimated_calls"] + totals["unpriced_calls"] == 1


@pytest.mark.parametrize(
    ("attributes", "resource", "expected_user"),
    [
        ({"user.email": "ada@example.com"}, {"user.name": "ada"}, "ada@example.com"),
        ({}, {"user.name": "ada"}, "ada"),
        ({}, {}, ""),
    ],
)
def test_user_is_an_email_or_a_name_but_not_a_hash(api, attributes, resource, expected_user):
    export_events(api, make_claude_event(**CLAUDE_COUNTS, **attributes, **{"user.id": "cc52"}), resource=resource)
    assert Run.objects.get().user == expected_user


def test_custom_service_name_is_the_agent(api):
    export_events(api, make_claude_event(**CLAUDE_COUNTS), resource={"service.name": "review-bot"})
    assert api.get_groups("agent") == {"review-bot": "0.0045"}


def test_equal_parallel_tool_events_are_separate_calls_and_are_not_repeated_by_a_resend(api):
    request = make_log_request(make_gemini_event("tool_call", function_name="read_file", success=True))
    request["resourceLogs"][0]["scopeLogs"][0]["logRecords"] *= 3
    post_logs(api, request)
    post_logs(api, request, PROTOBUF)
    assert api.get_totals()["tool_calls"] == 3


@pytest.mark.parametrize(
    ("output", "expected_status"),
    [
        ("Exit code: 2\nWall time: 0 seconds\nOutput:\n", "error"),
        ("Chunk ID: 1\nWall time: 0 seconds\nProcess exited with code 0\nOutput:\nExit code: 1\n", "ok"),
        ("Chunk ID: 1\nProcess running with session ID 7\nOutput:\nProcess exited with code 1\n", "ok"),
    ],
)
def test_codex_command_fails_only_by_the_exit_code_in_its_header(api, output, expected_status):
    export_events(api, make_codex_event("tool_result", {"tool_name": "shell", "success": "true", "output": output}))
    assert Step.objects.get().status == expected_status


def test_content_is_stored_and_masked_unless_the_program_redacted_it(api):
    export_events(
        api,
        make_claude_event("user_prompt") | {"prompt": "Fix the build"},
        make_claude_event("user_prompt") | {"prompt": "<REDACTED>"},
        make_claude_event("tool_result", tool_name="Bash", tool_input='{"api_key": "hunter22"}'),
    )
    inputs = [load_step_content(step).get("input") for step in Step.objects.order_by("started_us")]
    assert inputs == [[{"role": "user", "content": "Fix the build"}], None, {"api_key": "[masked]"}]


def test_failed_call_and_rejected_tool_in_logs_and_spans_count_once(api):
    error = {"status_code": 500, "error": "Internal error"}
    events = [make_claude_event("api_error", **error), make_claude_event("tool_decision", decision="reject")]
    request = export_events(api, *(event | {"tool_name": "Bash", "user.email": "ada@example.com"} for event in events))
    start_ns = request["resourceLogs"][0]["scopeLogs"][0]["logRecords"][0]["timeUnixNano"]
    times = {"startTimeUnixNano": start_ns, "endTimeUnixNano": start_ns + 10**9}
    attributes = {"session.id": "s1", "model": "claude-sonnet-4-5", "tool_name": "Bash"}
    export_spans(
        api,
        make_span("claude_code.llm_request", attributes | error | {"success": False}, scope=CLAUDE_SPAN_SCOPE, **times),
        make_span("claude_code.tool", attributes, scope=CLAUDE_SPAN_SCOPE, **times),
    )
    totals = api.get_totals()
    assert totals["model_calls"] == 1
    assert totals["tool_calls"] == 1
    assert totals["tool_failures"] == 0


def test_call_that_a_gateway_also_reports_counts_once(api):
    request = export_events(api, make_claude_event(**CLAUDE_COUNTS, duration_ms=1000))
    end_ns = request["resourceLogs"][0]["scopeLogs"][0]["logRecords"][0]["timeUnixNano"]
    attributes = {"gen_ai.request.model": "claude-sonnet-4-5", "gen_ai.response.id": "msg_1", "user.id": "key-7"}
    export_spans(api, make_chat_span(None, attributes, startTimeUnixNano=end_ns - 10**8, endTimeUnixNano=end_ns))
    assert api.get_groups("agent") == {"claude-code": "0.0045"}


def test_application_whose_name_starts_with_codex_keeps_its_spans(api):
    request = make_export_request(make_chat_span(scope="codex-helper"), service="codex-helper")
    post_traces(api, encode_request(request, JSON))
    assert api.get_groups("agent") == {"codex-helper": "0.0035"}


@pytest.mark.parametrize("content_type", [JSON, PROTOBUF])
@pytest.mark.parametrize("count", [-1, "many", 10**15, 1.5, [1]])
def test_event_with_an_invalid_count_is_rejected_individually(api, content_type, count):
    events = [make_claude_event(input_tokens=count), {"event.name": "other"}, {}, make_claude_event(**CLAUDE_COUNTS)]
    request = make_log_request(*events, scope=CLAUDE_SCOPE, resource={"service.name": "claude-code"})
    partial_success = post_logs(api, request, content_type)

    assert partial_success.rejected_log_records == 1
    assert "input_tokens" in partial_success.error_message
    assert api.get_totals()["cost_usd"] == "0.0045"
    [drop] = api.get("/drops")["results"]
    assert drop.items() >= {"service": "claude-code", "what": "paid_steps", "count": 1}.items()


def test_codex_call_without_output_in_logs_and_spans_counts_once(api):
    event = make_codex_event("sse_event", {"event.kind": "response.completed", "input_token_count": "9000"})
    time_ns = export_events(api, event)["resourceLogs"][0]["scopeLogs"][0]["logRecords"][0]["timeUnixNano"]
    times = {"startTimeUnixNano": time_ns, "endTimeUnixNano": time_ns}
    span = make_span("handle_responses", {"gen_ai.usage.input_tokens": 9000}, scope="codex_exec", **times)
    post_traces(api, encode_request(make_export_request(span, resource={"telemetry.sdk.language": "rust"}), JSON))
    assert api.get_totals()["model_calls"] == 1


def export_claude_events_and_spans(api, event_ids, span_ids):
    """Export equal calls with the given id attributes. The spans end 20 seconds after the first event."""
    request = export_events(api, *(make_claude_event(**CLAUDE_COUNTS, **ids) for ids in event_ids))
    time_ns = request["resourceLogs"][0]["scopeLogs"][0]["logRecords"][0]["timeUnixNano"] + 20 * 10**9
    fields = {"scope": CLAUDE_SPAN_SCOPE, "startTimeUnixNano": time_ns, "endTimeUnixNano": time_ns}
    attributes = {"model": "claude-sonnet-4-5", **CLAUDE_COUNTS}
    export_spans(api, *(make_span("claude_code.llm_request", attributes | ids, **fields) for ids in span_ids))


@pytest.mark.parametrize(
    ("span_ids", "expected_call_count"),
    [
        ({"session.id": "s2", "request_id": "req_2"}, 2),
        ({"session.id": "s2"}, 2),
        ({"session.id": "s1", "request_id": "req_2"}, 2),
        ({"session.id": "s1", "gen_ai.response.id": "req_2"}, 2),
        ({"session.id": "s1", "request_id": "req_1"}, 1),
        ({"session.id": "s1", "gen_ai.response.id": "msg_1"}, 1),
        ({}, 1),
    ],
)
def test_equal_event_and_span_merge_unless_their_ids_differ(api, span_ids, expected_call_count):
    export_claude_events_and_spans(api, [{"request_id": "req_1"}], [span_ids])
    assert api.get_totals()["model_calls"] == expected_call_count


@pytest.mark.parametrize("id_attribute", ["session.id", "request_id"])
def test_many_equal_events_and_spans_are_paired_by_id(api, id_attribute):
    ids = [{"session.id": "s1", id_attribute: f"id-{index}"} for index in range(15)]
    export_claude_events_and_spans(api, ids[:12], ids[:2:-1])
    assert api.get_totals()["model_calls"] == 15


def test_codex_hosted_search_adds_its_fee_as_an_estimate(api):
    kinds = [f"response.web_search_call.{state}" for state in ("in_progress", "searching", "completed")]
    export_events(api, *(make_codex_event("sse_event", {"event.kind": kind}) for kind in kinds))
    totals = api.get_totals()
    assert (totals["cost_usd"], totals["estimated_calls"]) == ("0.01", 1)
