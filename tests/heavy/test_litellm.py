"""The calls that LiteLLM would send from native code."""

import asyncio

import litellm
import pytest

import runtab
from tests.support.coverage.libraries import BEDROCK_CLAUDE, CHAT_OPTIONS

OCR_RESPONSE = {"pages": [{"index": 0, "markdown": "Paris"}], "model": "mistral-ocr-latest", "usage_info": {}}


async def test_bedrock_messages_call_is_recorded(fake_tracker, provider):
    await litellm.anthropic_messages(model=f"bedrock/{BEDROCK_CLAUDE}", api_base=provider.url, **CHAT_OPTIONS)
    assert fake_tracker.get_step()["call"]["usage"]["output_tokens"] == provider.output_tokens


@pytest.mark.parametrize("call_ocr", [litellm.ocr, lambda **options: asyncio.run(litellm.aocr(**options))])
def test_ocr_call_is_unpriced_and_a_dollar_budget_rejects_it(fake_tracker, call_ocr):
    fake_tracker.routes["/v1/ocr"] = lambda request: (200, OCR_RESPONSE)
    options = {
        "model": "mistral/mistral-ocr-latest",
        "document": {"type": "document_url", "document_url": "data:application/pdf;base64,JVBERi0="},
        "api_base": fake_tracker.url,
        "api_key": "stand-in",
    }
    assert call_ocr(**options).pages[0].markdown == "Paris"
    with pytest.raises(runtab.BudgetExceeded) as raised, runtab.run("bot", budget_usd=1):
        call_ocr(**options)
    assert raised.value.reason == "unpriced"
    steps = fake_tracker.get_steps("model")
    assert [step["status"] for step in steps] == ["ok", "stopped"]
    assert steps[0]["call"]["usage"]["unreadable_requests"] == 1
