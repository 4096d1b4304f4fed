"""Behavior that all client libraries and wire formats share."""

import asyncio
import gc
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

import runtab
from runtab.budgets import admission, enforcer
from runtab.testing import Reply, ToolCall
from tests.support.providers import (
    CLIENT_VARIANTS,
    call_interactions,
    create_gemini_client,
    parametrize_async,
    parametrize_stream,
)
from tests.support.services import wait_until

FULL_REPLY = Reply(
    "Let me look that up.",
    [ToolCall("search", {"query": "tabs"}, id="call_1")],
    input_tokens=1000,
    output_tokens=200,
    cache_read_tokens=900,
    reasoning_tokens=150,
)
LONG_REPLY = Reply("word" * 100, input_tokens=100_000)


def assert_estimated(step, status):
    assert step["status"] == status
    assert step["call"]["estimated"] is True


def assert_full_reply_recorded(step, variant, provider, sum_cost_usd, stream):
    call = step["call"]
    assert step["status"] == "ok"
    assert call["provider"] == variant.provider
    assert not call.get("estimated")
    assert {key: count for key, count in call["usage"].items() if count} == provider.calls[0].usage
    assert sum_cost_usd(step) == provider.bill_usd > 0
    assert provider.calls[0].id in call["response_id"]
    assert ("first_token_us" in call) == stream
    assert step["input"] == [{"role": "user", "content": "Hello"}]
    [output] = step["output"]
    [tool_call] = output["tool_calls"]
    assert output["role"] == "assistant"
    assert output["content"] == FULL_REPLY.text
    assert tool_call["id"] == "call_1"
    assert tool_call["name"] == "search"
    assert tool_call["arguments"].replace(" ", "") == '{"query":"tabs"}'


@parametrize_stream
def test_call_is_recorded_at_the_provider_price(fake_tracker, provider, variant, stream, sum_cost_usd):
    provider.script = lambda request: FULL_REPLY
    list(variant.call_model(variant.create_client(provider.url), stream))
    assert_full_reply_recorded(fake_tracker.get_step(), variant, provider, sum_cost_usd, stream)


@parametrize_stream
async def test_async_call_is_recorded_at_the_provider_price(fake_tracker, provider, variant, stream, sum_cost_usd):
    provider.script = lambda request: FULL_REPLY
    client = variant.create_client(provider.url, asynchronous=True)
    result = await variant.call_model(client, stream)
    if stream:
        assert [event async for event in result]
    assert_full_reply_recorded(fake_tracker.get_step(), variant, provider, sum_cost_usd, stream)


@parametrize_stream
def test_response_without_usage_is_marked_estimated(fake_tracker, provider, variant, stream):
    provider.script = lambda request: Reply("word" * 100, report_usage=False)
    list(variant.call_model(variant.create_client(provider.url), stream))
    step = fake_tracker.get_step()
    assert_estimated(step, status="ok")
    assert step["call"]["usage"]["input_tokens"] > 0
    assert 100 <= step["call"]["usage"]["output_tokens"] <= 110


def assert_abandoned(step):
    assert_estimated(step, status="cancelled")
    assert step["call"]["usage"]["input_tokens"] > 0
    assert 1 <= step["call"]["usage"]["output_tokens"] < 100


@pytest.mark.parametrize("ending", ["closed", "dropped", "collected"])
def test_abandoned_stream_is_one_cancelled_step(fake_tracker, provider, variant, ending):
    provider.script = lambda request: LONG_REPLY
    client = variant.create_client(provider.url)
    stream = variant.call_model(client, True)
    assert len(list(islice(stream, 5))) == 5
    if ending == "closed":
        stream.close()
    elif ending == "dropped" and variant is not CLIENT_VARIANTS["interactions"]:  # a reference cycle
        del stream
    else:
        cycle = [stream]
        cycle.append(cycle)
        del stream, cycle
        gc.collect()
        wait_until(fake_tracker.get_steps)
    assert_abandoned(fake_tracker.get_step())


@pytest.mark.parametrize("ending", ["closed", "dropped"])
async def test_abandoned_async_stream_is_one_cancelled_step(fake_tracker, provider, variant, ending):
    provider.script = lambda request: LONG_REPLY
    client = variant.create_client(provider.url, asynchronous=True)
    stream = await variant.call_model(client, True)
    for _ in range(5):
        await anext(stream)
    if ending == "closed":
        await (getattr(stream, "aclose", None) or stream.close)()
    else:
        del stream
        gc.collect()  # the async clients' streams are in reference cycles
    async with asyncio.timeout(30):
        while not fake_tracker.get_steps():
            await asyncio.sleep(0.01)
    assert_abandoned(fake_tracker.get_step())


def test_dropped_stream_in_a_reference_cycle_does_not_block_the_next_call(fake_tracker, provider, monkeypatch, request):
    monkeypatch.setattr(admission, "COLLECT_GARBAGE_AFTER_S", 0)
    monkeypatch.setattr(admission, "MAX_WAIT_S", 20)
    monkeypatch.setattr(enforcer, "MIN_COLLECTION_INTERVAL_S", 0)
    request.addfinalizer(gc.enable)
    gc.disable()
    client = create_gemini_client(provider.url)
    stream_dropped = threading.Event()
    call_ended = threading.Event()

    def drop_stream_and_keep_running():
        next(call_interactions(client, True))
        stream_dropped.set()
        call_ended.wait(30)  # the stream of a finished job would pass to its submitter, which does not wait for it

    with runtab.run("bot", budget_tokens=10_000), ThreadPoolExecutor(1) as pool:
        pool.submit(drop_stream_and_keep_running)
        assert stream_dropped.wait(30)
        call_interactions(client)
        call_ended.set()
    assert [step["status"] for step in fake_tracker.get_steps("model")] == ["cancelled", "ok"]


def test_referenced_stream_is_charged_its_hold_and_ends_when_closed(fake_tracker, provider, variant):
    provider.script = lambda request: Reply(LONG_REPLY.text)
    with runtab.run("bot", budget_tokens=100_000) as run:
        stream = variant.call_model(variant.create_client(provider.url), True)
        assert len(list(islice(stream, 5))) == 5
        remaining_while_held = run.remaining.tokens
    gc.collect()
    assert fake_tracker.get_steps("model") == []
    assert run.remaining.tokens == remaining_while_held
    stream.close()
    usage = fake_tracker.get_step("model")["call"]["usage"]
    assert remaining_while_held <= run.remaining.tokens == 100_000 - usage["input_tokens"] - usage["output_tokens"]


def test_connection_reset_keeps_partial_usage_and_raises_the_client_exception(fake_tracker, provider, variant):
    provider.script = lambda request: Reply(LONG_REPLY.text, input_tokens=100_000, reset_after=10, chunk_delay_s=0.002)
    with pytest.raises(Exception, match=r"(?i)connection") as raised:
        list(variant.call_model(variant.create_client(provider.url), True))
    assert type(raised.value).__name__ in ("APIConnectionError", "ReadError")
    step = fake_tracker.get_step()
    assert_estimated(step, status="error")
    reported_early = provider.calls[0].request.api in ("anthropic", "gemini")
    assert step["call"]["usage"]["input_tokens"] == (100_000 if reported_early else 3)
    assert step["call"]["usage"]["output_tokens"] > 1


@parametrize_stream
def test_attempt_with_http_error_is_a_free_step(fake_tracker, provider, variant, stream):
    replies = iter([Reply(status=429), Reply(status=500), Reply("Done")])
    provider.script = lambda request: next(replies)
    list(variant.call_model(variant.create_client(provider.url, max_retries=2), stream))
    steps = fake_tracker.get_steps()
    assert [step["status"] for step in steps] == ["error", "error", "ok"]
    assert [step["call"].get("cost_usd") for step in steps] == ["0", "0", None]


@pytest.mark.parametrize("name", ["chat", "anthropic", "gemini"])
def test_timed_out_attempt_is_estimated_and_its_retry_is_admitted_again(fake_tracker, provider, estimates, name):
    provider.script = lambda request: Reply("Late", delay_s=60)
    variant = CLIENT_VARIANTS[name]
    with pytest.raises(Exception, match=r"(?i)timed out"):
        variant.call_model(variant.create_client(provider.url, max_retries=1, timeout=0.2))
    steps = fake_tracker.get_steps()
    assert len(estimates) == len(steps) == 2
    for step in steps:
        assert_estimated(step, status="error")
        assert "cost_usd" not in step["call"]
        assert step["call"]["usage"] == {"input_tokens": 3, "output_tokens": 0}


@pytest.mark.parametrize(
    ("name", "cap"),
    [("responses", {"max_output_tokens": 6000}), ("interactions", {"generation_config": {"max_output_tokens": 6000}})],
)
def test_background_call_is_charged_its_hold(fake_tracker, provider, name, cap):
    provider.script = lambda request: Reply(report_usage=False)
    variant = CLIENT_VARIANTS[name]
    variant.call_model(variant.create_client(provider.url), background=True, **cap)
    call = fake_tracker.get_step()["call"]
    assert call["usage"]["output_tokens"] == 6000
    assert call["estimated"] is True


def test_attempt_that_never_connected_is_free(fake_tracker, variant):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        with pytest.raises(Exception, match=r"(?i)connect"):
            variant.call_model(
                variant.create_client(f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}", max_retries=0)
            )
    step = fake_tracker.get_step()
    assert step["status"] == "error"
    assert step["call"]["cost_usd"] == "0"


async def test_cancelled_call_is_estimated(fake_tracker, provider, variant):
    provider.script = lambda request: Reply("Late", delay_s=60)
    client = variant.create_client(provider.url, asynchronous=True)
    task = asyncio.ensure_future(variant.call_model(client))
    async with asyncio.timeout(30):
        while not provider.calls:
            await asyncio.sleep(0.005)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    step = fake_tracker.get_step()
    assert_estimated(step, status="cancelled")
    assert step["call"]["usage"]["input_tokens"] == 3


@parametrize_async
async def test_budget_exceeded_reaches_the_caller_without_a_retry(fake_tracker, provider, variant, asynchronous):
    client = variant.create_client(provider.url, asynchronous, max_retries=2)
    with pytest.raises(runtab.BudgetExceeded), runtab.run("bot", budget_usd="0.000001"):
        await variant.call_model(client)
    assert not provider.calls
    assert fake_tracker.get_step("model")["status"] == "stopped"


@parametrize_stream
def test_manual_call_around_an_instrumented_call_counts_once(fake_tracker, provider, variant, stream, sum_cost_usd):
    provider.script = lambda request: FULL_REPLY
    with runtab.model_call("gpt-4o", input_tokens=1000, max_output_tokens=200) as call:
        list(variant.call_model(variant.create_client(provider.url), stream))
        call.record(input_tokens=1000, output_tokens=200)
    assert sum_cost_usd(*[step for step in fake_tracker.get_steps() if step.get("call")]) == provider.bill_usd


@parametrize_stream
def test_internal_error_does_not_reach_the_caller(
    fake_tracker, provider, variant, stream, monkeypatch, internal_errors
):
    monkeypatch.setattr("runtab.core.providers.response.ResponseParser._set_id_and_model", lambda *_: 1 / 0)
    assert list(variant.call_model(variant.create_client(provider.url), stream))
    assert fake_tracker.get_step()["kind"] == "model"
    assert "ZeroDivisionError" in internal_errors[0]
    internal_errors.clear()
