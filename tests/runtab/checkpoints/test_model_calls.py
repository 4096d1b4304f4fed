"""Which model calls are replayed, and what their callers receive."""

import asyncio
import gzip
import io
import json
import wave
from decimal import Decimal

import anthropic
import boto3
import openai
import pytest
from google import genai

import runtab
from runtab.testing import Reply
from tests.support.checkpoints import run_two_attempts, run_unfinished_attempt

MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def client(provider):
    with openai.OpenAI(max_retries=0) as openai_client:
        yield openai_client


def ask(client, prompt="Hi", **options):
    messages = [{"role": "user", "content": prompt}]
    response = client.chat.completions.create(model="gpt-4o", messages=messages, max_tokens=1000, **options)
    return response.choices[0].message.content


def test_each_library_gets_its_responses_and_streams_again(provider, client):
    with wave.open(audio := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(1600))
    claude = anthropic.Anthropic()
    gemini = genai.Client()
    bedrock = boto3.client("bedrock-runtime")
    bedrock_request = {"modelId": "amazon.nova-pro-v1:0", "messages": [{"role": "user", "content": [{"text": "Hi"}]}]}
    gemini_request = {"model": "gemini-2.5-pro", "contents": "Hi"}

    async def stream_with_aiohttp():
        async with genai.Client().aio as session:
            return [chunk.text async for chunk in await session.models.generate_content_stream(**gemini_request)]

    def call_every_library():
        with claude.messages.stream(model="claude-sonnet-4-6", max_tokens=1000, messages=MESSAGES) as stream:
            message = stream.get_final_message()
        return [
            message,
            list(client.chat.completions.create(model="gpt-4o", messages=MESSAGES, stream=True)),
            list(client.responses.create(model="gpt-4o", input="Hi", stream=True)),
            client.embeddings.create(model="text-embedding-3-small", input="Hi"),
            client.audio.speech.create(model="tts-1", voice="alloy", input="Hi").content,
            client.audio.transcriptions.create(model="gpt-4o-transcribe", file=("a.wav", audio.getvalue())),
            [chunk.text for chunk in gemini.models.generate_content_stream(**gemini_request)],
            asyncio.run(stream_with_aiohttp()),
            bedrock.converse(**bedrock_request)["output"],
            list(bedrock.converse_stream(**bedrock_request)["stream"]),
        ]

    live_results, replayed_results = run_two_attempts(call_every_library)
    assert replayed_results == live_results
    assert len(provider.calls) == len(live_results)


def test_compressed_response_is_replayed_without_credentials(post, server, checkpoint_root):
    body = json.dumps({"choices": [{"message": {"content": "Hello"}}], "usage": {"prompt_tokens": 1}}).encode()
    headers = {"content-encoding": "gzip", "set-cookie": "session=secret-cookie"}
    server.respond = lambda request: (200, headers, gzip.compress(body))
    keys = iter(["secret-1", "secret-2"])

    def call_with_new_key():
        key = next(keys)
        request = json.dumps({"model": "gpt-4o", "messages": MESSAGES, "prompt_cache_key": key}).encode()
        return post(f"{server.url}/v1/chat/completions?key={key}", request, {"authorization": f"Bearer {key}"})

    assert run_two_attempts(call_with_new_key) == [body, body]
    assert len(server.requests) == 1
    [log_path] = checkpoint_root.glob("*/*")
    assert b"secret" not in log_path.read_bytes()


def test_unreadable_paid_endpoint_is_replayed_for_the_same_body(server, client):
    server.respond = lambda request: (200, {"content-type": "application/json"}, b'{"id": %d}' % len(server.requests))
    video_client = client.with_options(base_url=server.url)
    prompts = iter("abac")

    def create_two_videos():
        return [video_client.post("/videos", body={"prompt": next(prompts)}, cast_to=object)["id"] for _ in range(2)]

    assert run_two_attempts(create_two_videos) == [[1, 2], [1, 3]]


def test_multipart_request_is_identified_by_all_of_its_files(server, client):
    server.respond = lambda request: (
        200,
        {"content-type": "application/json"},
        b'{"created": %d}' % len(server.requests),
    )
    image_client = client.with_options(base_url=f"{server.url}/v1")

    def edit_images(first_image):
        images = [("first.png", first_image), ("second.png", b"second")]
        return image_client.images.edit(model="gpt-image-1", prompt="Merge them.", image=images).created

    with run_unfinished_attempt():
        assert edit_images(b"a") == 1
    with run_unfinished_attempt():
        assert [edit_images(b"b"), edit_images(b"a")] == [2, 1]


def test_repeats_keep_their_order_and_a_changed_request_runs_live(client):
    with run_unfinished_attempt():
        assert [ask(client), ask(client), ask(client, "Other")] == ["Answer 0.", "Answer 1.", "Answer 2."]
    with run_unfinished_attempt():
        assert ask(client, temperature=0) == "Answer 3."
        assert ask(client, extra_headers={"openai-beta": "b"}) == "Answer 4."
        with runtab.run("sub-agent"):
            assert ask(client) == "Answer 5."
        assert [ask(client, "Other"), ask(client), ask(client), ask(client)] == [f"Answer {n}." for n in (2, 0, 1, 6)]
    for options in ({"checkpoint": "job-43"}, {"name": "other-bot"}, {"user": "acme"}):
        with run_unfinished_attempt(**options):
            assert ask(client) != "Answer 0."


async def test_concurrent_tasks_get_their_own_answers_to_an_equal_request(provider):
    async def ask_twice(client, prompt, wait_for_turn):
        await client.responses.create(model="gpt-4o", input=prompt)
        await wait_for_turn()
        return (await client.responses.create(model="gpt-4o", input="Equal")).output_text

    async with openai.AsyncOpenAI() as client:
        with run_unfinished_attempt():
            second = asyncio.create_task(ask_twice(client, "b", lambda: asyncio.sleep(0)))
            live_answers = await asyncio.gather(ask_twice(client, "a", lambda: second), second)
        with run_unfinished_attempt():
            first = asyncio.create_task(ask_twice(client, "a", lambda: asyncio.sleep(0)))
            assert await asyncio.gather(first, ask_twice(client, "b", lambda: first)) == live_answers
    assert len(provider.calls) == 4


def test_failed_or_incomplete_call_is_tried_again(provider, client):
    replies = [Reply(status=500), Reply("Retried."), Reply("Cut off here.", reset_after=2), Reply("Left unread.")]
    provider.script = lambda request: replies.pop(0) if replies else Reply("Live.")

    def open_stream(prompt):
        return client.chat.completions.create(
            model="gpt-4o", messages=[{"role": "user", "content": prompt}], stream=True
        )

    with run_unfinished_attempt():
        assert ask(client.with_options(max_retries=1)) == "Retried."
        with pytest.raises(Exception, match=r"(?i)connection|reset|peer"):
            list(open_stream("cut"))
        open_stream("unread").close()
    with run_unfinished_attempt():
        assert ask(client) == "Retried."
        for prompt in ("cut", "unread"):
            assert "".join(chunk.choices[0].delta.content or "" for chunk in open_stream(prompt)) == "Live."


def test_attempts_share_one_run_and_one_limit_and_report_what_replay_saved(provider, client, fake_tracker):
    def run_agent(budget_usd):
        with runtab.run("bot", checkpoint="job-42", budget_usd=budget_usd):
            for index in range(4):
                with runtab.model_call("gpt-4o") as call:  # stands for the call inside it, and so bills nothing
                    ask(client, str(index))
                    call.record(input_tokens=1, output_tokens=1000)

    for _ in range(2):
        with pytest.raises(runtab.BudgetExceeded):
            run_agent("0.025")
        assert len(provider.calls) == 2
    run_agent("0.045")
    assert len(provider.calls) == 4

    steps = fake_tracker.get_steps()
    assert len({step["trace_id"] for step in steps}) == 1
    assert len([step for step in steps if "usage" in step.get("call", {})]) == 4
    reports = [step["checkpoint"] for step in steps if "checkpoint" in step]
    assert [report["attempt"] for report in reports if "attempt" in report] == [1, 2, 3]
    savings = [(report["replayed_calls"], Decimal(report["saved_usd"])) for report in reports if "saved_usd" in report]
    assert savings[-1] == (2, provider.bill_usd / 2)


@pytest.mark.parametrize("limit", [{"budget_tokens": 2500}, {"max_steps": 2}])
def test_replayed_calls_count_against_the_limits_of_a_sub_agent(provider, client, limit):
    for _ in range(2):
        with runtab.run("bot", checkpoint="job-42"), pytest.raises(runtab.BudgetExceeded), runtab.run("sub", **limit):
            assert [ask(client) for _ in range(4)]
        assert len(provider.calls) == 2  # the run handled the rejection, and still kept its checkpoint


def test_reply_that_a_budget_truncated_is_not_replayed(provider, client):
    provider.script = lambda request: Reply("word " * 4000)
    with pytest.raises(runtab.BudgetExceeded), runtab.run("bot", checkpoint="job-42", budget_usd="0.02"):
        client.chat.completions.create(model="gpt-4o", messages=MESSAGES)
    with runtab.run("bot", checkpoint="job-42"):
        assert client.chat.completions.create(model="gpt-4o", messages=MESSAGES).choices[0].finish_reason == "stop"
