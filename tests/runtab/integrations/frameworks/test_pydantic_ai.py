import pytest
from pydantic_ai import ApprovalRequired, DeferredToolRequests, DeferredToolResults, RunContext

from tests.support.frameworks import create_pydantic_agent
from tests.support.tool_script import ANSWER, QUESTION, build_script, format_tree


def refund(context: RunContext, order: int) -> str:
    if not context.tool_call_approved:
        raise ApprovalRequired
    return "refunded"


def test_tool_that_needs_approval_counts_once_under_inferred_agent_name(fake_tracker, provider):
    provider.script = build_script([("refund", {"order": 7}, "call_1")])
    support_agent = create_pydantic_agent(provider.url, [refund], None, output_type=[str, DeferredToolRequests])
    history = support_agent.run_sync(QUESTION).all_messages()
    approvals = DeferredToolResults(approvals={"call_1": True})
    support_agent.run_sync(message_history=history, deferred_tool_results=approvals)
    assert fake_tracker.get_step("tool")["output"] == "refunded"
    assert format_tree(fake_tracker.get_steps("agent")) == ["support_agent", "support_agent"]
    assert fake_tracker.get_steps("agent")[-1]["output"] == ANSWER


async def test_unhandled_tool_error_fails_tool_and_run(fake_tracker, provider):
    def divide() -> float:
        return 1 / 0

    provider.script = build_script([("divide", {})])
    with pytest.raises(ZeroDivisionError):
        await create_pydantic_agent(provider.url, [divide], "bot").run(QUESTION)
    expected_tree = ["bot error:ZeroDivisionError", "bot/model", "bot/divide error:ZeroDivisionError"]
    assert format_tree(fake_tracker.get_steps()) == expected_tree
