"""Python, TypeScript and gateway callers under one stop budget at once, checked against the provider's own bill."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from runtab.testing import Provider, Reply
from tests.support.gateway import start_gateway
from tests.support.services import wait_until
from tests.support.typescript import PACKAGE_DIRECTORY, run_program

pytestmark = pytest.mark.slow

LIMIT_USD = Decimal("0.2")
CALLERS = ("python", "typescript", "gateway")
# Each task's first call has a small cap, so that all of them fit at once. The others have none.
PYTHON_CALLER = """
import sys
from concurrent.futures import ThreadPoolExecutor
import openai, runtab

caller = sys.argv[1]
if caller == "python":
    runtab.init()
    client = openai.OpenAI()
else:
    client = openai.OpenAI(base_url=sys.argv[2], api_key=sys.argv[3], default_headers={"X-Runtab-Agent": "fleet"})
request = {"model": "gpt-4o", "messages": [{"role": "user", "content": caller}]}

def call_until_refused(index):
    client.chat.completions.create(**request, max_tokens=300)
    try:
        while True:
            client.chat.completions.create(**request)
    except runtab.BudgetExceeded:
        pass
    except openai.APIStatusError as error:
        assert error.status_code == 402

with ThreadPoolExecutor(4) as executor:
    list(executor.map(call_until_refused, range(4)))
"""
TYPESCRIPT_CALLER = """
import OpenAI from "openai";
import { BudgetExceeded, init } from "./src/index.ts";

init();
const client = new OpenAI();
const request = { model: "gpt-4o", messages: [{ role: "user", content: "typescript" }] };
await Promise.all([true, true, false, false].map(async (stream) => {
  await client.chat.completions.create({ ...request, max_tokens: 300 });
  try {
    for (;;) {
      const reply = await client.chat.completions.create({ ...request, stream });
      if (stream) await Array.fromAsync(reply);
    }
  } catch (error) {
    if (!(error instanceof BudgetExceeded)) throw error;
  }
}));
"""


@pytest.mark.cluster
def test_python_typescript_and_gateway_callers_use_one_budget_without_exceeding_it(node, tracker):
    tracker.post("/budgets", {"agent": "fleet", "period": "total", "limit_usd": str(LIMIT_USD), "action": "stop"})
    first_calls = threading.Barrier(4 * len(CALLERS), timeout=120)

    def reply_once_all_have_called(request):
        if request.body.get("max_tokens"):
            first_calls.wait()
        return Reply("Hello.", output_tokens=200)

    with Provider(reply_once_all_have_called) as provider, start_gateway(tracker, provider.url) as gateway:
        env = tracker.agent_env | provider.env | {"RUNTAB_AGENT": "fleet"}
        commands = [
            (sys.executable, "-c", PYTHON_CALLER, "python"),
            (sys.executable, "-c", PYTHON_CALLER, "gateway", f"{gateway.url}/openai/v1", tracker.key),
            ("node", "--eval", TYPESCRIPT_CALLER),
        ]
        with ThreadPoolExecutor() as executor:
            list(executor.map(lambda command: run_program(*command, cwd=PACKAGE_DIRECTORY, env=env), commands))

    assert {call.request.messages[0].text for call in provider.billed} == set(CALLERS)
    assert LIMIT_USD * Decimal("0.9") <= provider.bill_usd <= LIMIT_USD
    wait_until(lambda: Decimal(tracker.get("/usage")["totals"]["cost_usd"]) == provider.bill_usd)
