"""`runtab gateway` with a real tracker and the providers' client libraries, checked against the provider's bill."""

from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import anthropic
import httpx2
import openai
import pytest
from google import genai

import runtab
from runtab.gateway.cli import DISABLED_INTEGRATIONS
from runtab.testing import Reply
from tests.runtab.gateway.conftest import CHAT_PATH, CHAT_REQUEST
from tests.support.gateway import start_gateway
from tests.support.services import wait_until

MESSAGES = CHAT_REQUEST["messages"]


def test_callers_are_recorded_then_refused_in_their_own_error_formats(tracker, provider):
    runtab.init(disabled_integrations=DISABLED_INTEGRATIONS)  # these clients stand for programs without the SDK
    tracker.post("/budgets", {"agent": "fleet", "period": "total", "limit_usd": "0.05", "action": "stop"})
    tracker.post("/budgets", {"agent": "capped", "period": "run", "limit_usd": "0.02", "action": "stop"})
    provider.script = lambda request: Reply("Hello.", output_tokens=100)
    with start_gateway(tracker, provider.url) as gateway:
        options = {"api_key": tracker.key, "default_headers": {"x-runtab-agent": "fleet"}}
        openai_client = openai.OpenAI(base_url=f"{gateway.url}/openai/v1", **options)
        anthropic_client = anthropic.Anthropic(base_url=f"{gateway.url}/anthropic", **options)
        gemini_options = {"base_url": f"{gateway.url}/gemini", "headers": options["default_headers"]}
        gemini_client = genai.Client(api_key=tracker.key, http_options=gemini_options)

        def call_openai(max_tokens=100):
            stream = openai_client.chat.completions.create(**CHAT_REQUEST, max_tokens=max_tokens, stream=True)
            return "".join(chunk.choices[0].delta.content or "" for chunk in stream)

        def call_anthropic():
            with anthropic_client.messages.stream(
                model="claude-sonnet-4-6", max_tokens=100, messages=MESSAGES
            ) as stream:
                return stream.get_final_text()

        def call_gemini():
            config = {"max_output_tokens": 100}
            return gemini_client.models.generate_content(model="gemini-2.5-pro", contents="Hi", config=config).text

        def call_until_refused(call):
            with pytest.raises((openai.APIStatusError, anthropic.APIStatusError, genai.errors.ClientError)) as caught:
                assert all(call() == "Hello." for _ in range(100))
            return caught.value

        with ThreadPoolExecutor() as executor:
            errors = list(executor.map(call_until_refused, [call_openai, call_anthropic, call_gemini]))
        assert Decimal("0.045") <= provider.bill_usd <= Decimal("0.05")
        assert (errors[0].status_code, errors[0].code) == (402, "budget_exceeded")
        assert (errors[1].status_code, errors[1].body["error"]["type"]) == (402, "billing_error")
        assert (errors[2].code, errors[2].status) == (402, "FAILED_PRECONDITION")
        wait_until(lambda: len(tracker.get("/runs", status="stopped")["results"]) == 3)  # none was retried

        headers = {"x-runtab-key": tracker.key, "x-runtab-agent": "capped"}
        provider.script = lambda request: Reply("Long.", output_tokens=10_000)
        with httpx2.Client(base_url=f"{gateway.url}/openai", headers=headers, timeout=60, verify=False) as client:
            assert client.post(CHAT_PATH, json=CHAT_REQUEST).status_code == 402
            assert client.post("/v1/videos", json={}).headers["x-runtab-reason"] == "unpriced"
        with pytest.raises(openai.APIError, match="budget"):
            list(openai_client.chat.completions.create(**CHAT_REQUEST, stream=True, extra_headers=headers))
    assert gateway.process.returncode == 0
    assert Decimal(tracker.get("/usage")["totals"]["cost_usd"]) == provider.bill_usd
