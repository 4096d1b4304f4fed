"""Scripts the fake provider to request tool calls, and formats the steps that result."""

from runtab.testing import Reply, ToolCall

MAX_OUTPUT_TOKENS = 100
QUESTION = "1 + 2?"
ANSWER = "It is 3."


def build_script(*turns):
    """Return a script that makes the tool calls of each turn, as (name, arguments) pairs, and then answers."""
    remaining_turns = iter(turns)

    def build_reply(request):
        if calls := next(remaining_turns, None):
            return Reply(tool_calls=[ToolCall(*call) for call in calls], output_tokens=MAX_OUTPUT_TOKENS)
        return ANSWER

    return build_reply


def format_tree(steps):
    """Return each step as its path from the root, with any status other than ok, in the order of their starts."""
    steps_by_id = {step["id"]: step for step in steps}

    def format_path(step):
        parent = steps_by_id.get(step["parent_id"])
        label = "model" if step["kind"] == "model" else step["name"]
        return f"{format_path(parent)}/{label}" if parent else label

    return [
        format_path(step) + ("" if step["status"] == "ok" else f" {step['status']}:{step['error_type']}")
        for step in sorted(steps, key=lambda step: step["start_us"])
    ]
