"""Finds prompt tokens that tools add needlessly: definitions that are never called, and oversized results."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from operator import attrgetter

import orjson

from tracker.savings.analyzed_runs import AnalyzedRun, ModelCall, StepSaving
from tracker.savings.models import SavingKind

MAX_RESULT_TOKENS = 4000
_MIN_BYTES_PER_TOKEN = 2

_get_start = attrgetter("started_us")


def find_called_tools(runs: list[AnalyzedRun]) -> dict[str, set[str]]:
    """Return the tools that each agent ran or requested. An agent with no record of either is omitted."""
    names_by_agent: defaultdict[str, set[str]] = defaultdict(set)
    for run in runs:
        for step in run.steps:
            if step.tool:
                names_by_agent[step.agent].add(step.name)
            elif step.call and step.call.digest.reply_hash is not None:
                names_by_agent[step.agent].update(step.call.digest.requested_tools)
    return dict(names_by_agent)


def find_unused_definitions(calls: list[ModelCall], called_tools: dict[str, set[str]]) -> Iterator[StepSaving]:
    """Yield the cost of each call's uncalled definitions. The subject is a JSON object of their tokens by name."""
    # Only a conversation's first call records its tools. Another call with a list of that size has the same list.
    definitions = {
        (call.step.agent, call.definition_tokens): call.digest.tokens_by_defined_tool
        for call in calls
        if call.digest.tokens_by_defined_tool and call.step.agent in called_tools
    }
    unused_definitions = {}
    for (agent, definition_tokens), tokens_by_name in definitions.items():
        if unused := {name: tokens for name, tokens in tokens_by_name.items() if name not in called_tools[agent]}:
            unused_definitions[agent, definition_tokens] = (orjson.dumps(unused).decode(), sum(unused.values()))
    for call in calls:
        subject, tokens = unused_definitions.get((call.step.agent, call.definition_tokens), ("", 0))
        if tokens := min(tokens, call.input_tokens):
            yield StepSaving(call.step, SavingKind.UNUSED_TOOLS, subject, call.calculate_prefix_cost(tokens), tokens)


def find_oversized_results(calls: list[ModelCall]) -> Iterator[StepSaving]:
    """Yield the cost of each result's tokens beyond `MAX_RESULT_TOKENS`, in the prompts after the first that has it."""
    excess_by_call: dict[ModelCall, Counter[str]] = {}
    for call in calls:
        if not call.previous:
            continue
        excess_by_tool = Counter(excess_by_call.get(call.previous))
        for name, tokens in excess_by_tool.items():
            nanos = call.calculate_prefix_cost(tokens)
            yield StepSaving(
                call.step, SavingKind.OVERSIZED_RESULTS, name, nanos, tokens, is_inferred=call.is_previous_inferred
            )
        for name, tokens in _estimate_new_results(call, call.previous):
            if tokens > MAX_RESULT_TOKENS:
                excess_by_tool[name] += tokens - MAX_RESULT_TOKENS
        if excess_by_tool:
            excess_by_call[call] = excess_by_tool


def _estimate_new_results(call: ModelCall, previous: ModelCall) -> Iterator[tuple[str, int]]:
    """Yield the name and tokens of each tool result between two calls, by dividing the prompt's growth among them."""
    reply_tokens = previous.usage["output_tokens"] - previous.usage.get("output_reasoning_tokens", 0)
    added_definition_tokens = call.definition_tokens - previous.definition_tokens
    added_tokens = call.input_tokens - previous.input_tokens - reply_tokens - added_definition_tokens
    if added_tokens <= MAX_RESULT_TOKENS:
        return
    tool_steps = call.step.run.tool_steps
    start_index = bisect_left(tool_steps, previous.step.started_us, key=_get_start)
    end_index = bisect_right(tool_steps, call.step.started_us, key=_get_start)
    results = [
        (step.name, step.tool)
        for step in tool_steps[start_index:end_index]
        if step.tool and step.agent == call.step.agent
    ]
    total_bytes = sum(digest.output_bytes or 1 for _, digest in results)
    for name, digest in results:
        tokens = added_tokens * (digest.output_bytes or 1) // total_bytes
        if digest.output_bytes and not digest.is_truncated:  # a user's message may be most of the growth
            tokens = min(tokens, digest.output_bytes // _MIN_BYTES_PER_TOKEN)
        yield name, tokens
