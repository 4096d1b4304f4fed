"""Tool-calling conversations in each format, through the providers' real client libraries."""

import json

import anthropic
import openai
import pytest
from anthropic.types import ToolResultBlockParam
from google import genai
from openai.types.chat import ChatCompletionToolMessageParam
from openai.types.responses.response_input_param import FunctionCallOutput
from pydantic import TypeAdapter

from runtab.testing import Message, Provider, Reply, ToolCall
from runtab.tools import Agent, tool


@tool
def get_weather(city: str):
    """Return the forecast."""
    return {"city": city, "celsius": 3}


AGENT = Agent("forecaster", "gpt-4o", "Be brief.", [get_weather], max_steps=10)
QUESTION = {"role": "user", "content": "Weather?"}
OSLO_WEATHER_JSON = json.dumps({"city": "Oslo", "celsius": 3})


def build_reply(request):
    if request.tool_results:
        return "Cold."
    return Reply(tool_calls=[ToolCall("get_weather", {"city": "Oslo"}, "id_1"), ToolCall("tides", {}, "id_2")])


@pytest.fixture
def provider(monkeypatch):
    with Provider(build_reply) as provider:
        for name, value in provider.env.items():
            monkeypatch.setenv(name, value)
        yield provider


def run_conversation(provider, name, create, question, get_messages, get_reply_forms):
    """Run one round of tool calls, and return the result messages.

    Asserts that every form of the reply gives the same results, and that the client sends them to the provider.
    """
    with AGENT.run(max_steps=None):
        reply = create(**AGENT.request(name, [question], strict=True))
        results = AGENT.tools.dispatch(reply)
        for reply_form in (reply.model_dump(), reply.model_dump(mode="json", by_alias=True), *get_reply_forms(reply)):
            assert AGENT.tools.dispatch(reply_form) == results
        final_reply = create(**AGENT.request(name, [question, *get_messages(reply), *results]))
        assert AGENT.tools.dispatch(final_reply) == AGENT.tools.dispatch(final_reply.model_dump()) == []
    request = provider.billed[-1].request
    assert request.tools == ["get_weather"]
    assert request.messages[0] == Message(role="system", text="Be brief.")
    assert "Oslo" in request.tool_results[0]
    assert "no tool named" in request.tool_results[1]
    return results


def test_openai_chat_results_are_accepted_by_client(provider):
    def get_messages(reply):
        return [reply.choices[0].message]

    def get_reply_forms(reply):
        return reply.choices[0], *get_messages(reply), get_messages(reply)[0].tool_calls

    results = run_conversation(
        provider, "openai", openai.OpenAI().chat.completions.create, QUESTION, get_messages, get_reply_forms
    )
    assert TypeAdapter(list[ChatCompletionToolMessageParam]).validate_python(results) == results
    assert results[0] == {"role": "tool", "tool_call_id": "id_1", "content": OSLO_WEATHER_JSON}


def test_openai_responses_results_are_accepted_by_client(provider):
    create = openai.OpenAI().responses.create
    results = run_conversation(
        provider, "openai-responses", create, QUESTION, lambda reply: reply.output, lambda reply: [reply.output]
    )
    assert TypeAdapter(list[FunctionCallOutput]).validate_python(results) == results
    assert results[0] == {"type": "function_call_output", "call_id": "id_1", "output": OSLO_WEATHER_JSON}


def test_anthropic_results_are_accepted_by_client(provider):
    def create(**request):
        return anthropic.Anthropic().messages.create(max_tokens=500, **request)

    def get_messages(reply):
        return [{"role": "assistant", "content": reply.content}]

    [message] = run_conversation(
        provider, "anthropic", create, QUESTION, get_messages, lambda reply: [reply.content, *get_messages(reply)]
    )
    blocks = message["content"]
    assert TypeAdapter(list[ToolResultBlockParam]).validate_python(blocks) == blocks
    assert [block["tool_use_id"] for block in blocks] == ["id_1", "id_2"]
    assert [block["is_error"] for block in blocks] == [False, True]


def test_gemini_results_are_accepted_by_client(provider):
    def get_messages(reply):
        return [reply.candidates[0].content]

    def get_reply_forms(reply):
        return reply.function_calls, *get_messages(reply), get_messages(reply)[0].parts

    with genai.Client() as client:
        question = {"role": "user", "parts": [{"text": "Weather?"}]}
        [content] = run_conversation(
            provider, "gemini", client.models.generate_content, question, get_messages, get_reply_forms
        )
    first, second = (part.function_response for part in genai.types.Content.model_validate(content).parts)
    assert first.name == "get_weather"
    assert first.response == {"output": json.loads(OSLO_WEATHER_JSON)}
    assert second.name == "tides"
    assert list(second.response) == ["error"]
    assert provider.billed[0].request.body["toolConfig"] == {"functionCallingConfig": {"mode": "VALIDATED"}}


def test_single_call_result_has_call_id():
    call = {"functionCall": {"id": "7", "name": "get_weather", "args": {"city": "Oslo"}}}
    assert AGENT.tools.dispatch(call)[0]["parts"][0]["function_response"]["id"] == "7"


def test_server_side_tool_call_is_ignored():
    block = {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {}}
    assert AGENT.tools.dispatch({"role": "assistant", "content": [block]}) == []


def test_value_that_is_not_a_finished_reply_raises_type_error(provider):
    completions = openai.OpenAI().chat.completions
    request = AGENT.request("openai", [QUESTION])
    with completions.create(**request, stream=True) as stream:
        for invalid_reply in (
            "Action: get_weather",
            None,
            stream,
            next(stream),
            completions.with_raw_response.create(**request),
        ):
            with pytest.raises(TypeError, match="finished reply"):
                AGENT.tools.dispatch(invalid_reply)
