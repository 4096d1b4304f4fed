import json
import threading
from base64 import b64encode
from decimal import Decimal

import pytest
from google import genai
from websockets.sync.client import connect
from websockets.sync.server import serve

import runtab
from runtab.core.pricing.price_list import PriceList
from runtab.core.providers.gemini_live import GeminiLiveProtocol
from runtab.testing import Provider, Reply
from tests.support.providers import GPT, create_openai_client
from tests.support.tls import create_tls_context

REALTIME = "gpt-realtime"
LIVE = "gemini-3.8-live"
SPEECH = bytes([1]) * 48_000
SILENCE = bytes(480)


def receive_until(connection, *event_types):
    return next(event for event in connection if event.type in event_types)


def ask_responses(connection, **options):
    connection.response.create(**{"model": GPT, "input": "Hello"} | options)
    return receive_until(connection, "response.completed", "response.incomplete", "error")


def speak(connection):
    for audio in (SPEECH, SPEECH, SILENCE):
        connection.input_audio_buffer.append(audio=b64encode(audio).decode())
    return receive_until(connection, "response.done")


def repeat_until_rejected(call):
    with pytest.raises(runtab.BudgetExceeded):  # noqa: PT012
        for _ in range(50):
            call()


def assert_steps_match_bill(steps, provider, sum_cost_usd):
    steps = [step for step in steps if "call" in step]
    assert len(steps) == len(provider.calls)
    assert sum_cost_usd(*steps) == provider.bill_usd > 0
    for step in steps:
        assert not step["call"].get("estimated")
        assert not PriceList().calculate_price(step["call"], step["start_us"]).missing


@pytest.fixture
def client(provider):
    return create_openai_client(provider.url)


@pytest.mark.parametrize("cap", [1000, None], ids=["capped", "uncapped"])
def test_responses_are_recorded_and_stop_within_the_limit(fake_tracker, provider, client, sum_cost_usd, cap):
    provider.script = lambda request: Reply("Hi", output_tokens=1000)
    with runtab.run("bot", budget_usd="0.055"), client.responses.connect() as connection:
        repeat_until_rejected(lambda: ask_responses(connection, max_output_tokens=cap))
    steps = fake_tracker.get_steps("model")
    assert_steps_match_bill(steps, provider, sum_cost_usd)
    assert Decimal("0.04") < provider.bill_usd <= Decimal("0.055")
    assert steps[0]["agent"] == "bot"
    assert steps[0]["output"] == [{"role": "assistant", "content": "Hi"}]
    assert steps[-1]["status"] == "stopped"


def test_response_that_the_cap_truncated_raises_in_place_of_its_last_event(fake_tracker, provider, client):
    provider.script = lambda request: Reply("Hi", output_tokens=16_000)
    with runtab.run("bot", budget_usd="0.01"), client.responses.connect() as connection:
        connection.response.create(model=GPT, input="Hello")
        with pytest.raises(runtab.BudgetExceeded):
            receive_until(connection, "response.completed", "response.incomplete")
    assert 0 < provider.bill_usd <= Decimal("0.01")


async def test_pipelined_requests_in_several_lanes_are_each_a_step(fake_tracker, provider, sum_cost_usd):
    provider.script = lambda request: Reply(request.messages[0].text, status=400 if "b" in request.messages[0] else 200)
    async with create_openai_client(provider.url, asynchronous=True).responses.connect() as connection:
        for text, stream_id in (("a", "left"), ("b", "right"), ("c", "left")):
            await connection.send({"type": "response.create", "model": GPT, "input": text, "stream_id": stream_id})
        completed_count = 0
        while completed_count < 2:
            completed_count += (await connection.recv()).type == "response.completed"
    steps = fake_tracker.get_steps("model")
    assert {step["input"][0]["content"]: step["status"] for step in steps} == {"a": "ok", "b": "error", "c": "ok"}
    assert sum_cost_usd(*steps) == provider.bill_usd


def test_connection_closed_during_a_response_is_charged_an_estimate(fake_tracker, provider, client, sum_cost_usd):
    provider.script = lambda request: Reply("Hello there", reset_after=4)
    with runtab.run("bot", budget_usd=1), client.responses.connect() as connection:
        connection.response.create(model=GPT, input="Hello", max_output_tokens=100)
        receive_until(connection, "response.output_text.delta")
    step = fake_tracker.get_step("model")
    assert step["status"] == "cancelled"
    assert step["call"]["estimated"]
    assert sum_cost_usd(step) >= provider.bill_usd


async def test_agents_library_over_a_websocket_is_recorded_and_stopped(fake_tracker, provider, sum_cost_usd):
    import agents

    openai_client = create_openai_client(provider.url, asynchronous=True)
    model_provider = agents.OpenAIProvider(openai_client=openai_client, use_responses_websocket=True)
    config = agents.RunConfig(model_provider=model_provider, tracing_disabled=True)
    agent = agents.Agent(name="bot", model=GPT, model_settings=agents.ModelSettings(max_tokens=1000))
    provider.script = lambda request: Reply("Hi", output_tokens=1000)
    with pytest.raises(runtab.BudgetExceeded), runtab.run("bot", budget_usd="0.035"):  # noqa: PT012
        for _ in range(10):
            await agents.Runner.run(agent, "Hello", run_config=config)
    await model_provider.aclose()
    assert_steps_match_bill(fake_tracker.get_steps("model"), provider, sum_cost_usd)
    assert len(provider.calls) == 3


def test_realtime_text_responses_are_recorded_and_stopped(fake_tracker, provider, client, sum_cost_usd):
    def ask():
        content = [{"type": "input_text", "text": "Hello"}]
        connection.conversation.item.create(item={"type": "message", "role": "user", "content": content})
        connection.response.create()
        receive_until(connection, "response.done")

    provider.script = lambda request: Reply("Hi", output_tokens=500)
    with runtab.run("bot", budget_usd="0.05"), client.realtime.connect(model=REALTIME) as connection:
        connection.session.update(session={"type": "realtime", "output_modalities": ["text"], "max_output_tokens": 500})
        repeat_until_rejected(ask)
    steps = fake_tracker.get_steps("model")
    assert_steps_match_bill(steps, provider, sum_cost_usd)
    assert Decimal("0.03") < provider.bill_usd <= Decimal("0.05")
    assert steps[0]["input"] == [{"role": "user", "content": "Hello"}]


def test_responses_that_speech_starts_are_held_before_the_audio_is_sent(fake_tracker, provider, client, sum_cost_usd):
    provider.script = lambda request: Reply("Hi", output_tokens=4096)
    with runtab.run("bot", budget_usd=1), client.realtime.connect(model=REALTIME) as connection:
        audio_settings = {"input": {"transcription": {"model": "whisper-1"}}}
        connection.session.update(session={"type": "realtime", "audio": audio_settings})
        repeat_until_rejected(lambda: speak(connection))
    assert_steps_match_bill(fake_tracker.get_steps("model"), provider, sum_cost_usd)
    assert [call.model for call in provider.calls] == ["whisper-1", REALTIME] * 3
    assert provider.bill_usd <= 1


def test_hold_for_audio_that_starts_no_response_is_released(fake_tracker, client):
    with runtab.run("bot", budget_usd=1):
        with client.realtime.connect(model=REALTIME) as connection:
            for _ in range(3):  # each is more than one hold allows for
                connection.input_audio_buffer.append(audio=b64encode(SILENCE * 11_000).decode())
                assert runtab.current_run().remaining.usd < 1
        assert runtab.current_run().remaining.usd == 1
    assert fake_tracker.get_steps("model") == []


def test_response_with_no_request_is_recorded_and_charged(fake_tracker, provider, client, sum_cost_usd):
    with runtab.run("bot", budget_usd=1), client.realtime.connect(model=REALTIME) as connection:
        # Sent in fragments, which the integration does not read.
        connection._connection.send(['{"type": ', '"response.create"}'])
        receive_until(connection, "response.done")
        assert runtab.current_run().remaining.usd == 1 - provider.bill_usd
    assert_steps_match_bill(fake_tracker.get_steps("model"), provider, sum_cost_usd)


@pytest.mark.parametrize("input_kind", ["text", "audio"])
async def test_gemini_live_turns_are_recorded_and_stopped(
    fake_tracker, sum_cost_usd, tmp_path, monkeypatch, input_kind
):
    async def converse(session):
        for _ in range(50):
            if input_kind == "text":
                await session.send_client_content(turns={"role": "user", "parts": [{"text": "Hello"}]})
            else:
                for audio in (SPEECH, SILENCE):
                    await session.send_realtime_input(audio={"data": audio, "mime_type": "audio/pcm;rate=16000"})
            async for _ in session.receive():
                pass

    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "tls.pem"))
    tls_context = create_tls_context(tmp_path / "tls.pem")
    with Provider(lambda request: Reply("Hi", output_tokens=1000), tls_context=tls_context) as provider:
        client = genai.Client(api_key="k", vertexai=False, http_options={"base_url": provider.url})
        config = {"response_modalities": ["AUDIO"], "max_output_tokens": 1000}
        with pytest.raises(runtab.BudgetExceeded), runtab.run("bot", budget_usd="0.06"):
            async with client.aio.live.connect(model=LIVE, config=config) as session:
                await converse(session)
    steps = fake_tracker.get_steps("model")
    assert_steps_match_bill(steps, provider, sum_cost_usd)
    assert Decimal("0.03") < provider.bill_usd <= Decimal("0.06")
    assert steps[0]["output"] == [{"role": "assistant", "content": "Hi"}]


@pytest.mark.parametrize(
    ("setup", "sample_rate", "min_input_tokens"),
    [({}, 16_000, 3200), ({}, 8000, 6400), ({"sessionResumption": {"handle": "earlier"}}, 16_000, 131_072)],
)
def test_uncapped_live_turn_is_held_at_its_largest_input_and_output(setup, sample_rate, min_input_tokens):
    protocol = GeminiLiveProtocol()
    protocol.plan_turns({"setup": {"model": "models/gemini-3.8-live", **setup}})
    audio = {"data": "A" * 4_266_668, "mimeType": f"audio/pcm;rate={sample_rate}"}
    [turn] = protocol.plan_turns({"realtimeInput": {"audio": audio}})
    usage = turn.endpoint.parse_request({}).max_usage
    assert usage["output_audio_tokens"] == 65_536
    assert min_input_tokens <= usage["input_audio_tokens"] < min_input_tokens + 6000


def test_disabled_integration_records_nothing(unattached_fake_tracker, provider):
    unattached_fake_tracker.init(disabled_integrations=["websockets"])
    with connect(f"ws{provider.url.removeprefix('http')}/v1/responses", proxy=None) as connection:
        connection.send(json.dumps({"type": "response.create", "model": GPT, "input": "Hello"}))
        assert json.loads(connection.recv())["type"] == "response.created"
    assert unattached_fake_tracker.get_steps() == []


def test_unknown_protocol_is_one_unpriced_step_if_its_client_is_a_providers(fake_tracker, echo_url):
    for user_agent in ("OpenAI/Python 3", "Another client"):
        with connect(f"{echo_url}/v1/live/sessions", user_agent_header=user_agent, proxy=None) as connection:
            for message in ("{}", b"\xff"):
                connection.send(message)
                assert connection.recv() == message
    step = fake_tracker.get_step()
    assert step["name"] == "WebSocket /v1/live/sessions"
    assert step["status"] == "ok"
    assert PriceList().calculate_price(step["call"], step["start_us"]).source == "unpriced"

    connection = connect(f"{echo_url}/v1/live/sessions", user_agent_header="OpenAI/Python 3", proxy=None)
    with runtab.run("bot", budget_usd=1), connection as websocket, pytest.raises(runtab.BudgetExceeded, match="read"):
        websocket.send("{}")


@pytest.fixture
def echo_url():
    def echo(connection):
        for message in connection:
            connection.send(message)

    with serve(echo, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
