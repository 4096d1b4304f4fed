"""A response that is still open does not make its reader wait for its hold."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import httpx2
import pytest

import runtab
from runtab.budgets import admission
from tests.support.providers import (
    HELLO,
    call_chat,
    create_openai_client,
)
from tests.support.services import wait_until

pytestmark = pytest.mark.usefixtures("without_tracker")


@pytest.fixture
def _disable_waiting(monkeypatch):
    """Make a call that would wait for a hold raise at once, with the reason `busy`."""
    monkeypatch.setattr(admission, "MAX_WAIT_S", -1)


def test_open_streams_do_not_block_other_calls_from_their_thread(provider, client):
    started_at = time.monotonic()
    with runtab.run("bot", budget_usd="0.05"), call_chat(client, True), call_chat(client, True):
        call_chat(client)
    assert len(provider.calls) == 3
    assert time.monotonic() < started_at + 60


@pytest.mark.usefixtures("_disable_waiting")
@pytest.mark.parametrize("opener", ["pool", "to_thread", "thread"])
def test_stream_returned_by_another_thread_does_not_block_calls(provider, client, opener):
    streams = []

    def open_stream():
        streams.append(call_chat(client, True))

    with runtab.run("bot", budget_usd="0.05"), ThreadPoolExecutor(1) as pool:
        if opener == "pool":
            pool.submit(open_stream).result()
        elif opener == "to_thread":
            asyncio.run(asyncio.to_thread(open_stream))
        else:
            thread = threading.Thread(target=open_stream)
            thread.start()
            thread.join()
        call_chat(client)
        list(streams[0])
    assert len(provider.calls) == 2


@pytest.mark.usefixtures("_disable_waiting")
def test_stream_of_a_running_pool_job_blocks_other_threads_until_they_read_it(provider, client, monkeypatch):
    monkeypatch.setattr(admission, "MAX_STREAM_IDLE_S", 600)
    streams = []
    is_finished = threading.Event()

    def open_stream():
        streams.append(call_chat(client, True))
        is_finished.wait(30)

    with runtab.run("bot", budget_usd="0.05"), ThreadPoolExecutor(1) as pool:
        pool.submit(open_stream)
        wait_until(lambda: streams)
        with pytest.raises(runtab.BudgetExceeded) as raised:
            call_chat(client)
        next(streams[0])
        call_chat(client)
        is_finished.set()
        list(streams[0])
    assert (raised.value.reason, len(provider.calls)) == ("busy", 2)


def test_idle_stream_of_a_running_thread_stops_blocking_its_receiver(provider, client, monkeypatch):
    monkeypatch.setattr(admission, "MAX_STREAM_IDLE_S", 0.05)
    monkeypatch.setattr(admission, "MAX_WAIT_S", 30)
    streams = SimpleQueue()
    is_finished = threading.Event()

    def open_stream():
        streams.put(call_chat(client, True))
        is_finished.wait(60)

    with runtab.run("bot", budget_usd="0.05"), ThreadPoolExecutor(1) as pool:
        pool.submit(open_stream)
        try:
            with streams.get(timeout=30):
                call_chat(client)
        finally:
            is_finished.set()
    assert len(provider.calls) == 2


@pytest.mark.usefixtures("_disable_waiting")
def test_unread_streaming_response_does_not_block_calls(provider, client):
    create = client.chat.completions.with_streaming_response.create
    with runtab.run("bot", budget_usd="0.05"), create(model="gpt-4o", messages=HELLO) as response:
        call_chat(client)
        assert response.parse().choices
    assert len(provider.calls) == 2


@pytest.mark.usefixtures("_disable_waiting")
def test_call_that_does_not_fit_beside_its_own_unread_response_is_refused_without_waiting(provider, client):
    body = {"model": "gpt-4o", "messages": HELLO, "max_tokens": 1000}
    with (
        runtab.run("bot", budget_tokens=1500),
        httpx2.Client(trust_env=False) as http_client,
        http_client.stream("POST", f"{provider.url}/v1/chat/completions", json=body),
        pytest.raises(runtab.BudgetExceeded) as raised,
    ):
        call_chat(client, max_tokens=1000)
    assert raised.value.reason == "limit"


async def test_open_stream_does_not_block_calls_from_its_task_or_a_child_task(provider):
    client = create_openai_client(provider.url, asynchronous=True)

    async def call_inside_stream():
        async with await call_chat(client, True) as stream:
            await call_chat(client)
            await asyncio.create_task(call_chat(client))
            return [event async for event in stream]

    with runtab.run("bot", budget_usd="0.4"):
        async with asyncio.timeout(60):
            await asyncio.gather(*(call_inside_stream() for _ in range(8)))
    assert len(provider.calls) == 24


def test_stream_that_outlives_its_run_is_charged_its_hold_until_it_is_read(provider, client):
    with runtab.run("boss", budget_tokens=1500) as boss:
        with runtab.run("bot"):
            stream = call_chat(client, True, max_tokens=1000)
        [limit] = boss._step.scope.limits.spend_limits
        assert not limit.holds
        assert limit.spent > 1000
        list(stream)
        assert boss.remaining.tokens == 1500 - provider.input_tokens - provider.output_tokens
