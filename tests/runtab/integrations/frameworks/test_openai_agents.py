import asyncio

import pytest

import agents
import runtab
from tests.support.frameworks import create_openai_agent, run_openai_agents
from tests.support.tool_script import build_script, format_tree


def get_invoice() -> str:
    """Return an invoice."""
    return "$5"


@pytest.mark.parametrize("is_streamed", [False, True])
async def test_agent_that_receives_handoff_is_sub_agent(fake_tracker, provider, is_streamed):
    provider.script = build_script([("transfer_to_billing", {})], [("get_invoice", {})])
    billing = create_openai_agent(provider.url, [get_invoice], "billing")
    with runtab.run("triage"):
        await run_openai_agents(is_streamed, provider.url, [], "triage", handoffs=[billing])
    assert format_tree(fake_tracker.get_steps()) == [
        "triage",
        "triage/model",
        "triage/transfer_to_billing",
        "triage/billing",
        "triage/billing/model",
        "triage/billing/get_invoice",
        "triage/billing/model",
    ]
    assert [step["agent"] for step in fake_tracker.get_steps("model")] == ["triage", "billing", "billing"]


async def test_agent_used_as_tool_is_sub_agent(fake_tracker, provider):
    provider.script = build_script([("ask_billing", {"input": "How much?"})])
    tool = create_openai_agent(provider.url, [], "billing").as_tool("ask_billing", "Ask about invoices.")
    await run_openai_agents(False, provider.url, [tool], "triage")
    assert "triage/ask_billing/billing/model" in format_tree(fake_tracker.get_steps())
    assert [step["agent"] for step in fake_tracker.get_steps("model")] == ["triage", "billing", "triage"]


@pytest.mark.parametrize("decorate", [lambda function: function, runtab.tool], ids=["plain", "decorated"])
async def test_tool_timeout_is_failure(fake_tracker, provider, decorate):
    async def hang() -> None:
        await asyncio.Event().wait()

    provider.script = build_script([("hang", {})])
    await run_openai_agents(False, provider.url, [agents.function_tool(decorate(hang), timeout=0.05)], "bot")
    assert format_tree(fake_tracker.get_steps("tool")) == ["hang error:ToolTimeout"]
