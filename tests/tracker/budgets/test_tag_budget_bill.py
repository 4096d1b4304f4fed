"""Budgets on tags with real processes, judged by the provider's own bill."""

import subprocess
import sys
from decimal import Decimal

import pytest

from runtab.testing import Provider, Reply

pytestmark = pytest.mark.slow

# Four threads of one agent call until each is refused, under the team that their process and run give them.
CALLER_SCRIPT = """
import json, os, sys
from concurrent.futures import ThreadPoolExecutor

import runtab, urllib3

def call_until_refused(team, tags):
    body = {"model": "gpt-4o", "max_tokens": 1000, "messages": [{"role": "user", "content": team}]}
    try:
        with runtab.run(sys.argv[1], tags=tags), runtab.run("worker"):
            for _ in range(50):
                urllib3.request("POST", f"{os.environ['OPENAI_BASE_URL']}/chat/completions", json=body, timeout=60)
    except runtab.BudgetExceeded as error:
        return error.reason

runtab.init()
print("ready", flush=True)
sys.stdin.readline()
with ThreadPoolExecutor(8) as pool:
    futures = [pool.submit(call_until_refused, *case) for case in json.loads(sys.argv[2]) * 4]
assert {future.result() for future in futures} == {"limit"}
assert runtab.flush(60) == 0
"""
LIMIT_USD_BY_TEAM = {"web": Decimal("0.1"), "core": Decimal("0.2")}


@pytest.mark.cluster
def test_bill_of_each_team_stays_within_its_budget_across_agents_and_processes(tracker):
    settings = {"period": "total", "action": "stop"}
    budgets = {
        "teams": {"tag": "team:*", "limit_usd": "0.1", **settings},
        "core": {"tag": "team:core", "overrides": "teams", "limit_usd": "0.2", **settings},
    }
    tracker.post("/budgets/apply", {"budgets": budgets})
    bound_key = tracker.post("/keys", {"name": "web", "scope": "ingest", "tags": {"team": "web"}})["key"]
    callers = [
        ("ada", '[["core", {"team": "core"}], ["web", {"team": "web"}]]', {}),
        ("bob", '[["core", null], ["web", {"team": "web"}]]', {"RUNTAB_TAGS": "team=core"}),
        ("eve", '[["web", null], ["web", {"team": "core"}]]', {"RUNTAB_API_KEY": bound_key}),
    ]
    with Provider(lambda request: Reply("Hi", output_tokens=1000, delay_s=0.02)) as provider:
        processes = [
            subprocess.Popen(
                [sys.executable, "-c", CALLER_SCRIPT, agent, cases],
                env=tracker.agent_env | provider.env | env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for agent, cases, env in callers
        ]
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * len(callers)
        for process in processes:
            process.stdin.close()
        for process in processes:
            with process:
                assert process.wait() == 0

    calls = list(provider.calls)
    recorded = {group["key"]: group["cost_usd"] for group in tracker.get("/usage", group_by="tag:team")["groups"]}
    for team, limit_usd in LIMIT_USD_BY_TEAM.items():
        provider.calls = [call for call in calls if call.request.messages[-1].text == team]
        assert Decimal("0.85") * limit_usd <= provider.bill_usd <= limit_usd, team
        assert Decimal(recorded[team]) == provider.bill_usd
    tracker.verify()
