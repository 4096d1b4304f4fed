import httpx2
import pytest

import runtab
from runtab.core.pricing.price_list import PriceList
from tests.support.providers import GEMINI, create_anthropic_client, create_gemini_client, create_openai_client

URL = "http://127.0.0.1:9"


@pytest.fixture
def sent_requests():
    return []


@pytest.fixture
def transport(sent_requests):
    def respond(request):
        sent_requests.append(request)
        return httpx2.Response(200, json={"id": "1", "results": []})

    return httpx2.MockTransport(respond)


def create_tuning_job(transport):
    client = create_openai_client(URL, http_client=httpx2.Client(transport=transport))
    client.post("/fine_tuning/jobs", body={"model": "gpt-4o"}, cast_to=object)


def create_agent_session(transport):
    client = create_anthropic_client(URL, http_client=httpx2.Client(transport=transport))
    client.beta.sessions.create(agent="agent_1", environment_id="env_1")


def create_cache(transport):
    client = create_gemini_client(URL, transport=transport)
    client.api.caches.create(model=GEMINI, config={"contents": "A long text"})


def post_without_a_client_library(transport):
    httpx2.Client(transport=transport).post("https://api.cohere.com/v2/rerank", content=iter([b"{}"]))


CALLS = [
    (create_tuning_job, "POST /v1/fine_tuning/jobs"),
    (create_agent_session, "POST /v1/sessions"),
    (create_cache, "POST /v1/cachedContents"),
    (post_without_a_client_library, "POST /v2/rerank"),
]


@pytest.mark.parametrize(("call", "expected_name"), CALLS)
def test_call_is_an_unpriced_step(fake_tracker, transport, sent_requests, call, expected_name):
    with runtab.run("bot", budget_tokens=100):
        call(transport)
    step = fake_tracker.get_step("model")
    assert len(sent_requests) == 1
    assert step["name"] == expected_name
    assert step["status"] == "ok"
    assert PriceList().calculate_price(step["call"], step["start_us"]).source == "unpriced"


@pytest.mark.parametrize(("call", "expected_name"), CALLS)
def test_dollar_limit_refuses_the_call_and_says_how_to_price_it(transport, sent_requests, call, expected_name):
    runtab.init()
    expected_message = f"cannot read the cost of {expected_name},.*max_cost_usd"
    with pytest.raises(runtab.BudgetExceeded, match=expected_message), runtab.run("bot", budget_usd=100):
        call(transport)
    assert not sent_requests


def test_model_call_block_or_priced_tool_stands_for_the_call(fake_tracker, transport, sent_requests):
    @runtab.tool(cost_usd="0.5")
    def tune_model():
        """Tune a model."""
        create_tuning_job(transport)

    with runtab.run("bot", budget_usd=1):
        tune_model()
        with runtab.model_call("tuning", max_cost_usd="0.4"):
            create_tuning_job(transport)
    assert len(sent_requests) == 2
    assert sorted(step["call"]["cost_usd"] for step in fake_tracker.get_steps() if "call" in step) == ["0.4", "0.5"]


def test_free_endpoint_passes_a_dollar_limit_unrecorded(fake_tracker, transport, sent_requests):
    client = create_openai_client(URL, http_client=httpx2.Client(transport=transport))
    with runtab.run("bot", budget_usd=1):
        client.moderations.create(input="Hello")
        client.files.create(file=b"Hello", purpose="user_data")
    assert len(sent_requests) == 2
    assert fake_tracker.get_steps("model") == []
