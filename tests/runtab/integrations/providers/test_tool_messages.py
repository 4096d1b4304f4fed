"""A hand-written loop gets tool steps from the calls and results in its messages."""

import json
from contextlib import nullcontext

import httpx2
import pytest

import runtab
from runtab.core import tool_history
from runtab.testing import Reply
from tests.support.providers import (
    BEDROCK_CLAUDE,
    CLAUDE,
    GEMINI,
    GPT,
    HELLO,
    call_chat,
    create_gemini_client,
    create_openai_client,
)
from tests.support.tool_script import build_script, format_tree

OSLO = ("get_weather", {"city": "Oslo"}, "call_1")
ATLANTIS = ("get_weather", {"city": "Atlantis"}, "call_2")
GEMINI_PATH = f"/v1beta/models/{GEMINI}:generateContent"
GEMINI_CALLS = [{"functionCall": {"id": id, "name": name, "args": args}} for name, args, id in (OSLO, ATLANTIS)]
GEMINI_RESULTS = [{"text": "Rain"}, {"error": "No such city"}]

# By format: the path, the first request, and the fields that the second request replaces.
CONVERSATIONS = {
    "chat": (
        "/v1/chat/completions",
        {"model": GPT, "messages": HELLO, "tools": [{"type": "function", "function": {"name": "get_weather"}}]},
        {
            "messages": [
                {"role": "tool", "tool_call_id": "call_1", "content": "Rain"},
                {"role": "tool", "tool_call_id": "call_2", "content": "Error: No such city"},
            ]
        },
    ),
    "responses": (
        "/v1/responses",
        {"model": GPT, "input": "Hello", "tools": [{"type": "function", "name": "get_weather"}]},
        {
            "previous_response_id": "resp_1",
            "input": [
                {"type": "function_call_output", "call_id": "call_1", "output": "Rain"},
                {"type": "function_call_output", "call_id": "call_2", "output": '{"error": "No such city"}'},
            ],
        },
    ),
    "anthropic": (
        "/v1/messages",
        {"model": CLAUDE, "max_tokens": 500, "messages": HELLO, "tools": [{"name": "get_weather"}]},
        {
            "messages": [
                {
                    "role": "user",
                    "content": [
                        {"type": "tool_result", "tool_use_id": "call_1", "content": "Rain"},
                        {"type": "tool_result", "tool_use_id": "call_2", "content": "No such city", "is_error": True},
                    ],
                }
            ]
        },
    ),
    "gemini": (
        GEMINI_PATH,
        {"contents": [{"parts": [{"text": "Hi"}]}], "tools": [{"functionDeclarations": [{"name": "get_weather"}]}]},
        {
            "contents": [
                {"role": "model", "parts": GEMINI_CALLS},
                {"parts": [{"functionResponse": {"name": "get_weather", "response": r}} for r in GEMINI_RESULTS]},
            ]
        },
    ),
    "interactions": (
        "/v1beta/interactions",
        {"model": GEMINI, "input": "Hello", "tools": [{"type": "function", "name": "get_weather"}]},
        {
            "input": [
                {"type": "function_result", "call_id": "call_1", "result": "Rain"},
                {"type": "function_result", "call_id": "call_2", "result": "No such city", "is_error": True},
            ]
        },
    ),
    "converse": (
        f"/model/{BEDROCK_CLAUDE}/converse",
        {
            "messages": [{"role": "user", "content": [{"text": "Hello"}]}],
            "toolConfig": {"tools": [{"toolSpec": {"name": "get_weather"}}]},
        },
        {
            "messages": [
                {
                    "role": "user",
                    "content": [
                        {"toolResult": {"toolUseId": "call_1", "content": [{"text": "Rain"}]}},
                        {
                            "toolResult": {
                                "toolUseId": "call_2",
                                "content": [{"text": "No such city"}],
                                "status": "error",
                            }
                        },
                    ],
                }
            ]
        },
    ),
}
CHAT_TOOLS = [{"type": "function", "function": {"name": name}} for name in ("get_weather", "get_time")]


def run_chat_loop(provider, call_tool, **options):
    client = create_openai_client(provider.url, **options)
    messages = list(HELLO)
    while (message := call_chat(client, messages=messages, tools=CHAT_TOOLS).choices[0].message).tool_calls:
        messages.append(message)
        for call in message.tool_calls:
            result = call_tool(call.function.name, json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


@pytest.mark.parametrize("format_name", CONVERSATIONS)
def test_results_become_tool_steps_in_every_format(fake_tracker, provider, format_name):
    path, request, results = CONVERSATIONS[format_name]
    provider.script = build_script([OSLO, ATLANTIS])
    with runtab.run("bot"), httpx2.Client(base_url=provider.url, verify=False, trust_env=False) as client:
        for body in (request, request | results, request | results):
            client.post(path, json=body).raise_for_status()
    assert format_tree(fake_tracker.get_steps())[2:-2] == ["bot/get_weather", "bot/get_weather error:FlaggedResult"]
    successful_call, failed_call = fake_tracker.get_steps("tool")
    assert successful_call["input"] == {"city": "Oslo"}
    assert successful_call["output"] in ("Rain", {"text": "Rain"})
    assert "No such city" in failed_call["error_message"]
    first_call, second_call, _ = fake_tracker.get_steps("model")
    assert first_call["start_us"] < successful_call["start_us"] < successful_call["end_us"] <= second_call["start_us"]


@pytest.mark.parametrize("method_name", ["generate_content", "generate_content_stream"])
def test_automatic_function_calling_of_google_genai_is_recorded(fake_tracker, provider, method_name):
    def get_weather(city: str) -> str:
        return {"Oslo": "Rain"}[city]

    provider.script = build_script([OSLO], [ATLANTIS])
    client = create_gemini_client(provider.url)
    with runtab.run("bot"):
        list(getattr(client.api.models, method_name)(model=GEMINI, contents="Hi", config={"tools": [get_weather]}))
    assert format_tree(fake_tracker.get_steps("tool")) == ["get_weather", "get_weather error:FlaggedResult"]


def test_equal_gemini_calls_without_ids_are_separate_steps(fake_tracker):
    _, request, _ = CONVERSATIONS["gemini"]
    reply = {"role": "model", "parts": [{"functionCall": {"name": "get_weather", "args": {"city": "Oslo"}}}] * 2}
    result = {"parts": [{"functionResponse": {"name": "get_weather", "response": r}} for r in GEMINI_RESULTS]}
    response = {"candidates": [{"content": reply, "finishReason": "STOP"}]}
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json=response))
    with runtab.run("bot"), httpx2.Client(base_url="http://127.0.0.1:9", transport=transport) as client:
        for turn_count in range(3):
            client.post(GEMINI_PATH, json=request | {"contents": request["contents"] + [reply, result] * turn_count})
    assert [step["status"] for step in fake_tracker.get_steps("tool")] == ["ok", "error"] * 2


@pytest.mark.parametrize(
    ("result", "error_type"),
    [
        ("KeyError: 'Oslo'", "KeyError"),
        ("Error: TimeoutError('slow')", "TimeoutError"),
        ("Traceback (most recent call last):\n", "FlaggedResult"),
        ("Error executing tool: slow", "FlaggedResult"),
        ("Errors are listed in chapter 3.", None),
        ("Failed payments this week: 3", None),
        ('{"error": null, "text": "Error: quoted"}', None),
    ],
)
def test_failure_is_recognized_in_result_text(fake_tracker, provider, result, error_type):
    provider.script = build_script([OSLO])
    run_chat_loop(provider, lambda name, arguments: result)
    assert fake_tracker.get_step("tool").get("error_type") == error_type


def test_tool_outside_any_run_is_child_of_requesting_call_and_retry_adds_none(fake_tracker, provider):
    script = build_script([OSLO])
    provider.script = lambda request: (
        Reply(status=500) if len(fake_tracker.get_steps("model")) == 1 else script(request)
    )
    run_chat_loop(provider, lambda name, arguments: "Rain")
    assert format_tree(fake_tracker.get_steps()) == ["model", "model/get_weather", "model error:HTTP 500", "model"]


@pytest.mark.parametrize("is_in_run", [False, True])
@pytest.mark.parametrize("recorded_name", ["get_weather", "fetch_forecast"])
def test_decorated_tool_counts_once_beside_undecorated_one(fake_tracker, provider, recorded_name, is_in_run):
    functions = {"get_weather": runtab.tool(lambda city: "Rain", name=recorded_name), "get_time": lambda zone: "Noon"}
    provider.script = build_script([OSLO, ("get_time", {"zone": "CET"})], [ATLANTIS])
    with runtab.run("bot") if is_in_run else nullcontext():
        run_chat_loop(provider, lambda name, arguments: functions[name](**arguments))
    assert [step["name"] for step in fake_tracker.get_steps("tool")] == [recorded_name, "get_time", recorded_name]


def test_dispatched_calls_count_once_even_if_invalid(fake_tracker, provider):
    tools = runtab.collect_tools(runtab.tool(lambda city: "Rain", name="get_weather"))
    provider.script = build_script([OSLO], [("get_weather", {"town": 1})], [("imagined", {})])
    with runtab.run("bot"):
        run_chat_loop(provider, lambda name, arguments: tools.call(name, arguments).text)
    assert [step.get("error_type") for step in fake_tracker.get_steps("tool")] == [
        None,
        "InvalidArguments",
        "UnknownTool",
    ]


def test_decorated_tool_counts_once_after_its_record_is_evicted(fake_tracker, provider, monkeypatch):
    def call_tool(name, arguments):
        for tool_name in (name, "log", "log"):
            runtab.tool(lambda: None, name=tool_name)()
        return "Rain"

    monkeypatch.setattr(tool_history, "MAX_RECORDED_CALLS", 2)
    provider.script = build_script([OSLO])
    with runtab.run("bot"):
        run_chat_loop(provider, call_tool)
    assert [step["name"] for step in fake_tracker.get_steps("tool")] == ["get_weather", "log", "log"]


def test_derived_steps_count_toward_max_steps(provider):
    runtab.init()
    provider.script = build_script([OSLO], [ATLANTIS])
    with pytest.raises(runtab.BudgetExceeded), runtab.run("bot", max_steps=4):
        run_chat_loop(provider, lambda name, arguments: "Rain")
    assert len(provider.calls) == 2


def test_derived_step_has_no_content_when_capture_is_off(unattached_fake_tracker, provider):
    unattached_fake_tracker.init(capture_content=False)
    provider.script = build_script([OSLO])
    run_chat_loop(provider, lambda name, arguments: "Error: Oslo is closed")
    step = unattached_fake_tracker.get_step("tool")
    assert step["status"] == "error"
    assert "Oslo" not in json.dumps(step)
