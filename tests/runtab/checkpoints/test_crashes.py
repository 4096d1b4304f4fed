"""An agent that is killed at random points, or stopped by its budget, and is resumed until it ends."""

import json
import os
import random
import subprocess
import sys
import zlib
from collections import Counter
from decimal import Decimal
from pathlib import Path

import pytest

from runtab.testing import Provider, Reply, ToolCall

EXAMPLE_COUNT = 3
MAX_ATTEMPTS = 20
CALL_COST_USD = Decimal("0.0105")  # a little over that of one call


def build_reply(request):
    """The reply depends only on the prompt, so that any mismatched result changes the final answer."""
    if request.tools and len(request.tool_results) < 4:
        arguments = {"invoice": f"invoice {len(request.tool_results)}"}
        return Reply(tool_calls=[ToolCall("pay", arguments)], output_tokens=999)
    return Reply(f"{zlib.crc32(repr(request.messages).encode()):08x}", output_tokens=999)


@pytest.fixture(scope="module")
def provider():
    with Provider(build_reply) as fake_provider:
        yield fake_provider


@pytest.fixture(scope="module")
def launcher(provider, tmp_path_factory):
    env = {name: value for name, value in os.environ.items() if not name.startswith("RUNTAB_")} | provider.env
    env |= {"RUNTAB_CHECKPOINT_DIR": str(tmp_path_factory.mktemp("checkpoints")), "LANGSMITH_TRACING": "false"}
    command = [sys.executable, "-P", Path(__file__).with_name("crashing_agents.py")]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process


@pytest.mark.parametrize("agent", ["loop", "langgraph", "parallel"])
def test_resumed_run_gives_the_same_answer_and_pays_once_for_each_finished_call(agent, launcher, provider, tmp_path):
    event_path = tmp_path / "events"

    def run_attempt(checkpoint, kill_at=None, budget_usd=None):
        event_path.write_text("")
        job = {"agent": agent, "checkpoint": checkpoint, "kill_at": kill_at, "budget_usd": budget_usd}
        print(json.dumps(job | {"event_path": str(event_path)}), file=launcher.stdin, flush=True)
        assert launcher.stdout.readline()
        events = [tuple(json.loads(line)) for line in event_path.read_text().splitlines()]
        assert not [event for event in events if event[0] == "error"], events[-1][1]
        return events

    provider.calls.clear()
    expected_answer = run_attempt(None)[-1]
    call_count = len(provider.calls)
    assert expected_answer[0] == "answer"

    for seed in range(EXAMPLE_COUNT):
        generator = random.Random(f"{agent} {seed}")
        is_killed = seed > 0
        provider.calls.clear()
        history = []
        for attempt_index in range(MAX_ATTEMPTS):
            if is_killed:
                events = run_attempt(f"{agent}-{seed}", kill_at=generator.randrange(5 + 3 * attempt_index))
            else:
                budget_usd = CALL_COST_USD * (2 * attempt_index + generator.choice([1, 2]))
                events = run_attempt(f"{agent}-{seed}", budget_usd=str(budget_usd))
                assert provider.bill_usd <= budget_usd
            history += events
            if events and events[-1][0] == "answer":
                break
        assert attempt_index > 0
        assert history[-1] == expected_answer

        # A call that was billed again after its caller had received it would have a second id.
        assert len({event[1] for event in history if event[0] == "received"}) == call_count
        interrupted_limit = 3 * attempt_index if is_killed and agent == "parallel" else 0
        assert call_count <= len(provider.calls) <= call_count + interrupted_limit
        payments = [event[1:] for event in history if event[0] == "paid"]
        assert set(Counter(invoice for invoice, _ in set(payments)).values()) == {1}  # one key for each invoice
        for index, event in enumerate(history):
            if event[0] == "returned":
                assert ("paid", event[1]) not in [later_event[:2] for later_event in history[index:]]
