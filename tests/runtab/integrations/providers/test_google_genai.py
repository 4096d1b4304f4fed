from decimal import Decimal

import genai_prices
import httpx2
import pytest
from google import genai

import runtab
from runtab.testing import Reply, ToolCall
from tests.support.providers import (
    GEMINI,
    call_generate_content,
    call_interactions,
    create_gemini_client,
    parametrize_stream,
)


@pytest.fixture
def client(provider):
    return create_gemini_client(provider.url)


@runtab.tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@parametrize_stream
def test_thoughts_count_as_output_and_tool_prompts_as_input(fake_tracker, provider, client, stream):
    raw_usage = {"candidatesTokenCount": 20, "thoughtsTokenCount": 300, "toolUsePromptTokenCount": 7}
    provider.script = lambda request: Reply("Hello there", input_tokens=50, raw_usage=raw_usage)
    list(call_generate_content(client, stream))
    assert fake_tracker.get_step()["call"]["usage"] == {
        "input_tokens": 57,
        "output_tokens": 320,
        "output_reasoning_tokens": 300,
    }


def test_audio_tokens_are_priced_at_the_audio_rate(fake_tracker, provider, client, sum_cost_usd):
    model = "gemini-2.0-flash"  # whose audio costs more than its text
    raw_usage = {
        "promptTokensDetails": [{"modality": "TEXT", "tokenCount": 400}, {"modality": "AUDIO", "tokenCount": 600}],
        "cacheTokensDetails": [{"modality": "AUDIO", "tokenCount": 500}],
    }
    provider.script = lambda request: Reply("Hi", input_tokens=1000, cache_read_tokens=500, raw_usage=raw_usage)
    call_generate_content(client, model=model)
    usage = genai_prices.Usage(**provider.calls[0].usage, input_audio_tokens=600, cache_audio_read_tokens=500)
    assert (
        sum_cost_usd(fake_tracker.get_step()) == genai_prices.calc_price(usage, model).total_price > provider.bill_usd
    )


@pytest.mark.parametrize("raw_usage", [{"serviceTier": "flex"}, {"trafficType": "ON_DEMAND_FLEX"}])
def test_response_tier_takes_precedence_over_request_tier(fake_tracker, provider, client, raw_usage):
    provider.script = lambda request: Reply("Hi", raw_usage=raw_usage)
    call_generate_content(client, config={"service_tier": "priority"})
    assert fake_tracker.get_step()["call"]["context"]["service_tier"] == "flex"


@parametrize_stream
def test_each_round_of_automatic_function_calling_is_a_step(fake_tracker, provider, client, sum_cost_usd, stream):
    provider.script = lambda request: (
        "3" if request.tool_results else Reply(tool_calls=[ToolCall("add", {"a": 1, "b": 2})])
    )
    with runtab.run("bot"):
        list(call_generate_content(client, stream, config={"tools": [add]}))
    first, second = fake_tracker.get_steps("model")
    assert sum_cost_usd(first, second) == provider.bill_usd
    assert first["call"]["definition_tokens"] > 10
    assert second["input"][-1]["role"] == "tool"
    assert second["input"][-1]["content"] == '{"result":3}'
    assert fake_tracker.get_step("tool")["output"] == 3


def test_budget_stops_automatic_function_calling(fake_tracker, provider, client):
    provider.script = lambda request: Reply(tool_calls=[ToolCall("add", {"a": 1, "b": 2})], output_tokens=100)
    with pytest.raises(runtab.BudgetExceeded), runtab.run("bot", budget_usd="0.0015"):
        call_generate_content(client, config={"tools": [add], "max_output_tokens": 100})
    assert 1 < len(provider.calls) < 10
    assert provider.bill_usd <= Decimal("0.0015")


@parametrize_stream
@pytest.mark.parametrize(("model", "billed_searches"), [(GEMINI, 1), ("gemini-3-flash-preview", 3)])
def test_grounding_is_charged_per_prompt_or_per_query(
    fake_tracker, provider, client, sum_cost_usd, stream, model, billed_searches
):
    provider.script = lambda request: Reply("Found it.", web_searches=3)
    list(call_generate_content(client, stream, model=model, config={"tools": [{"google_search": {}}]}))
    step = fake_tracker.get_step()
    assert step["call"]["usage"]["web_searches"] == billed_searches
    assert step["attributes"]["provider_tools"] == ["google_search"] * 3
    assert sum_cost_usd(step) == provider.bill_usd


def test_request_with_a_lone_surrogate_is_still_admitted(fake_tracker, provider, client, estimates):
    call_generate_content(client, contents="broken \ud83d", config={"tools": [add]})
    assert len(estimates) == 1
    assert fake_tracker.get_step()["call"]["usage"]["input_tokens"] == provider.input_tokens


def test_embeddings_without_counts_are_estimated(fake_tracker):
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, json={"embeddings": [{"values": [0.5]}]}))
    client = create_gemini_client("http://127.0.0.1:9", transport=transport)
    client.api.models.embed_content(model="gemini-embedding-001", contents="word" * 100)
    call = fake_tracker.get_step()["call"]
    assert call["usage"] == {"input_tokens": 102, "output_tokens": 0}
    assert call["estimated"] is True


@parametrize_stream
def test_interaction_usage_includes_searches_and_audio(fake_tracker, provider, client, stream):
    raw_usage = {"input_tokens_by_modality": [{"modality": "audio", "tokens": 30}], "total_tool_use_tokens": 7}
    provider.script = lambda request: Reply("Hi", input_tokens=50, web_searches=2, raw_usage=raw_usage)
    list(call_interactions(client, stream, model="gemini-3-flash-preview", tools=[{"type": "google_search"}]))
    step = fake_tracker.get_step()
    assert step["call"]["usage"] == {
        "input_tokens": 57,
        "input_audio_tokens": 30,
        "output_tokens": 1,
        "web_searches": 2,
    }
    assert step["attributes"]["provider_tools"] == ["google_search"] * 2


def test_continued_interaction_is_held_by_the_previous_count(fake_tracker, provider, client, estimates):
    provider.script = lambda request: Reply("Hi", input_tokens=5000)
    result = {"type": "function_result", "call_id": "call_1", "result": {"sum": 3}}
    call_interactions(client, input=[result], previous_interaction_id=call_interactions(client).id)
    assert 5000 < estimates[1].input_tokens < 5100
    assert fake_tracker.get_steps("model")[1]["input"] == [
        {"role": "tool", "content": '{"sum":3}', "tool_call_id": "call_1"}
    ]


async def test_each_implicit_aiohttp_retry_is_a_step(fake_tracker, provider, monkeypatch):
    monkeypatch.setattr("google.genai._api_client.random.randint", lambda low, high: -1)  # no backoff
    replies = iter([Reply("Lost", reset_after=0), Reply("Hi")])
    provider.script = lambda request: next(replies)
    client = genai.Client(api_key="k", vertexai=False, http_options={"base_url": provider.url})
    async with client.aio as api:
        await api.models.generate_content(model=GEMINI, contents="Hello")
    assert [step["status"] for step in fake_tracker.get_steps()] == ["error", "ok"]
