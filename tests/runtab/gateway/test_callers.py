"""Who may call the gateway, and to whom a call is attributed."""

import asyncio
import threading

from runtab.client import get_client
from runtab.gateway import api_keys
from runtab.gateway.attribution import begin_run_step
from runtab.testing import Reply
from tests.runtab.gateway.conftest import CALLER_KEY, CHAT_PATH, CHAT_REQUEST, UNBOUND_IDENTITY
from tests.support.services import wait_until


def post_chat(gateway, headers=None):
    return gateway.post(f"/openai{CHAT_PATH}", json=CHAT_REQUEST, headers=headers)


def test_only_an_active_key_of_the_project_is_accepted(gateway, identities, provider, monkeypatch):
    monkeypatch.setattr(api_keys, "CACHE_TTL_S", 0)
    identities["rt_other_project"] = UNBOUND_IDENTITY | {"project_id": 2}
    assert post_chat(gateway).status_code == 200
    del identities[CALLER_KEY]
    for key in (CALLER_KEY, "rt_other_project", "rt_unknown", "sk-provider", "Bearer", ""):
        assert post_chat(gateway, {"x-runtab-key": key}).status_code == 401
        assert gateway.get("/openai/v1/models", headers={"x-runtab-key": key}).status_code == 401
    assert len(provider.calls) == 1
    assert gateway.get("/healthz", headers={"x-runtab-key": ""}).json() == {"status": "ok"}


def test_during_an_outage_only_a_recently_confirmed_key_is_accepted(gateway, identities, fake_tracker, monkeypatch):
    monkeypatch.setattr(api_keys, "CACHE_TTL_S", 0)
    identities["rt_unseen"] = UNBOUND_IDENTITY
    assert post_chat(gateway).status_code == 200
    fake_tracker.routes["/key"] = lambda request: (503, {})
    assert post_chat(gateway).status_code == 200
    assert post_chat(gateway, {"x-runtab-key": "rt_unseen"}).status_code == 503
    monkeypatch.setattr(api_keys, "OUTAGE_TTL_S", 0)
    assert post_chat(gateway).status_code == 503


def test_attribution_comes_from_the_key_and_then_from_the_headers(gateway, identities, fake_tracker):
    identities["rt_bound_key"] = UNBOUND_IDENTITY | {"agent": "ci", "user": "bob", "tags": ["team:ml"]}
    headers = {"x-runtab-agent": "bot", "x-runtab-user": "José".encode(), "x-runtab-tags": "team=core, env:a%2Cb"}
    trace_id = "ab" * 16
    cases = [
        (headers, ("bot", "José", ["env:a,b", "team:core"], None)),
        (headers | {"x-runtab-key": "rt_bound_key"}, ("ci", "bob", ["env:a,b", "team:ml"], None)),
        ({"user-agent": "claude-cli/2.1 (cli)", "x-claude-code-session-id": "s1"}, ("claude-code", None, [], "s1")),
        ({"x-runtab-agent": "bot", "traceparent": f"00-{trace_id}-{'1' * 16}-01"}, ("bot", None, [], None)),
    ]
    for case_headers, expected in cases:
        fake_tracker.received.clear()
        assert post_chat(gateway, case_headers).status_code == 200
        [run] = wait_until(lambda: fake_tracker.get_steps("agent"))
        assert (run["agent"], run["user"], sorted(run.get("tags", [])), run.get("conversation")) == expected
        assert (run["status"], fake_tracker.get_step("model")["parent_id"]) == ("ok", run["id"])
    assert (run["trace_id"], run["parent_id"]) == (trace_id, "1" * 16)


def test_service_tier_of_one_provider_key_is_not_assumed_for_another(gateway, fake_tracker, provider):
    budget = {"id": 1, "agent": "", "user": "", "period": "total", "unit": "usd", "on_outage": "stop"}
    fake_tracker.policy |= {"version": "2", "budgets": [budget]}
    fake_tracker.routes["/holds"] = lambda request: (200, {"status": "granted"})
    wait_until(lambda: get_client().budgets.policy_poller.get_fresh_policy().has_budgets)
    provider.script = lambda _: Reply("Hi", service_tier="fast")
    for provider_key in ("first", "second", "first"):
        assert post_chat(gateway, {"authorization": f"Bearer {provider_key}"}).status_code == 200
    held_calls = [request.json()["call"] for request in fake_tracker.requests if request.path.endswith("/holds")]
    assert [call.get("context", {}).get("service_tier") for call in held_calls] == ["priority", "priority", "fast"]


def test_run_ends_if_its_caller_disconnects_while_its_context_is_requested(fake_tracker):
    is_cancelled = threading.Event()
    headers = {"x-runtab-agent": "bot", "traceparent": f"00-{'ab' * 16}-{'1' * 16}-01"}

    async def cancel_during_request():
        loop = asyncio.get_running_loop()
        task = asyncio.create_task(begin_run_step(headers, api_keys.KeyIdentity(**UNBOUND_IDENTITY)))

        def respond_after_cancellation(request):
            loop.call_soon_threadsafe(task.cancel)
            is_cancelled.wait(60)
            return 200, {"agents": [], "limits": []}

        fake_tracker.routes["/contexts"] = respond_after_cancellation
        await asyncio.wait([task])
        is_cancelled.set()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

    asyncio.run(cancel_during_request())
    assert fake_tracker.get_step("agent")["status"] == "cancelled"
