"""A seeded property test with 64 callers in 4 processes, judged by the provider's own bill. Run with -s to see it."""

import json
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack
from decimal import Decimal
from pathlib import Path

import pytest

from runtab.core.protocol_limits import DEFAULT_HOLD_TTL_S
from runtab.testing import Provider
from tests.support.budget_workload import FAULT_KINDS, KINDS, STORED_TOKENS, build_reply
from tests.support.services import wait_until

pytestmark = pytest.mark.slow

PROCESS_COUNT = 4
REPOSITORY = Path(__file__).parents[3]
LIMIT_USD_BY_AGENT = {"tiny": "0.05", "small": "0.30", "restarted": "2", "faulty": "4"}


@pytest.fixture
def provider():
    with Provider(build_reply) as running_provider:
        running_provider.stored_tokens |= STORED_TOKENS
        yield running_provider


@pytest.fixture
def budget_paths(tracker):
    """The API path of each agent's budget. A sub-agent makes all of the calls."""
    budgets = [
        tracker.post("/budgets", {"agent": agent, "period": "total", "limit_usd": limit_usd, "action": "stop"})
        for agent, limit_usd in LIMIT_USD_BY_AGENT.items()
    ]
    return {budget["agent"]: f"/budgets/{budget['id']}" for budget in budgets}


@pytest.fixture
def processes(tracker, provider, budget_paths):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": REPOSITORY}
    with ExitStack() as stack:
        started = []
        for index in range(PROCESS_COUNT):
            command = [sys.executable, "-m", "tests.support.budget_callers", str(index)]
            process = stack.enter_context(subprocess.Popen(command, env=tracker.agent_env | provider.env, **options))
            stack.callback(process.kill)
            started.append(process)
        assert [process.stdout.readline() for process in started] == ["ready\n"] * PROCESS_COUNT
        yield started


def start_scenario(provider, processes, agent, kinds, ttl_s=DEFAULT_HOLD_TTL_S):
    provider.calls.clear()
    for process in processes:
        print(json.dumps({"agent": agent, "kinds": kinds, "ttl_s": ttl_s}), file=process.stdin, flush=True)


def collect_outcomes(provider, processes, agent):
    outcomes = sum((Counter(json.loads(process.stdout.readline())) for process in processes), Counter())
    print(f"{agent}: ${provider.bill_usd} of ${LIMIT_USD_BY_AGENT[agent]}, {len(provider.calls)} calls, {outcomes}")
    assert provider.billed == provider.calls
    assert {outcome.split()[1] for outcome in outcomes} <= {"ok", "limit", "timed_out"}
    return outcomes


def wait_for_calls(provider, call_count):
    wait_until(lambda: len(provider.calls) >= call_count, timeout_s=60, every_s=0.005)


def restart_tracker(tracker, provider, agent):
    tracker.kill()
    assert provider.bill_usd < Decimal(LIMIT_USD_BY_AGENT[agent]) * Decimal("0.9")
    tracker.start_web()


@pytest.mark.cluster
def test_bill_never_exceeds_a_stop_budget_and_uses_most_of_it(tracker, provider, budget_paths, processes):
    outcomes = Counter()
    for agent in ("tiny", "small", "restarted"):
        start_scenario(provider, processes, agent, KINDS)
        if agent == "restarted":
            wait_for_calls(provider, 10)
            restart_tracker(tracker, provider, agent)
        outcomes += collect_outcomes(provider, processes, agent)
        assert Decimal("0.9") <= provider.bill_usd / Decimal(LIMIT_USD_BY_AGENT[agent]) <= 1
        budget = tracker.get(budget_paths[agent])
        assert (Decimal(budget["spent"]), budget["held"]) == (provider.bill_usd, "0")
    assert all(outcomes[f"{kind} ok"] for kind in KINDS)
    assert provider.count_requests

    start_scenario(provider, processes, "faulty", KINDS + FAULT_KINDS, ttl_s=3)
    wait_for_calls(provider, 20)
    processes[0].kill()
    restart_tracker(tracker, provider, "faulty")
    processes[1].kill()
    collect_outcomes(provider, processes[2:], "faulty")
    assert {call.request.messages[-1].text.split()[0] for call in provider.calls} >= set(FAULT_KINDS)
    wait_until(lambda: tracker.get(budget_paths["faulty"])["held"] == "0", timeout_s=60)
    spent_usd = Decimal(tracker.get(budget_paths["faulty"])["spent"])
    assert provider.bill_usd <= spent_usd <= Decimal(LIMIT_USD_BY_AGENT["faulty"])
    tracker.verify()
