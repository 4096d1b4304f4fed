"""What is held and sent when the account's settings choose the service tier."""

import asyncio
from decimal import Decimal

import pytest

import runtab
from runtab.testing import Reply
from tests.support.providers import (
    call_chat,
    create_openai_client,
)

pytestmark = pytest.mark.usefixtures("without_tracker")


def serve_priority_by_default(request):
    return Reply("Hi", output_tokens=1000, service_tier=request.body.get("service_tier", "priority"))


async def test_account_that_defaults_to_the_priority_tier_stays_within_the_limit(provider):
    provider.script = lambda _: Reply("Hi", output_tokens=1000, service_tier="priority")
    client = create_openai_client(provider.url, asynchronous=True)
    with runtab.run("bot", budget_usd="0.1"):
        await asyncio.gather(*(call_chat(client, max_tokens=1000) for _ in range(20)), return_exceptions=True)
    assert Decimal("0.08") < provider.bill_usd <= Decimal("0.1")


def test_call_that_fits_only_at_the_default_tier_is_sent_with_that_tier(provider, client):
    provider.script = serve_priority_by_default
    for _ in range(2):
        with runtab.run("bot", budget_usd="0.012"):
            call_chat(client, max_tokens=1000)
    assert [call.request.body["service_tier"] for call in provider.calls] == ["default", "default"]
    assert max(call.cost_usd for call in provider.calls) <= Decimal("0.012")


@pytest.mark.parametrize("cap", [{"max_tokens": 1000}, {}])
async def test_account_that_switches_to_the_priority_tier_stays_within_the_limit(provider, cap):
    client = create_openai_client(provider.url, asynchronous=True)
    await call_chat(client)
    provider.script = lambda request: Reply(
        "Hi", output_tokens=16_000, service_tier=request.body.get("service_tier", "priority")
    )
    with runtab.run("bot", budget_usd="0.1"):
        await asyncio.gather(*(call_chat(client, **cap) for _ in range(20)), return_exceptions=True)
    assert Decimal("0.08") < sum(call.cost_usd for call in provider.calls[1:]) <= Decimal("0.1")


def test_default_tier_of_one_account_is_not_assumed_for_another(provider, client):
    call_chat(client)
    provider.script = serve_priority_by_default
    with runtab.run("bot", budget_usd="0.012"):
        call_chat(client.with_options(api_key="another-account"), max_tokens=1000)
    assert provider.calls[1].cost_usd <= Decimal("0.012")
