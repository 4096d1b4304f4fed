"""What is held for a request's output, and the cap that the request is sent with."""

import asyncio
import json
from contextlib import nullcontext, suppress
from decimal import Decimal

import httpx2
import pytest

import runtab
from runtab.testing import Reply
from tests.support.providers import (
    CLIENT_VARIANTS,
    HELLO,
    call_chat,
    call_generate_content,
    create_anthropic_client,
    create_gemini_client,
    create_openai_client,
    parametrize_stream,
)

pytestmark = pytest.mark.usefixtures("without_tracker")
parametrize_uncapped_variant = pytest.mark.parametrize("name", ["chat", "responses", "azure", "gemini", "interactions"])


def read_reply(provider, name, stream):
    variant = CLIENT_VARIANTS[name]
    client = variant.create_client(provider.url)
    response = variant.call_model(client, stream)
    return list(response) if stream else response


@parametrize_uncapped_variant
@parametrize_stream
def test_request_is_unchanged_with_ample_room_and_capped_without(provider, name, stream):
    read_reply(provider, name, stream)
    for budget_usd in (10, "0.01"):
        with runtab.run("bot", budget_usd=budget_usd):
            read_reply(provider, name, stream)
    unlimited, ample, tight = (call.request for call in provider.calls)
    assert ample.raw_body == unlimited.raw_body
    assert 300 < tight.max_output_tokens < 4000


@parametrize_uncapped_variant
@parametrize_stream
def test_reply_truncated_by_the_cap_raises_and_is_charged(provider, name, stream):
    provider.script = lambda _: Reply("Hi", output_tokens=16_000)
    with runtab.run("bot", budget_usd="0.01") as run:
        with pytest.raises(runtab.BudgetExceeded, match=r"\(budget_usd\) for bot left room .* truncated") as raised:
            read_reply(provider, name, stream)
        assert run.remaining.usd == Decimal("0.01") - provider.bill_usd >= 0
    assert (raised.value.reason, raised.value.limit, len(provider.calls)) == ("limit", Decimal("0.01"), 1)


def test_reply_truncated_by_the_callers_own_cap_is_returned(provider, client):
    provider.script = lambda _: Reply("Hi", output_tokens=500)
    with runtab.run("bot", budget_usd="0.01"):
        assert call_chat(client, max_tokens=100).choices[0].finish_reason == "length"


@pytest.mark.parametrize(
    ("options", "output_tokens"),
    [({}, 16_384), ({"model": "gpt-5"}, 30_000), ({"model": "gpt-5"}, 128_000), ({"n": 8}, 6000)],
)
async def test_gathered_uncapped_calls_stay_within_the_limit(provider, options, output_tokens):
    provider.script = lambda _: Reply("Hi", output_tokens=output_tokens)
    client = create_openai_client(provider.url, asynchronous=True)
    with runtab.run("bot", budget_usd=1):
        results = await asyncio.gather(*(call_chat(client, **options) for _ in range(30)), return_exceptions=True)
    assert Decimal("0.9") < provider.bill_usd <= 1
    assert {result.reason for result in results if isinstance(result, Exception)} == {"limit"}


@pytest.mark.parametrize("stream", [False, True])
def test_small_uncapped_calls_use_most_of_a_small_budget(provider, client, stream):
    provider.script = lambda _: Reply("Hi", output_tokens=400)
    with runtab.run("bot", budget_usd="0.05"), suppress(runtab.BudgetExceeded):
        while True:
            list(call_chat(client, stream))
    assert Decimal("0.045") < provider.bill_usd <= Decimal("0.05")


def test_unlisted_model_gets_a_cap_that_any_provider_accepts(provider, client):
    for budget_tokens in (1_000_000, 2_200_000):
        with runtab.run("bot", budget_tokens=budget_tokens):
            call_chat(client, model="house-model")
    assert [call.request.body.get("max_tokens") for call in provider.calls] == [4096, None]


def test_hold_output_tokens_sends_no_cap(provider, client):
    runtab.init(hold_output_tokens=100)
    with runtab.run("bot", budget_usd="0.005"):
        call_chat(client)
    assert provider.calls[0].request.max_output_tokens is None


def test_image_output_is_held_at_the_image_rate(provider):
    client = create_gemini_client(provider.url)
    config = {"response_modalities": ["IMAGE"], "max_output_tokens": 2000}
    with runtab.run("bot", budget_usd="0.03"), pytest.raises(runtab.BudgetExceeded, match=r"could cost \$0\.24"):
        call_generate_content(client, model="gemini-3-pro-image-preview", config=config)


@pytest.mark.parametrize(
    ("model", "budget_tokens", "expected_max_tokens"),
    [("deepseek-v4-flash", 1000, 100), ("deepseek-v4-flash", 1_000_000, None), ("gpt-4o", 1000, None)],
)
def test_cap_that_a_server_may_ignore_is_repeated_when_room_is_short(
    provider, client, model, budget_tokens, expected_max_tokens
):
    provider.script = lambda _: Reply("Hi", output_tokens=500)
    with runtab.run("bot", budget_tokens=budget_tokens):
        assert call_chat(client, model=model, max_completion_tokens=100).choices[0].finish_reason == "length"
    assert provider.calls[0].request.body.get("max_tokens") == expected_max_tokens


@pytest.mark.parametrize(
    ("options", "is_bounded"),
    [
        ({"model": "grok-4.3"}, False),
        ({"model": "x-ai/grok-4.3"}, False),
        ({"model": "grok-4.3", "reasoning_effort": "none"}, True),
        ({"model": "grok-4.20-non-reasoning"}, True),
        ({"model": "grok-4.20-non-reasoning", "tools": [{"type": "function", "function": {"name": "search"}}]}, False),
    ],
)
def test_output_that_no_cap_limits_is_held_at_the_models_maximum(provider, client, options, is_bounded):
    refusal = pytest.raises(runtab.BudgetExceeded, match=r"1,000,000 output tokens\. No cap limits")
    with runtab.run("bot", budget_tokens=10_000), nullcontext() if is_bounded else refusal:
        call_chat(client, max_tokens=100, **options)
    assert len(provider.calls) == is_bounded


def test_gemini_cap_replaces_a_snake_case_null():
    configs = []

    def record_config(request):
        configs.append(json.loads(request.read())["generationConfig"])
        return httpx2.Response(400)

    body = {"contents": {"parts": {"text": "Hi"}}, "generationConfig": {"max_output_tokens": None}}
    with runtab.run("bot", budget_tokens=1000), httpx2.Client(transport=httpx2.MockTransport(record_config)) as client:
        client.post("http://127.0.0.1:9/v1beta/models/gemini-2.5-flash:generateContent", json=body)
    assert list(configs[0]) == ["max_output_tokens"]
    assert 900 < configs[0]["max_output_tokens"] < 1000


def test_anthropic_call_with_max_tokens_0_holds_no_output(provider):
    client = create_anthropic_client(provider.url)
    with runtab.run("bot", budget_tokens=100):
        client.messages.create(model="claude-sonnet-4-5", messages=HELLO, max_tokens=0)
    assert [call.request.body["max_tokens"] for call in provider.billed] == [0]
