import json
from decimal import Decimal

import anthropic
import pytest

import runtab
from runtab.testing import Reply, ToolCall
from tests.support.providers import (
    BEDROCK_CLAUDE,
    CLAUDE,
    HELLO,
    call_messages,
    create_anthropic_client,
    create_bedrock_client,
    create_mocked_client,
    parametrize_stream,
)


@pytest.fixture
def client(provider):
    return create_anthropic_client(provider.url)


def create_streaming_client(*events):
    frames = (f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode() for event in events)
    return create_mocked_client(create_anthropic_client, content=frames)


MESSAGE_START = {"type": "message_start", "message": {"id": "m", "usage": {"input_tokens": 50, "output_tokens": 1}}}


@parametrize_stream
def test_input_tokens_include_cache_tokens(fake_tracker, provider, client, stream):
    raw_usage = {"input_tokens": 50, "cache_read_input_tokens": 900, "cache_creation_input_tokens": 50}
    provider.script = lambda request: Reply("Hi", raw_usage=raw_usage)
    list(call_messages(client, stream))
    usage = {"input_tokens": 1000, "cache_read_tokens": 900, "cache_write_tokens": 50, "output_tokens": 1}
    assert fake_tracker.get_step()["call"]["usage"] == usage


@parametrize_stream
@pytest.mark.parametrize(("one_hour_tokens", "usd"), [(100_000, "0.60"), (0, "0.375")])
def test_cache_writes_are_priced_by_their_ttl(
    fake_tracker, provider, client, sum_cost_usd, stream, one_hour_tokens, usd
):
    provider.script = lambda request: Reply(
        input_tokens=100_000, output_tokens=0, cache_write_tokens=100_000, cache_write_1h_tokens=one_hour_tokens
    )
    list(call_messages(client, stream))
    assert sum_cost_usd(fake_tracker.get_step()) == provider.bill_usd == Decimal(usd)


def test_stream_counts_are_cumulative(fake_tracker):
    deltas = [
        {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": n, "input_tokens": None}}
        for n, reason in ((15, None), (27, "end_turn"))
    ]
    list(call_messages(create_streaming_client(MESSAGE_START, *deltas, {"type": "message_stop"}), True))
    call = fake_tracker.get_step()["call"]
    assert call["usage"] == {"input_tokens": 50, "output_tokens": 27}
    assert not call.get("estimated")


def test_error_event_fails_the_step_and_keeps_input_tokens(fake_tracker):
    error = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    with pytest.raises(anthropic.APIStatusError):
        list(call_messages(create_streaming_client(MESSAGE_START, error), True))
    step = fake_tracker.get_step()
    assert step["status"] == "error"
    assert step["error_type"] == "overloaded_error"
    assert step["call"]["usage"]["input_tokens"] == 50


def test_compaction_is_added_to_usage_and_speed_to_context(fake_tracker, provider, client):
    iterations = [{"type": kind, "input_tokens": 100, "output_tokens": 10} for kind in ("compaction", "message")]
    raw_usage = {"iterations": iterations, "speed": "fast"}
    provider.script = lambda request: Reply("Hi", input_tokens=100, output_tokens=10, raw_usage=raw_usage)
    client.beta.messages.create(model=CLAUDE, messages=HELLO, max_tokens=500)
    call = fake_tracker.get_step()["call"]
    assert call["usage"] == {"input_tokens": 200, "output_tokens": 20}
    assert call["context"]["speed"] == "fast"


@parametrize_stream
def test_advisor_iteration_is_a_separate_call_at_its_own_rates(fake_tracker, provider, client, sum_cost_usd, stream):
    advisor_iteration = {
        "type": "advisor_message",
        "model": "claude-opus-4-5",
        "input_tokens": 5000,
        "output_tokens": 2000,
    }
    provider.script = lambda request: Reply(
        "Hi", input_tokens=100, output_tokens=10, raw_usage={"iterations": [advisor_iteration]}
    )
    with runtab.run("bot", budget_usd=1) as run:
        list(call_messages(client, stream))
    advisor_step, main_step = fake_tracker.get_steps("model")
    assert advisor_step["parent_id"] == main_step["parent_id"]
    assert sum_cost_usd(advisor_step) == Decimal("0.075")
    assert run.remaining.usd == 1 - sum_cost_usd(advisor_step, main_step)


@parametrize_stream
def test_provider_searches_are_recorded_with_their_fee(fake_tracker, provider, client, sum_cost_usd, estimates, stream):
    provider.script = lambda request: Reply("Found.", web_searches=2)
    list(call_messages(client, stream, tools=[{"type": "web_search_20250305", "name": "web_search", "max_uses": 3}]))
    step = fake_tracker.get_step()
    assert step["attributes"] == {"provider_tools": ["web_search", "web_search"]}
    assert step["output"] == [{"role": "assistant", "content": "Found."}]
    assert sum_cost_usd(step) == provider.bill_usd > Decimal("0.02")
    assert estimates[0].extra_usage == {"web_searches": 3}


def test_helpers_and_raw_responses_are_recorded(fake_tracker, provider, client, sum_cost_usd):
    provider.script = lambda request: "Hello there"
    options = {"model": CLAUDE, "messages": HELLO, "max_tokens": 500}
    with client.messages.stream(**options) as stream:
        assert "".join(stream.text_stream) == "Hello there"
    assert client.messages.with_raw_response.create(**options).parse().content[0].text == "Hello there"
    with client.messages.with_streaming_response.create(**options) as response:
        assert response.parse().content[0].text == "Hello there"
    assert client.messages.parse(**options).content[0].text == "Hello there"
    steps = fake_tracker.get_steps()
    assert len(steps) == 4
    assert sum_cost_usd(*steps) == provider.bill_usd


def test_library_objects_in_the_history_are_parsed(fake_tracker, provider, client):
    provider.script = lambda request: (
        "Done" if request.tool_results else Reply("Wait.", [ToolCall("add", {"a": 1}, "t1")])
    )
    first = call_messages(client, system="Be brief.")
    result = {"type": "tool_result", "tool_use_id": "t1", "content": [{"type": "text", "text": "2"}]}
    history = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    call_messages(client, system="Be brief.", messages=history)
    second = fake_tracker.get_steps("model")[1]
    assert second["attributes"] == {"earlier_messages": 2}
    assert second["input"] == [
        {"role": "assistant", "content": "Wait.", "tool_calls": [{"id": "t1", "name": "add", "arguments": '{"a":1}'}]},
        {"role": "tool", "content": "2", "tool_call_id": "t1"},
    ]


def test_bedrock_step_keeps_the_regional_model_id(fake_tracker, provider):
    provider.script = lambda request: Reply("Hi", model="claude-sonnet-4-5-20250929")
    call_messages(create_bedrock_client(provider.url), model=BEDROCK_CLAUDE)
    assert fake_tracker.get_step()["call"]["model"] == BEDROCK_CLAUDE


def test_token_count_request_is_not_recorded(fake_tracker):
    client = create_mocked_client(create_anthropic_client, json={"input_tokens": 1})
    client.messages.count_tokens(model=CLAUDE, messages=HELLO)
    assert fake_tracker.get_steps() == []
