"""Budget enforcement end to end, with a real tracker and the openai client, checked against the provider's bill."""

import asyncio
import json
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from decimal import Decimal

import aiohttp
import pytest

import runtab
from runtab.client import get_client
from runtab.testing import Provider, Reply
from tests.support.providers import HELLO, call_chat, create_openai_client
from tests.support.services import wait_until

pytestmark = pytest.mark.slow

CONTINUING_SCRIPT = """
import sys, runtab

runtab.init()
with runtab.run("remote", traceparent=sys.argv[1]):
    try:
        while True:
            with runtab.model_call("any", max_cost_usd="0.1") as call:
                call.record(cost_usd="0.1")
    except runtab.BudgetExceeded as error:
        print(error.budget)
"""

SHORT_TTL_SCRIPT = """
import openai, runtab
from runtab.budgets import hold_renewer

hold_renewer.TTL_S = 2
runtab.init()
openai.OpenAI().chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "Hi"}], max_tokens=900)
"""


@pytest.fixture
def provider():
    with Provider(lambda _: Reply("Hi", input_tokens=8, output_tokens=98)) as running:  # $0.001
        yield running


@pytest.fixture
def spawn(tracker, provider):
    with ExitStack() as stack:

        def start(script, *arguments):
            command = [sys.executable, "-c", script, *map(str, arguments)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen(command, env=tracker.agent_env | provider.env, **pipes))
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def chat(tracker, provider):
    runtab.init(tracker.url, tracker.key)
    client = create_openai_client(provider.url)
    yield lambda: client.chat.completions.create(model="gpt-4o", messages=HELLO, max_tokens=98)
    runtab.flush()


@pytest.mark.cluster
async def test_500_uncapped_calls_run_at_once_with_ample_room_and_queue_cheaply_without(tracker, provider, monkeypatch):
    call_count = 500
    for agent, limit_usd in {"ample": "200", "tight": "1"}.items():
        tracker.post("/budgets", {"agent": agent, "period": "total", "limit_usd": limit_usd, "action": "stop"})
    runtab.init(tracker.url, tracker.key)
    barrier = threading.Barrier(call_count, timeout=120)

    def reply_once_all_have_arrived(request):
        barrier.wait()
        return "Hi"

    provider.script = reply_once_all_have_arrived
    body = b'{ "messages": [{"role": "user", "content": "caf\\u00e9"}],  "model": "gpt-4o" }'
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def post_request():
            headers = {"Content-Type": "application/json"}
            async with session.post(f"{provider.url}/v1/chat/completions", data=body, headers=headers) as response:
                assert (await response.json())["choices"]

        with runtab.run("ample"):
            await asyncio.gather(*(post_request() for _ in range(call_count)))
    assert [call.request.raw_body for call in provider.billed] == [body] * call_count

    assert await asyncio.to_thread(runtab.flush, 120) == 0  # so that the next holds do not wait behind these steps
    requested_step_ids = []
    send_request = get_client().transport.request

    def record_hold_request(method, path, body=None, timeout_s=10):
        if path == "/holds":
            requested_step_ids.append(json.loads(body)["id"])
        return send_request(method, path, body, timeout_s)

    monkeypatch.setattr(get_client().transport, "request", record_hold_request)
    admitted = []
    first_call_is_queued = asyncio.Event()

    async def make_call(index):
        if index:
            await first_call_is_queued.wait()
        async with runtab.model_call("any", max_cost_usd=1):
            admitted.append(index)

    with runtab.run("tight"):
        blocker = runtab.model_call("any", max_cost_usd=1)
        tasks = [asyncio.create_task(make_call(index)) for index in range(call_count)]
        with blocker:
            await asyncio.to_thread(wait_until, lambda: len(requested_step_ids) > 2)  # the first call has retried
            first_call_is_queued.set()
            await asyncio.sleep(3)
            assert len(requested_step_ids) < 100
            blocker.record(cost_usd=0)
            for task in tasks[1:]:
                task.cancel()
        await asyncio.wait(tasks)
    assert admitted == [0]


def test_limit_in_code_follows_a_traceparent_into_other_processes(tracker, spawn):
    runtab.init(tracker.url, tracker.key)
    with runtab.run("boss", budget_usd=1) as run:
        with runtab.model_call("any", max_cost_usd="0.3"):
            pass
        processes = [spawn(CONTINUING_SCRIPT, run.traceparent) for _ in range(2)]
        assert [process.communicate()[0] for process in processes] == ["$1.00 (budget_usd) for boss\n"] * 2
        with pytest.raises(runtab.BudgetExceeded), runtab.model_call("any", max_cost_usd="0.1"):
            pass
    runtab.flush()
    assert tracker.get(f"/runs/{run.id}")["cost_usd"] == "1"


def test_hold_of_an_unread_stream_ends_with_its_run_and_its_usage_replaces_the_estimate(tracker, provider):
    path = f"/budgets/{tracker.post('/budgets', {'period': 'total', 'limit_tokens': 5000, 'action': 'stop'})['id']}"
    runtab.init(tracker.url, tracker.key)
    with runtab.run("bot"):
        stream = call_chat(create_openai_client(provider.url), stream=True, max_tokens=1000)
    wait_until(lambda: tracker.get(path)["held"] == 0, timeout_s=30)
    assert tracker.get(path)["spent"] > 1000
    list(stream)
    runtab.flush()
    assert tracker.get(path)["spent"] == 106


@pytest.mark.cluster
def test_simultaneous_calls_are_granted_up_to_each_limit(tracker):
    budgets = {"tight": "1", "roomy": "25", "*": "30"}
    for agent, limit_usd in budgets.items():
        tracker.post("/budgets", {"agent": agent, "period": "total", "limit_usd": limit_usd, "action": "stop"})
    runtab.init(tracker.url, tracker.key)

    def call_simultaneously(calls, agent, max_cost_usd, cost_usd):
        barrier = threading.Barrier(calls)

        def call(_):
            barrier.wait()
            try:
                with runtab.run(agent), runtab.model_call("any", max_cost_usd=max_cost_usd) as model_call:
                    time.sleep(0.02)
                    model_call.record(cost_usd=cost_usd)
            except runtab.BudgetExceeded as error:
                return error.reason
            return "made"

        with ThreadPoolExecutor(calls) as pool:
            return Counter(pool.map(call, range(calls)))

    assert call_simultaneously(20, "roomy", 3, "0.05") == {"made": 20}
    assert call_simultaneously(8, "never-seen", 31, 31) == {"limit": 8}
    assert call_simultaneously(50, "tight", "0.10", "0.10") == {"made": 10, "limit": 40}
    runtab.flush()
    groups = tracker.get("/usage", group_by="agent")["groups"]
    assert {group["key"]: group["cost_usd"] for group in groups if group["model_calls"]} == {"roomy": "1", "tight": "1"}

    def get_alerted_agents():
        return {alert["agent"] for alert in tracker.get("/alerts")["results"]}

    wait_until(lambda: get_alerted_agents() >= {"never-seen", "tight"})
    assert "roomy" not in get_alerted_agents()


@pytest.mark.cluster
def test_killed_caller_hold_expires_and_is_charged_as_estimate(tracker, provider, spawn):
    provider.script = lambda _: Reply("Hi", delay_s=200)
    path = f"/budgets/{tracker.post('/budgets', {'period': 'total', 'limit_usd': '0.01', 'action': 'stop'})['id']}"
    process = spawn(SHORT_TTL_SCRIPT)
    wait_until(lambda: provider.calls, timeout_s=60)
    assert Decimal(tracker.get(path)["held"]) > Decimal("0.009")
    process.kill()
    wait_until(lambda: tracker.get(path)["held"] == "0", timeout_s=60)
    totals = tracker.get("/usage")["totals"]
    assert totals["estimated_calls"] == 1
    assert totals["output_tokens"] == 900
    assert totals["input_tokens"] > 0


def wait_for_budget_exceeded(work):
    def catch_budget_exceeded():
        try:
            work()
        except runtab.BudgetExceeded as error:
            return error

    return wait_until(catch_budget_exceeded)


def test_stops_suspensions_and_new_budgets_reach_a_running_agent(tracker, provider, chat):
    search = runtab.tool(lambda: "nothing new", name="search")
    with runtab.run("bot") as run:
        chat()
        runtab.flush()
        tracker.post(f"/runs/{run.id}/stop")
        assert wait_for_budget_exceeded(search).reason == wait_for_budget_exceeded(chat).reason == "stopped"
    runtab.flush()
    run_detail = tracker.get(f"/runs/{run.id}")
    assert run_detail["status"] == "stopped"
    assert [step["status"] for step in run_detail["steps"]].count("stopped") == 2

    with runtab.run("rogue"), runtab.run("helper"):
        chat()
        tracker.post("/controls", {"agent": "rogue", "suspended": True})
        assert wait_for_budget_exceeded(search).reason == "suspended"

    tracker.post("/controls", {"agent": "stuck", "stop_loops": True})
    with runtab.run("stuck"):
        assert wait_for_budget_exceeded(search).reason == "loop"

    with runtab.run("late"):
        chat()
        runtab.flush()
        budget = tracker.post("/budgets", {"agent": "late", "period": "month", "limit_tokens": 150, "action": "stop"})
        error = wait_for_budget_exceeded(chat)
    assert error.budget_id == budget["id"]
    assert error.limit == 150
    assert error.resets_at.day == 1
    runtab.flush()
    assert Decimal(tracker.get("/usage")["totals"]["cost_usd"]) == provider.bill_usd


def test_paused_run_resumes_on_grant_and_stops_on_denial_or_timeout(tracker, provider, chat):
    budget = tracker.post("/budgets", {"agent": "bot", "period": "run", "limit_usd": "0.0025", "action": "pause"})
    runtab.init(tracker.url, tracker.key)

    @runtab.agent("bot")
    def work():
        for _ in range(3):
            chat()

    def wait_for_approval_path():
        [approval] = wait_until(lambda: tracker.get("/approvals", status="pending")["results"])
        return f"/approvals/{approval['id']}"

    with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        stack.callback(tracker.post, "/controls", {"agent": "bot", "suspended": True})  # ends a run that still waits
        granted = pool.submit(work)
        approval = wait_for_approval_path()
        assert len(provider.calls) == 2
        tracker.post(f"{approval}/grant", {"amount": "$0.001"})
        granted.result()
        assert len(provider.calls) == 3

        denied = pool.submit(work)
        tracker.post(f"{wait_for_approval_path()}/deny")
        assert denied.exception().reason == "denied"

        tracker.api.patch(f"/budgets/{budget['id']}", json={"pause_timeout_s": 1}).raise_for_status()
        assert pool.submit(work).exception().reason == "timeout"
    assert provider.bill_usd == Decimal("0.007")
