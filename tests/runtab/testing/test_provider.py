import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import openai
import pytest

from runtab.testing import Provider, Reply
from tests.support.providers import call_chat, create_openai_client


def test_provider_bills_only_accepted_calls_up_to_max_tokens():
    replies = iter([Reply(status=429), Reply("word" * 500)])
    with Provider(lambda request: next(replies)) as provider:
        response = call_chat(
            create_openai_client(provider.url), messages=[{"role": "user", "content": "x" * 4000}], max_tokens=100
        )
    assert response.choices[0].finish_reason == "length"
    assert response.choices[0].message.content == "word" * 100
    assert len(provider.calls) == 2
    assert provider.input_tokens == 1000
    assert provider.output_tokens == 100
    assert provider.bill_usd == Decimal("0.0035")


def test_provider_serves_64_concurrent_requests():
    barrier = threading.Barrier(64, timeout=60)
    with Provider(lambda request: str(barrier.wait())) as provider, ThreadPoolExecutor(64) as pool:
        client = create_openai_client(provider.url, max_retries=0)
        contents = pool.map(lambda _: call_chat(client).choices[0].message.content, range(64))
        assert sorted(map(int, contents)) == list(range(64))


def test_script_exception_is_reported_to_client():
    with Provider(lambda request: 1 / 0) as provider, pytest.raises(openai.BadRequestError, match="ZeroDivisionError"):
        call_chat(create_openai_client(provider.url))


def test_connection_reset_fails_non_streaming_request():
    with Provider(lambda request: Reply(reset_after=0)) as provider, pytest.raises(openai.APIConnectionError):
        call_chat(create_openai_client(provider.url, max_retries=0))
