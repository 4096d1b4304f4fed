"""A call whose outcome is unknown is charged its whole hold."""

import gc
import signal
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from itertools import islice

import httpx2
import openai
import pytest

import runtab
from runtab.integrations.attempt import Attempt
from runtab.integrations.http import observer
from runtab.testing import Reply
from tests.support.providers import (
    call_chat,
    create_openai_client,
)
from tests.support.services import wait_until

pytestmark = pytest.mark.usefixtures("without_tracker")


def test_calls_that_time_out_are_charged_their_holds(provider):
    provider.script = lambda _: Reply("Hi", output_tokens=1000, delay_s=5)
    client = create_openai_client(provider.url, max_retries=1, timeout=0.2)
    with runtab.run("bot", budget_usd="0.04"):
        with pytest.raises(openai.APITimeoutError):
            call_chat(client, max_tokens=1000)
        with pytest.raises(runtab.BudgetExceeded):
            call_chat(client, max_tokens=1000)


@pytest.mark.parametrize(("status", "is_charged"), [(500, False), (502, True), (503, False), (504, True)])
def test_gateway_error_is_charged_its_hold(status, is_charged):
    transport = httpx2.MockTransport(lambda _: httpx2.Response(status, text="<html>"))
    client = create_openai_client("http://127.0.0.1:9", max_retries=0, http_client=httpx2.Client(transport=transport))
    with runtab.run("bot", budget_tokens=5000) as run:
        with pytest.raises(openai.InternalServerError) as raised:
            call_chat(client, max_tokens=1000)
        assert (5000 - run.remaining.tokens) // 1000 == is_charged
    with runtab.run("bot", budget_tokens=5000) as run:
        with suppress(openai.InternalServerError), runtab.model_call("gpt-4o", max_output_tokens=1000):
            raise raised.value
        assert 5000 - run.remaining.tokens == 1000 * is_charged


def test_call_interrupted_by_a_signal_handler_is_charged_its_hold(provider):
    class TaskTimeoutError(Exception):
        """Like the time limits of Celery and RQ, it does not derive from OSError."""

    def raise_timeout(*_):
        raise TaskTimeoutError

    def interrupt_caller(_):
        threading.Timer(0.1, signal.pthread_kill, (threading.main_thread().ident, signal.SIGUSR1)).start()
        return Reply("Hi", output_tokens=1000, delay_s=60)

    provider.script = interrupt_caller
    client = create_openai_client(provider.url, max_retries=0)
    previous_handler = signal.signal(signal.SIGUSR1, raise_timeout)
    try:
        with runtab.run("bot", budget_tokens=5000) as run:
            with pytest.raises((TaskTimeoutError, openai.APIConnectionError)):
                call_chat(client, max_tokens=1000)
            assert 3900 < run.remaining.tokens < 4000
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)


def test_abandoned_stream_is_charged_its_hold_as_an_estimate(fake_tracker, client):
    with runtab.run("bot", budget_tokens=5000) as run:
        call_chat(client, True, max_tokens=1000).close()
        assert 3900 < run.remaining.tokens < 4000
    call = fake_tracker.get_step("model")["call"]
    assert (call["usage"]["output_tokens"], call["estimated"]) == (1000, True)


@pytest.mark.parametrize("ending", ["complete", "closed", "error"])
def test_every_delivered_event_of_a_long_stream_is_recorded(fake_tracker, ending):
    words = [f"w{index} " for index in range(2 * observer.MAX_DEFERRED_CHUNKS + 9)]

    def generate_frames():
        for word in words:
            yield b'data: {"id":"1","choices":[{"delta":{"content":"%b"},"finish_reason":null}]}\n\n' % word.encode()
        if ending == "error":
            raise httpx2.ReadError("The connection was reset.")
        yield b'data: {"choices":[{"delta":{},"finish_reason":"stop"}]}\n\n'
        yield b'data: {"choices":[],"usage": {"prompt_tokens":8,"completion_tokens":500}}\n\n'

    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, content=generate_frames()))
    client = create_openai_client("http://127.0.0.1:9", http_client=httpx2.Client(transport=transport))
    with suppress(httpx2.ReadError, openai.APIConnectionError), call_chat(client, True) as stream:
        events = list(islice(stream, len(words) if ending == "closed" else None))
        assert all(event.choices for event in events)  # the usage event is hidden
    step = fake_tracker.get_step("model")
    assert step["output"] == [{"role": "assistant", "content": "".join(words)}]
    assert step["call"]["usage"]["output_tokens"] == (500 if ending == "complete" else len("".join(words)) // 4)


def test_every_delivered_event_of_a_garbage_collected_stream_is_recorded(fake_tracker, monkeypatch, request):
    frame = b'data: {"id":"1","choices":[{"delta":{"content":"a"}}]}\n\n'
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, content=iter([frame] * 10)))
    client = create_openai_client("http://127.0.0.1:9", http_client=httpx2.Client(transport=transport))
    with runtab.run("bot"):
        stream = call_chat(client, True)
        assert len(list(islice(stream, 5))) == 5
        # The thread that ends the attempt runs only once the collector's thread parses an event, or has finished.
        monkeypatch.setattr(Attempt, "register_read", lambda _: time.sleep(0.005))
        request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
        sys.setswitchinterval(1)
        stream.reference_cycle = stream
        del stream
        gc.collect()
        wait_until(lambda: fake_tracker.get_steps("model"))
    assert fake_tracker.get_step("model")["output"] == [{"role": "assistant", "content": "aaaaa"}]
