import gzip
import json
import pickle
from decimal import Decimal

import httpx
import httpx2
import openai
import pydantic
import pytest

from runtab.testing import Reply
from tests.support.providers import (
    GPT,
    HELLO,
    call_chat,
    call_responses,
    create_azure_client,
    create_mocked_client,
    create_openai_client,
    parametrize_async,
    parametrize_stream,
)

COUNTED_REPLY = Reply("An answer of a few tokens.", input_tokens=850, output_tokens=120)
USAGE = {"input_tokens": 850, "output_tokens": 120}


class City(pydantic.BaseModel):
    name: str


@pytest.fixture
def client(provider):
    provider.script = lambda request: COUNTED_REPLY
    return create_openai_client(provider.url)


def assert_counted(step):
    assert step["status"] == "ok"
    assert step["call"]["usage"] == USAGE
    assert not step["call"].get("estimated")


def build_chunk(text=None, finish_reason=None, **fields):
    choices = [{"index": 0, "delta": {"content": text}, "finish_reason": finish_reason}]
    return {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": GPT, "choices": choices} | fields


def encode_events(*events, newline="\n"):
    return "".join(f"data: {json.dumps(event)}{newline * 2}" for event in events).encode()


USAGE_CHUNK = build_chunk(choices=[], usage={"prompt_tokens": 850, "completion_tokens": 120})


@parametrize_stream
@pytest.mark.parametrize(
    ("reported", "stated"),
    [
        ({"cost": 0.04}, "0.04"),
        ({"cost": 0}, "0"),
        ({"cost": 0.002, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.04}}, "0.042"),
        ({"cost": {"total_cost": 1.5e-05}}, "0.000015"),
        ({"cost": -1}, None),
        ({"cost": float("nan")}, None),
    ],
)
def test_stated_charge_is_recorded(fake_tracker, provider, client, stream, reported, stated):
    provider.script = lambda request: Reply("Hi", raw_usage=reported)
    list(call_chat(client, stream))
    call = fake_tracker.get_step()["call"]
    assert call.get("cost_usd") == stated
    assert not call.get("estimated")


@pytest.mark.parametrize("call", [call_chat, call_responses])
@parametrize_stream
def test_response_tier_takes_precedence_over_request_tier(fake_tracker, provider, client, sum_cost_usd, call, stream):
    for tier in ("default", "flex", "priority"):
        provider.script = lambda request, tier=tier: Reply("Hi", input_tokens=1000, service_tier=tier)
        list(call(client, stream, model="gpt-5", service_tier="priority"))
    costs = [sum_cost_usd(step) for step in fake_tracker.get_steps()]
    assert costs == [exchange.cost_usd for exchange in provider.calls]
    assert costs[1] < costs[0] < costs[2]


def test_deployment_is_priced_as_the_response_model(fake_tracker, provider, sum_cost_usd):
    provider.script = lambda request: Reply("Hi", model=GPT)
    call_chat(create_azure_client(provider.url), model="team-chat")
    step = fake_tracker.get_step()
    assert step["call"]["request_model"] == "team-chat"
    assert step["call"]["model"] == GPT
    assert sum_cost_usd(step) == provider.bill_usd > 0


@pytest.mark.parametrize(
    ("url", "provider_id"),
    [
        ("https://api.openai.com", "openai"),
        ("https://openrouter.ai/api", "openrouter"),
        ("https://api.deepseek.com", "deepseek"),
        ("https://mine.openai.azure.com/openai", "azure"),
        ("https://gateway.example", "openai"),
    ],
)
def test_base_url_determines_the_provider(fake_tracker, url, provider_id):
    call_chat(create_mocked_client(create_openai_client, url, json={"choices": []}))
    assert fake_tracker.get_step()["call"]["provider"] == provider_id


@pytest.mark.parametrize("options", [{}, {"stream_options": {"include_obfuscation": False}}, {"stream_options": None}])
def test_usage_option_is_added_invisibly_and_nothing_else_changes(fake_tracker, provider, client, options):
    chunks = list(call_chat(client, True, seed=2**70, **options))
    assert all(chunk.choices and not chunk.usage for chunk in chunks)
    assert_counted(fake_tracker.get_step())
    stream_options = (options.get("stream_options") or {}) | {"include_usage": True}
    expected_body = {"model": GPT, "messages": HELLO, "stream": True, "seed": 2**70, "stream_options": stream_options}
    assert provider.calls[0].request.body == expected_body


def test_caller_that_requests_usage_receives_it(fake_tracker, client):
    assert list(call_chat(client, True, stream_options={"include_usage": True}))[-1].usage.prompt_tokens == 850
    assert_counted(fake_tracker.get_step())


@parametrize_async
async def test_usage_option_is_not_sent_again_to_a_server_that_rejects_it(fake_tracker, provider, asynchronous):
    provider.script = lambda request: Reply(status=400) if "stream_options" in request.body else "Hello there"
    client = create_openai_client(provider.url, asynchronous)
    for _ in range(2):
        chunks = (
            [chunk async for chunk in await call_chat(client, True)] if asynchronous else list(call_chat(client, True))
        )
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Hello there"
    assert [call.reply.status for call in provider.calls] == [400, 200, 200]
    steps = fake_tracker.get_steps()
    assert [step["status"] for step in steps] == ["ok", "ok"]
    assert [step["call"]["estimated"] for step in steps] == [True, True]


def test_invalid_request_does_not_disable_the_usage_option(fake_tracker, provider, client):
    provider.script = lambda request: Reply("Too long.", status=400)
    with pytest.raises(openai.BadRequestError, match="Too long"):
        call_chat(client, True)
    provider.script = lambda request: COUNTED_REPLY
    list(call_chat(client, True))
    rejected_step, successful_step = fake_tracker.get_steps()
    assert rejected_step["error_type"] == "HTTP 400"
    assert rejected_step["call"]["cost_usd"] == "0"
    assert_counted(successful_step)


@pytest.mark.parametrize("encoding", ["bytewise", "crlf", "gzip", "buffered", "unterminated"])
def test_stream_is_parsed_in_any_transfer_encoding(fake_tracker, encoding):
    body = encode_events(
        build_chunk("Grüß"), build_chunk("e", "stop"), USAGE_CHUNK, newline="\r\n" if encoding == "crlf" else "\n"
    )
    body = {"gzip": gzip.compress(body), "unterminated": body.rstrip()}.get(encoding, body)
    headers = {"content-encoding": "gzip"} if encoding == "gzip" else {}
    content = body if encoding == "buffered" else (bytes([byte]) for byte in body)
    client = create_mocked_client(create_openai_client, headers=headers, content=content)
    assert [chunk.choices[0].delta.content for chunk in call_chat(client, True)] == ["Grüß", "e"]
    step = fake_tracker.get_step()
    assert_counted(step)
    assert step["output"] == [{"role": "assistant", "content": "Grüße"}]


def test_error_event_fails_the_step(fake_tracker):
    events = [
        encode_events(build_chunk("Hi")),
        encode_events({"error": {"type": "overloaded", "message": "Try later."}}),
    ]
    with pytest.raises(openai.APIError, match="Try later"):
        list(
            call_chat(
                create_mocked_client(create_openai_client, content=iter(events)),
                True,
            )
        )
    step = fake_tracker.get_step()
    assert step["status"] == "error"
    assert step["error_type"] == "overloaded"
    assert step["call"]["estimated"] is True


@pytest.mark.parametrize("ending", [b"data: [DONE]\n\n", b""])
def test_stream_left_at_finish_reason_is_charged_exactly(fake_tracker, ending):
    events = [
        encode_events(build_chunk("Hi")),
        encode_events(build_chunk(None, "stop")),
        encode_events(USAGE_CHUNK),
        ending,
    ]
    stream = call_chat(create_mocked_client(create_openai_client, content=iter(events)), True)
    assert [next(stream).choices[0].finish_reason for _ in range(2)] == [None, "stop"]
    assert_counted(fake_tracker.get_step())
    assert list(stream) == []


@parametrize_async
async def test_last_chunk_is_delivered_when_the_stream_breaks_before_usage(fake_tracker, asynchronous):
    class BrokenStream(httpx2.SyncByteStream, httpx2.AsyncByteStream):
        def __iter__(self):
            yield encode_events(build_chunk("Hi", "stop"))
            raise httpx2.ReadError("reset")

        async def __aiter__(self):
            for chunk in self:
                yield chunk

    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, stream=BrokenStream()))
    http = (httpx2.AsyncClient if asynchronous else httpx2.Client)(transport=transport, trust_env=False)
    stream = call_chat(create_openai_client("http://127.0.0.1:9", asynchronous, http_client=http), True)
    stream = await stream if asynchronous else stream
    assert (await anext(stream) if asynchronous else next(stream)).choices[0].delta.content == "Hi"
    with pytest.raises((httpx2.ReadError, openai.APIConnectionError)):
        await anext(stream) if asynchronous else next(stream)
    assert fake_tracker.get_step()["call"]["estimated"]


@pytest.mark.parametrize(
    "first", [build_chunk(choices=[{"index": 1, "delta": {"content": "Hi"}}]), build_chunk("Hi", "stop")]
)
def test_stream_that_continues_after_finish_reason_is_not_buffered(fake_tracker, first):
    last_frame = encode_events(first)
    events = iter([encode_events(first), encode_events(build_chunk("Hi", "stop")), last_frame])
    with call_chat(create_mocked_client(create_openai_client, content=events), True) as stream:
        next(stream)
        next(stream)
        assert next(events) == last_frame


def test_open_responses_stream_is_recorded_at_its_last_event(fake_tracker, client):
    stream = call_responses(client, True)
    while next(stream).type != "response.completed":
        pass
    assert_counted(fake_tracker.get_step())


def test_running_count_is_not_treated_as_final(fake_tracker):
    events = [
        encode_events(build_chunk("word", usage={"prompt_tokens": 850, "completion_tokens": n})) for n in range(1, 9)
    ]
    with call_chat(create_mocked_client(create_openai_client, content=iter(events)), True) as stream:
        next(stream)
        next(stream)
    call = fake_tracker.get_step()["call"]
    assert call["usage"] == {"input_tokens": 850, "output_tokens": 2}
    assert call["estimated"] is True


def test_raw_responses_are_recorded(fake_tracker, client):
    raw = client.chat.completions.with_raw_response.create(model=GPT, messages=HELLO)
    assert raw.headers["content-type"] == "application/json"
    assert raw.parse().choices[0].message.content == COUNTED_REPLY.text
    raw = client.chat.completions.with_raw_response.create(model=GPT, messages=HELLO, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in raw.parse()) == COUNTED_REPLY.text
    with client.chat.completions.with_streaming_response.create(model=GPT, messages=HELLO) as response:
        assert response.json()["usage"]["prompt_tokens"] == 850
    assert pickle.loads(pickle.dumps(response.http_response)).json() == response.json()
    with client.chat.completions.with_streaming_response.create(model=GPT, messages=HELLO, stream=True) as response:
        assert "prompt_tokens" not in "".join(response.iter_lines())
    with client.chat.completions.with_streaming_response.create(model=GPT, messages=HELLO, stream=True) as response:
        assert b"".join(response.http_response.iter_raw()).endswith(b"[DONE]\n\n")
    steps = fake_tracker.get_steps()
    assert len(steps) == 5
    for step in steps:
        assert_counted(step)


async def test_async_raw_responses_and_helpers_are_recorded(fake_tracker, provider, client):
    client = create_openai_client(provider.url, asynchronous=True)
    async with client.responses.with_streaming_response.create(model=GPT, input="Hello") as response:
        assert (await response.parse()).output_text == COUNTED_REPLY.text
    async with client.chat.completions.stream(model=GPT, messages=HELLO) as stream:
        assert (await stream.get_final_completion()).choices[0].message.content == COUNTED_REPLY.text
    steps = fake_tracker.get_steps()
    assert len(steps) == 2
    for step in steps:
        assert_counted(step)


def test_stream_and_parse_helpers_are_recorded(fake_tracker, provider, client):
    provider.script = lambda request: Reply('{"name": "Oslo"}', input_tokens=850, output_tokens=120)
    oslo = City(name="Oslo")
    assert (
        client.chat.completions.parse(model=GPT, messages=HELLO, response_format=City).choices[0].message.parsed == oslo
    )
    assert client.responses.parse(model=GPT, input="Hello", text_format=City).output_parsed == oslo
    with client.chat.completions.stream(model=GPT, messages=HELLO, response_format=City) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == oslo
    with client.responses.stream(model=GPT, input="Hello", text_format=City) as stream:
        assert stream.get_final_response().output_parsed == oslo
    steps = fake_tracker.get_steps()
    assert len(steps) == 4
    for step in steps:
        assert_counted(step)


def test_response_that_fails_validation_is_still_charged(fake_tracker, client):
    with pytest.raises(pydantic.ValidationError):
        client.chat.completions.parse(model=GPT, messages=HELLO, response_format=City)
    assert_counted(fake_tracker.get_step())


def test_client_on_legacy_httpx_is_recorded(fake_tracker, provider, client):
    client = create_openai_client(provider.url, http_client=httpx.Client(verify=False, trust_env=False))
    assert all(chunk.choices for chunk in call_chat(client, True))
    assert_counted(fake_tracker.get_step())


@pytest.mark.parametrize("inputs", ["Hello", ["a", "b"], [1, 2, 3], [[1, 2], [3]]])
def test_embeddings_are_priced_with_no_output_hold(fake_tracker, provider, client, sum_cost_usd, estimates, inputs):
    client.embeddings.create(model="text-embedding-3-small", input=inputs)
    assert sum_cost_usd(fake_tracker.get_step()) == provider.bill_usd == Decimal("0.000017")
    assert estimates[0].max_output_tokens == 0


def test_legacy_completions_hold_covers_every_prompt_and_choice(fake_tracker, estimates):
    body = {"choices": [{"text": "there"}], "usage": {"prompt_tokens": 850, "completion_tokens": 120}}
    client = create_mocked_client(create_openai_client, json=body)
    client.completions.create(model="gpt-3.5-turbo-instruct", prompt=["Hello", "Hi"], max_tokens=10, n=3)
    step = fake_tracker.get_step()
    assert_counted(step)
    assert step["output"][0]["content"] == "there"
    assert estimates[0].max_output_tokens == 60


@parametrize_stream
def test_provider_searches_are_recorded_with_their_fee(fake_tracker, provider, client, sum_cost_usd, estimates, stream):
    provider.script = lambda request: Reply("Found.", web_searches=2)
    list(call_responses(client, stream, model="gpt-5", tools=[{"type": "web_search"}], max_tool_calls=3))
    step = fake_tracker.get_step()
    assert step["attributes"] == {"provider_tools": ["web_search", "web_search"]}
    assert sum_cost_usd(step) == provider.bill_usd > Decimal("0.02")
    assert estimates[0].extra_usage["web_searches"] == 3


def test_file_searches_are_charged_and_opened_pages_are_free(fake_tracker, sum_cost_usd):
    output = [
        {"type": "file_search_call"},
        {"type": "code_interpreter_call"},
        {"type": "web_search_call", "action": {"type": "open_page"}},
    ]
    body = {"output": output, "usage": {"input_tokens": 1000, "output_tokens": 0}}
    call_responses(create_mocked_client(create_openai_client, json=body), model="gpt-5")
    step = fake_tracker.get_step()
    assert step["attributes"]["provider_tools"] == ["file_search", "code_interpreter", "web_search"]
    assert sum_cost_usd(step) == Decimal("0.00125") + Decimal("0.0025")


def test_free_endpoints_are_not_recorded(fake_tracker):
    client = create_mocked_client(create_openai_client, json={"data": [], "input_tokens": 1})
    client.models.list()
    client.chat.completions.list()
    client.responses.input_tokens.count(input="Hello")
    assert fake_tracker.get_steps() == []
