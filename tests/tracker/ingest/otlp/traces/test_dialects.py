"""Kinds, names, labels and content of spans in cases that the captures do not cover."""

import pytest

from tests.support.otlp import (
    add_key_prefix,
    export_spans,
    load_step_content,
    make_chat_span,
    make_span,
    make_tool_span,
)
from tracker.runs.models import Run, Step

LANGCHAIN = "openinference.instrumentation.langchain"


def test_logfire_stream_is_one_call_with_the_logged_duration(api):
    root = make_span()
    common_attributes = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o", "request_data": "{}"}
    log = make_chat_span(root, common_attributes | {"logfire.span_type": "log", "duration": 0.75})
    export_spans(api, make_span("Chat", common_attributes | {"logfire.span_type": "span"}, root))
    export_spans(api, log | {"startTimeUnixNano": log["endTimeUnixNano"]})
    call = Step.objects.get(kind="model")
    assert (call.ended_us - call.started_us) == (750_000)
    assert (api.get_totals()["model_calls"]) == (1)


def test_logfire_pending_span_is_replaced_by_the_finished_span(api):
    span = make_tool_span()
    export_spans(
        api,
        make_tool_span(span, attributes={"logfire.span_type": "pending_span", "logfire.pending_parent_id": "0" * 16}),
    )
    assert Step.objects.get().status == "running"
    export_spans(api, span)
    assert (Step.objects.get().status) == ("ok")
    assert (api.get_totals()["tool_calls"]) == (1)


AGENT = {"openinference.span.kind": "AGENT"}
SUPPORT_AGENT_METADATA = {"metadata": '{"lc_agent_name": "support"}'}
LANGFUSE_CHAIN = {
    "langfuse.observation.type": "chain",
    "langfuse.observation.metadata.ls_integration": '"langchain_create_agent"',
    "langfuse.observation.metadata.lc_agent_name": '"bot"',
}
INVOKE_AGENT = {"gen_ai.operation.name": "invoke_agent"}


@pytest.mark.parametrize(
    ("scope", "name", "attributes", "expected"),
    [
        (LANGCHAIN, "research_agent", AGENT, ("agent", "research_agent", "research_agent")),
        (LANGCHAIN, "agent", AGENT, ("other", "agent", "demo-app")),
        (LANGCHAIN, "guard.before_agent", AGENT | SUPPORT_AGENT_METADATA, ("other", "guard.before_agent", "support")),
        (
            LANGCHAIN,
            "support",
            {"openinference.span.kind": "CHAIN"} | SUPPORT_AGENT_METADATA,
            ("agent", "support", "support"),
        ),
        (LANGCHAIN, "ask_agent", AGENT | {"tool.name": "ask_agent"}, ("tool", "ask_agent", "demo-app")),
        ("openinference.instrumentation.openai_agents", "Refunds", AGENT, ("other", "Refunds", "demo-app")),
        ("langfuse-sdk", "bot", LANGFUSE_CHAIN, ("agent", "bot", "bot")),
        ("app", "invoke_agent planner", INVOKE_AGENT, ("agent", "planner", "planner")),
        (
            "gen_ai",
            "invoke_agent m",
            INVOKE_AGENT | {"gen_ai.request.model": "m"},
            ("other", "invoke_agent m", "demo-app"),
        ),
        ("ai", "ai.generateText", {"ai.operationId": "ai.generateText"}, ("other", "ai.generateText", "demo-app")),
        ("ai", "x", {"ai.operationId": "ai.embed.doEmbed", "ai.model.id": "e"}, ("model", "e", "demo-app")),
        ("app", "execute_tool grep", {"gen_ai.operation.name": "execute_tool"}, ("tool", "grep", "demo-app")),
        ("app", "running tool", {"gen_ai.tool.name": "grep"}, ("tool", "grep", "demo-app")),
        ("pydantic-ai", "agent run", {"agent_name": "bot"}, ("agent", "bot", "bot")),
        ("app", "b.agent", {"traceloop.span.kind": "agent", "traceloop.entity.name": "b"}, ("agent", "b", "b")),
        (
            "logfire.openai_agents",
            "Agent run: {name!r}",
            {"name": "b", "logfire.span_type": "span"},
            ("agent", "b", "b"),
        ),
        ("app", "pick a model", {"gen_ai.request.model": "gpt-4o"}, ("other", "pick a model", "demo-app")),
    ],
)
def test_span_is_mapped_to_kind_name_and_agent(api, scope, name, attributes, expected):
    export_spans(api, make_span(name, attributes, scope=scope))
    expected_fields = dict(zip(("kind", "name", "agent"), expected, strict=True))
    assert Step.objects.values(*expected_fields).get() == expected_fields


@pytest.mark.parametrize(
    "attributes",
    [
        {"user.id": 7, "session.id": "s", "tag.tags": ["a", "b"]},
        {"enduser.id": "7", "gen_ai.conversation.id": "s", "logfire.tags": ["a", "b"]},
        {"langfuse.user.id": "7", "langfuse.session.id": "s", "langfuse.trace.tags": '["a", "b"]'},
        add_key_prefix("ai.telemetry.metadata.", userId="7", sessionId="s", tags=["a", "b"]),
    ],
)
def test_user_conversation_and_tags_are_stored_on_the_run(api, attributes):
    root = make_span("handle", attributes)
    export_spans(api, make_chat_span(root), root)
    run = Run.objects.get()
    assert (api.get_groups("user")) == ({"7": "0.0035"})
    assert (run.conversation) == ("s")
    assert (run.get_labels("tag")) == (["a", "b"])


def test_indexed_message_attributes_are_converted_to_messages(api):
    attributes = add_key_prefix("gen_ai.prompt.0.", role="user", content="Hi") | {
        "gen_ai.completion.0.role": "assistant"
    }
    attributes |= add_key_prefix("gen_ai.completion.0.tool_calls.0.", id="c1", name="grep", arguments='{"q": 1}')
    export_spans(api, make_span("openai.chat", {"llm.request.type": "chat", "team": "red", **attributes}))
    assert load_step_content(Step.objects.get(kind="model")) == {
        "input": [{"role": "user", "content": "Hi"}],
        "output": [
            {"role": "assistant", "content": "", "tool_calls": [{"id": "c1", "name": "grep", "arguments": {"q": 1}}]}
        ],
        "attributes": {"team": "red"},
    }


def test_non_message_content_is_stored_unchanged(api):
    export_spans(
        api,
        make_chat_span(None, {"gen_ai.input.messages": '[{"role": "user", "par', "gen_ai.output.messages": "[1, 2]"}),
    )
    assert load_step_content(Step.objects.get()) == {"input": '[{"role": "user", "par', "output": [1, 2]}


def test_error_message_excludes_traceback_and_handled_exceptions(api):
    message = "KeyError('x')Traceback (most recent call last):\n  File ..."
    export_spans(api, make_tool_span(status={"code": 2, "message": message}))
    export_spans(api, make_tool_span(name="recovered", events=[("exception", {"exception.type": "KeyError"})]))
    assert list(Step.objects.order_by("name").values("name", "status", "error_message")) == [
        {"name": "recovered", "status": "ok", "error_message": ""},
        {"name": "search", "status": "error", "error_message": "KeyError('x')"},
    ]


def test_tool_definition_tokens_are_estimated_from_length(api):
    export_spans(api, make_chat_span(None, {"gen_ai.tool.definitions": "x" * 400}))
    assert Step.objects.get().call["definition_tokens"] == 100
