import io
import wave
from decimal import Decimal

import pytest

import runtab
from runtab.core.pricing.price_list import PriceList
from runtab.core.providers import openai_images
from runtab.testing import Reply
from tests.support.providers import create_mocked_client, create_openai_client

PNG = ("cat.png", b"\x89PNG\r\n\r\n--not a boundary")
QUESTIONS = [{"type": "predicate", "name": "is_spam", "instructions": "Is it spam?"}]


def build_wav(seconds):
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as audio:
        audio.setparams((1, 1, 8000, 0, "NONE", ""))
        audio.writeframes(bytes(8000 * seconds))
    return "speech.wav", buffer.getvalue()


def generate_image(client, **options):
    return client.images.generate(**{"model": "gpt-image-1", "prompt": "A cat", "quality": "low"} | options)


def edit_image(client, **options):
    return client.images.edit(model="gpt-image-1.5", prompt="Add a hat", image=PNG, quality="low", **options)


def create_speech(client, model="tts-1", **options):
    return client.audio.speech.create(model=model, voice="alloy", input="Grüße! " * 100, **options)


def transcribe(client, model="whisper-1", **options):
    return client.audio.transcriptions.create(model=model, file=build_wav(30), **options)


CALLS = {
    "images": lambda client: generate_image(client, n=2, background="transparent"),
    "images-stream": lambda client: list(generate_image(client, stream=True)),
    "edit": lambda client: edit_image(client, n=2),
    "edit-stream": lambda client: list(edit_image(client, stream=True)),
    "speech": create_speech,
    "speech-stream": lambda client: create_speech(client, "gpt-4o-mini-tts", stream_format="sse"),
    "transcription": lambda client: transcribe(client, stream=False),
    "transcription-text": lambda client: transcribe(client, response_format="text"),
    "transcription-tokens": lambda client: transcribe(client, "gpt-4o-transcribe"),
    "transcription-stream": lambda client: list(transcribe(client, "gpt-4o-transcribe", stream=True)),
    "decision": lambda client: client.decisions.create(model="gpt-6-luna", input="Buy! " * 9000, questions=QUESTIONS),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_calls_are_priced_exactly_and_stop_within_the_limit(fake_tracker, provider, sum_cost_usd, call):
    # These are held at the model's maximum output, which the cost of 12 short replies would not cover.
    if call in (CALLS["speech-stream"], CALLS["transcription-tokens"], CALLS["transcription-stream"]):
        provider.script = lambda _: Reply("Hello there.", output_tokens=2000)
    client = create_openai_client(provider.url)
    call(client)
    step = fake_tracker.get_step("model")
    call_cost_usd = provider.bill_usd
    assert sum_cost_usd(step) == call_cost_usd > 0
    assert step["status"] == "ok"
    assert not step["call"].get("estimated")
    assert not PriceList().calculate_price(step["call"], step["start_us"]).missing

    limit_usd = call_cost_usd * 12
    with pytest.raises(runtab.BudgetExceeded, match="cannot cover"), runtab.run("bot", budget_usd=limit_usd):  # noqa: PT012
        for _ in range(13):
            call(client)
    assert 0 < provider.bill_usd - call_cost_usd <= limit_usd


@pytest.mark.parametrize(
    ("options", "billed_tokens"),
    [
        ({"model": "gpt-image-1", "quality": "high", "size": "1024x1536"}, 6240),
        ({"model": "gpt-image-1-mini", "quality": "low"}, 812),
        ({"model": "gpt-image-2", "quality": "high", "size": "1024x1024"}, 7024),
        ({"model": "gpt-image-2", "quality": "medium", "size": "1248x1248"}, 2050),
        ({"model": "gpt-image-2.5-flare", "quality": "auto", "size": "auto"}, 23_719),
        ({"model": "gpt-image-2.6-flare", "quality": "low", "size": "1024x1024"}, 823),
        ({"model": "gpt-image-2.6-flare", "quality": "low", "size": "1024x1024", "output_format": "gif"}, 9 * 823),
    ],
)
def test_image_is_held_for_at_least_the_most_that_it_can_bill(options, billed_tokens):
    request = openai_images.parse_request({"prompt": "A cat", **options})
    assert billed_tokens <= request.max_usage["output_image_tokens"] < 1.3 * billed_tokens


def test_short_speech_is_held_at_the_models_maximum(provider):
    with runtab.run("bot", budget_usd="0.1"), pytest.raises(runtab.BudgetExceeded, match=r"16,384 output .* No cap"):
        create_speech(create_openai_client(provider.url), "gpt-4o-mini-tts")


async def test_async_binary_response_is_unchanged_and_recorded(fake_tracker, provider, sum_cost_usd):
    response = await create_speech(create_openai_client(provider.url, asynchronous=True))
    assert response.content == bytes(range(256)) * 400
    assert sum_cost_usd(fake_tracker.get_step()) == Decimal("0.0105")


@pytest.mark.parametrize("response_format", ["json", "text"])
def test_transcript_is_the_output_of_its_step(fake_tracker, provider, response_format):
    provider.script = lambda request: "Hello there."
    transcribe(create_openai_client(provider.url), response_format=response_format)
    assert fake_tracker.get_step()["output"] == [{"role": "assistant", "content": "Hello there."}]


@pytest.mark.parametrize(
    "call",
    [
        lambda client: create_speech(client, "gpt-4o-mini-tts"),
        lambda client: transcribe(client, "gpt-4o-transcribe"),
        generate_image,
    ],
    ids=["speech", "transcription", "images"],
)
def test_tokens_that_the_response_omits_are_estimated(fake_tracker, provider, sum_cost_usd, call):
    provider.script = lambda request: Reply("Hello there.", report_usage=False)
    call(create_openai_client(provider.url))
    step = fake_tracker.get_step()
    assert step["call"]["estimated"]
    assert provider.bill_usd <= sum_cost_usd(step) <= provider.bill_usd * 2


def test_audio_of_unknown_duration_is_held_at_the_lowest_bitrate(fake_tracker, estimates):
    client = create_mocked_client(create_openai_client, text="Hello there.")
    client.audio.transcriptions.create(model="whisper-1", file=("a.webm", b"\x1a" * 75_000), response_format="text")
    assert estimates[0].extra_usage["input_audio_seconds"] == 100
    assert fake_tracker.get_step()["call"]["estimated"]


def test_image_model_with_no_price_is_refused_unless_a_block_prices_it(fake_tracker, sum_cost_usd):
    client = create_mocked_client(create_openai_client, json={"created": 1, "data": [{"url": "https://example.org"}]})
    with pytest.raises(runtab.BudgetExceeded, match="dall-e-3 has no price"), runtab.run("bot", budget_usd=1):
        generate_image(client, model="dall-e-3")
    with runtab.run("bot", budget_usd=1), runtab.model_call("dall-e-3", max_cost_usd="0.04"):
        generate_image(client, model="dall-e-3")
    [step] = [step for step in fake_tracker.get_steps("model") if step["status"] == "ok"]
    assert sum_cost_usd(step) == Decimal("0.04")
