"""Batches and background responses. The steps that the SDK sends are passed on to a real ledger."""

import json
from decimal import Decimal

import httpx2
import pytest

import runtab
from runtab.client import get_client
from runtab.testing import Reply
from tests.support.providers import (
    CLAUDE,
    GEMINI,
    GPT,
    HELLO,
    create_anthropic_client,
    create_gemini_client,
    create_mocked_client,
    create_openai_client,
)
from tracker.ledger.verify import find_mismatches

pytestmark = pytest.mark.slow

CALL_COUNT = 3


def build_input_file(**options):
    body = {"model": GPT, "messages": HELLO, "max_tokens": 1000} | options
    lines = [{"custom_id": str(index), "url": "/v1/chat/completions", "body": body} for index in range(CALL_COUNT)]
    return "\n".join(map(json.dumps, lines)).encode()


def create_openai_batch(url, **options):
    client = create_openai_client(url)
    file = client.files.create(file=build_input_file(**options), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h").id


def fetch_openai_batch(url, batch_id):
    client = create_openai_client(url)
    if file_id := client.batches.retrieve(batch_id).output_file_id:
        client.files.content(file_id)


def create_anthropic_batch(url):
    requests = [
        {"custom_id": str(index), "params": {"model": model, "messages": HELLO, "max_tokens": 1000}}
        for index, model in enumerate((CLAUDE, CLAUDE, "claude-haiku-4-5"))
    ]
    return create_anthropic_client(url).messages.batches.create(requests=requests).id


def fetch_anthropic_batch(url, batch_id):
    list(create_anthropic_client(url).messages.batches.results(batch_id))


def create_gemini_batch(url):
    client = create_gemini_client(url)
    requests = [{"contents": "Hello", "config": {"max_output_tokens": 1000}}] * CALL_COUNT
    return client.api.batches.create(model=GEMINI, src=requests).name


def fetch_gemini_batch(url, name):
    client = create_gemini_client(url)
    client.api.batches.get(name=name)


def create_background_response(url):
    return create_openai_client(url).responses.create(model=GPT, input="Hi", background=True, max_output_tokens=1000).id


def fetch_background_response(url, response_id):
    create_openai_client(url).responses.retrieve(response_id)


JOB_KINDS = {
    "openai": (create_openai_batch, fetch_openai_batch),
    "anthropic": (create_anthropic_batch, fetch_anthropic_batch),
    "gemini": (create_gemini_batch, fetch_gemini_batch),
    "background": (create_background_response, fetch_background_response),
}
parametrize_jobs = pytest.mark.parametrize(("create_job", "fetch_job"), JOB_KINDS.values(), ids=JOB_KINDS)


@pytest.fixture
def take_steps(fake_tracker):
    """A function that returns the steps sent since its last call."""

    def take_new_steps():
        steps = fake_tracker.get_steps()
        fake_tracker.received.clear()
        return steps

    return take_new_steps


def get_cost_usd(api):
    return Decimal(api.get_totals()["cost_usd"])


@parametrize_jobs
def test_results_replace_the_estimate_once_for_the_jobs_agent(api, take_steps, provider, create_job, fetch_job):
    provider.script = lambda request: Reply("Hi", output_tokens=400)
    with runtab.run("submitter", user="acme", budget_usd=1):
        job_id = create_job(provider.url)
    api.send(*take_steps())
    assert get_cost_usd(api) > provider.bill_usd > 0
    assert api.get_totals()["estimated_calls"] == 1

    get_client().pending_jobs.settle_job(job_id, [])  # as in another process, which does not know the job
    for _ in range(2):
        with runtab.run("collector", user="other"):
            fetch_job(provider.url, job_id)
        api.send(*take_steps())
        totals = api.get_totals()
        assert Decimal(totals["cost_usd"]) == provider.bill_usd
        assert totals["model_calls"] == len(provider.calls)
        assert totals["estimated_calls"] == 0
    assert Decimal(api.get_groups("agent")["submitter"]) == provider.bill_usd
    assert Decimal(api.get_groups("user")["acme"]) == provider.bill_usd
    assert list(find_mismatches()) == []


@parametrize_jobs
@pytest.mark.parametrize("order", ["reversed", "together"])
def test_totals_do_not_depend_on_arrival_order(api, take_steps, provider, create_job, fetch_job, order):
    with runtab.run("bot", budget_usd=1):
        fetch_job(provider.url, create_job(provider.url))
    steps = take_steps()
    for request_steps in [steps] if order == "together" else [[step] for step in reversed(steps)]:
        api.send(*request_steps)
    api.send(*steps)
    assert get_cost_usd(api) == provider.bill_usd
    assert api.get_totals()["model_calls"] == len(provider.calls)
    assert list(find_mismatches()) == []


@parametrize_jobs
def test_jobs_stop_within_the_limit_and_results_refund_it(provider, create_job, fetch_job):
    runtab.init()
    provider.script = lambda request: Reply("Hi", output_tokens=900)
    limit_usd = Decimal("0.05")
    job_ids = []
    with runtab.run("bot", budget_usd=limit_usd):
        with pytest.raises(runtab.BudgetExceeded, match="cannot cover"):  # noqa: PT012
            for _ in range(20):
                job_ids.append(create_job(provider.url))
        assert 0 < provider.bill_usd < limit_usd - runtab.current_run().remaining.usd <= limit_usd
        for job_id in job_ids * 2:
            fetch_job(provider.url, job_id)
        assert runtab.current_run().remaining.usd == limit_usd - provider.bill_usd


def test_uncapped_batch_is_held_at_the_models_maximum_output(provider):
    runtab.init()
    with pytest.raises(runtab.BudgetExceeded) as raised, runtab.run("bot", budget_usd="0.2"):
        create_openai_batch(provider.url, max_tokens=None)
    assert round(raised.value.needed, 3) == Decimal("0.246")  # 3 x 16,384 tokens at $5 a million
    assert not provider.calls


def test_batch_with_an_unpriced_model_is_refused(provider):
    runtab.init()
    with pytest.raises(runtab.BudgetExceeded, match="acme-7 has no price"), runtab.run("bot", budget_usd=1):
        create_openai_batch(provider.url, model="acme-7")


def test_batch_with_an_unreadable_file_is_refused(provider):
    runtab.init()
    client = create_gemini_client(provider.url)
    with pytest.raises(runtab.BudgetExceeded, match="cannot read the cost"), runtab.run("bot", budget_usd=1):
        client.api.batches.create(model=GEMINI, src="files/input")


def test_results_replace_the_cost_that_a_block_gave_an_unpriced_batch(api, take_steps, provider):
    with runtab.model_call("nightly", max_cost_usd=2):
        batch_id = create_openai_batch(provider.url)
    api.send(*take_steps())
    assert get_cost_usd(api) == 2
    fetch_openai_batch(provider.url, batch_id)
    api.send(*take_steps())
    assert get_cost_usd(api) == provider.bill_usd


def test_file_batch_with_no_budget_is_unpriced_until_its_results(api, take_steps, provider):
    batch_id = create_openai_batch(provider.url)
    api.send(*take_steps())
    assert api.get_totals()["unpriced_calls"] == 1
    fetch_openai_batch(provider.url, batch_id)
    api.send(*take_steps())
    assert api.get_totals()["unpriced_calls"] == 0
    assert get_cost_usd(api) == provider.bill_usd


@pytest.mark.parametrize("kind", ["openai", "anthropic", "gemini"])
def test_batch_whose_calls_all_fail_costs_nothing(api, take_steps, provider, kind):
    create_job, fetch_job = JOB_KINDS[kind]
    provider.script = lambda request: Reply(status=500)
    with runtab.run("bot", budget_usd=1):
        fetch_job(provider.url, create_job(provider.url))
        assert runtab.current_run().remaining.usd == 1
    api.send(*take_steps())
    assert get_cost_usd(api) == 0


def test_estimate_stays_until_every_result_has_been_read(api, take_steps, provider):
    provider.script = lambda request: Reply("long " * 40_000, output_tokens=1000)
    batch_id = create_anthropic_batch(provider.url)
    api.send(*take_steps())
    estimate_usd = get_cost_usd(api)
    client = create_anthropic_client(provider.url)
    with client.messages.batches.with_streaming_response.results(batch_id) as response:
        next(response.iter_lines())
    api.send(*take_steps())
    assert get_cost_usd(api) >= estimate_usd
    fetch_anthropic_batch(provider.url, batch_id)
    api.send(*take_steps())
    assert get_cost_usd(api) == provider.bill_usd


async def test_async_client_holds_a_batch_and_records_its_results(fake_tracker, provider):
    client = create_openai_client(provider.url, asynchronous=True)
    with runtab.run("bot", budget_usd=1):
        file = await client.files.create(file=build_input_file(), purpose="batch")
        batch = await client.batches.create(
            input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
        )
        assert runtab.current_run().remaining.usd < Decimal("0.985")
        await client.files.content((await client.batches.retrieve(batch.id)).output_file_id)
        assert runtab.current_run().remaining.usd == 1 - provider.bill_usd


def test_gemini_results_file_is_recorded_at_batch_prices(fake_tracker, sum_cost_usd):
    usage = {"promptTokenCount": 1_000_000, "candidatesTokenCount": 0}
    response = {"candidates": [{"finishReason": "STOP"}], "usageMetadata": usage, "modelVersion": GEMINI}
    content = json.dumps({"key": "a", "response": response}).encode()
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, content=content))
    client = create_gemini_client("http://127.0.0.1:9", transport=transport)
    assert client.api.files.download(file="files/batch-1") == content
    assert sum_cost_usd(fake_tracker.get_step("model")) == Decimal("0.15")


@pytest.mark.parametrize("content", [b"\x00\xff" * 1000, build_input_file(), b'{"response": 1}\n[DONE]\n{'])
def test_other_files_pass_unchanged_and_unrecorded(fake_tracker, content):
    assert create_mocked_client(create_openai_client, content=content).files.content("file-1").content == content
    assert fake_tracker.get_steps() == []


def test_fetching_a_response_that_was_not_in_the_background_records_nothing(fake_tracker):
    body = {"id": "resp_1", "model": GPT, "status": "completed", "usage": {"input_tokens": 5, "output_tokens": 5}}
    create_mocked_client(create_openai_client, json=body).responses.retrieve("resp_1")
    assert fake_tracker.get_steps() == []
