"""Builders for the steps of agents that waste money."""

from tests.support.steps import make_agent_step, make_model_step, make_tool_step
from tracker.common.timestamps import SECOND_US, now_us

SONNET = "claude-sonnet-4-5"


def make_conversation_steps(
    input_token_counts, *, agent="bot", model=SONNET, gap_s=2, start_us=None, is_loop=False, usage=(), **run_fields
):
    """Return a run as the SDK reports it: model calls that store only new messages, each followed by a tool."""
    start_us = start_us or now_us() - (len(input_token_counts) + 1) * gap_s * SECOND_US
    root = make_agent_step(agent, start_us=start_us, seconds=len(input_token_counts) * gap_s, **run_fields)
    steps = [root]
    messages = [{"role": "user", "content": f"Question {root['id']}"}]
    for index, input_tokens in enumerate(input_token_counts):
        call_start_us = start_us + index * gap_s * SECOND_US
        reply = {"role": "assistant", "content": f"Reply {index} of {root['id']}"}
        call = {"usage": {"input_tokens": input_tokens, "output_tokens": 100, **dict(usage)}}
        fields = {"input": messages, "output": [reply], "attributes": {"earlier_messages": max(0, 2 * index - 1)}}
        steps.append(make_model_step(root, model=model, call=call, start_us=call_start_us, **fields))
        tool_fields = {"input": {"page": 0 if is_loop else index}, "start_us": call_start_us + SECOND_US}
        if is_loop:
            tool_fields |= {"status": "error", "error_type": "NotFound", "error_message": f"Request {index} failed"}
        steps.append(make_tool_step(root, **tool_fields))
        messages = [reply, {"role": "tool", "content": "A result"}]
    return steps


def make_runaway_steps(agent="bot"):
    """Return a run of 330 calls that loops for about $296, and then fails."""
    token_counts = [2000 + 1076 * index for index in range(330)]
    return make_conversation_steps(token_counts, agent=agent, model="claude-opus-4-6", is_loop=True, status="error")
