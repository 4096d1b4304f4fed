"""A run that retries one failing tool call until it has 662 steps, and ordinary runs of the same agent."""

from tests.support.steps import make_agent_step, make_model_step, make_tool_step
from tracker.common.timestamps import HOUR_US, SECOND_US, now_us

ERROR_MESSAGE = "The warehouse API rejected the token"


def make_agent_run(iteration_count, start_us, **tool_fields):
    """Return a root step, `iteration_count` pairs of a model call and a tool call, and a last model call."""
    root = make_agent_step("restocker", start_us=start_us, seconds=4 * iteration_count + 3, user="acme")
    steps = [root]
    for index in range(iteration_count + 1):
        call_start_us = start_us + 4 * index * SECOND_US + 1
        steps.append(
            make_model_step(
                root,
                input_tokens=1500 + 350 * index,
                output_tokens=120,
                start_us=call_start_us,
                seconds=2.5,
                input=[{"role": "user", "content": "Restock the Lisbon shelf"}],
            )
        )
        if index < iteration_count:
            tool_start_us = call_start_us + 3 * SECOND_US
            steps.append(make_tool_step(root, "get_stock", start_us=tool_start_us, input={"sku": 7}, **tool_fields))
    return steps


def send_looping_run(api):
    """Send three ordinary runs, with 1, 2 and 3 tool calls, and then the looping run. Return the latter's steps."""
    for iteration_count in (1, 2, 3):
        api.send(*make_agent_run(iteration_count, now_us() - 2 * HOUR_US))
    failure = {"status": "error", "error_type": "PermissionError", "error_message": ERROR_MESSAGE}
    steps = make_agent_run(330, now_us() - HOUR_US, **failure)
    api.send(*steps)
    return steps
