import asyncio
from decimal import Decimal

import pytest
from botocore.exceptions import ClientError, ReadTimeoutError

import runtab
from runtab.testing import Provider, Reply
from tests.support.providers import HELLO, create_openai_client


def open_model_call(model="gpt-4o"):
    return runtab.model_call(model, input_tokens=900, max_output_tokens=300)


def summarize_charge(step):
    call = step["call"]
    return *call.get("usage", {}).values(), call.get("cost_usd"), call.get("estimated", False)


@pytest.mark.parametrize(
    ("recorded", "expected"),
    [
        ({"input_tokens": 850, "output_tokens": 120, "cost_usd": 0.1}, (850, 120, "0.1", False)),
        ({"prompt_tokens": "850", "completion_tokens": 120.0, "cached_tokens": None}, (850, 120, None, False)),
        ({"input_tokens": 50, "cache_read_tokens": 900}, (950, 900, None, False)),
        ({"input_tokens": -1, "output_tokens": 120, "cost_usd": float("nan")}, (900, 120, None, True)),
        ({"input_tokens": 850, "output_tokens": 10**30, "cost_usd": 1e9}, (850, 300, None, True)),
        ({"output_tokens": 120}, (120, 900, None, True)),
        ({"cost_usd": 0}, ("0", False)),
        ({}, (900, 300, None, True)),
    ],
)
def test_invalid_or_missing_usage_is_replaced_by_an_estimate(fake_tracker, recorded, expected):
    with open_model_call() as call:
        call.record(**recorded)
    assert summarize_charge(fake_tracker.get_step()) == expected


def test_call_without_usage_or_bounds_is_unpriced(fake_tracker):
    with runtab.model_call("gpt-4o"):
        pass
    assert summarize_charge(fake_tracker.get_step()) == (None, False)


class RateLimited(Exception):
    status_code = 429


@pytest.mark.parametrize(
    ("error", "status", "expected"),
    [
        (TimeoutError(), "error", (900, 0, None, True)),
        (asyncio.CancelledError(), "cancelled", (900, 0, None, True)),
        (ConnectionRefusedError(), "error", ("0", False)),
        (RateLimited(), "error", ("0", False)),
        (ClientError({"ResponseMetadata": {"HTTPStatusCode": 429}}, "Converse"), "error", ("0", False)),
        (ReadTimeoutError(endpoint_url="http://127.0.0.1"), "error", (900, 0, None, True)),
    ],
)
async def test_failed_call_is_charged_its_input_if_it_may_have_been_billed(fake_tracker, error, status, expected):
    with pytest.raises(type(error)):
        async with open_model_call():
            raise error
    step = fake_tracker.get_step()
    assert step["status"] == status
    assert summarize_charge(step) == expected


@pytest.fixture
def chat(fake_tracker):
    with Provider(lambda _: Reply("Hi", input_tokens=850, output_tokens=120)) as provider:
        client = create_openai_client(provider.url)
        yield lambda: client.chat.completions.create(model="gpt-4o", messages=HELLO, max_tokens=300)


@pytest.mark.parametrize("model", ["gpt-4o", "our-name-for-it"])
@pytest.mark.parametrize("recorded", [{}, {"input_tokens": 850, "output_tokens": 120}])
def test_block_around_a_recorded_client_counts_once(fake_tracker, chat, model, recorded):
    with runtab.run("bot", budget_tokens=5000, max_steps=5) as run, open_model_call(model) as call:
        chat()
        call.record(**recorded)
    assert [summarize_charge(step) for step in fake_tracker.get_steps() if "call" in step] == [(850, 120, None, False)]
    assert run.remaining == (None, 4030, 4)


def test_block_around_a_recorded_client_holds_once_and_states_the_cost(fake_tracker, chat):
    with runtab.run("bot", budget_usd="0.0055", max_steps=1), open_model_call() as call:
        chat()
        call.record(cost_usd="0.004")
    assert summarize_charge(fake_tracker.get_step("model")) == (850, 120, "0.004", False)


def test_two_client_calls_in_one_block_both_count(fake_tracker, chat):
    with runtab.run("bot", budget_usd=1) as run, open_model_call("gpt-4o-mini") as call:
        chat()
        chat()
        call.record(input_tokens=1000, output_tokens=0)
    assert len(fake_tracker.get_steps("model")) == 3
    assert run.remaining.usd == 1 - 2 * Decimal("0.003325") - Decimal("0.00015")
