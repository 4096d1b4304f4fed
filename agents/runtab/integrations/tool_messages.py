"""Derives tool steps from messages: one model call requests a tool call, and a later one carries its result."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from itertools import dropwhile, takewhile
from time import time_ns
from typing import Any, NamedTuple

from runtab.client import get_client
from runtab.core.providers.json_utils import dump_json
from runtab.core.providers.messages import Message, ToolCall
from runtab.core.providers.request import ModelRequest
from runtab.core.tool_history import ALL_TRACES, RecordedCall
from runtab.integrations.base import Integration
from runtab.step_data import Scope, StepData
from runtab.tools.recorder import end_tool_step
from runtab.tools.result import FLAGGED_RESULT, UNKNOWN_TOOL, Failure, find_failure, parse_json_text
from runtab.tools.tool_step import UNKNOWN_TOOL_NAME, ToolStep, initialize_tool_step

# How programs commonly begin a result that reports a failure. The group is the name of an exception class.
_FAILURE_PREFIX = re.compile(
    r"\s*(?:(?:Error: )?((?:[A-Z]\w*)?[a-z](?:Error|Exception))[:(]"
    r"|(?i:(?:tool )?(?:error|exception|failed)\s*:|error (?:executing|calling|invoking|running)\b|an error occurred\b)"
    r"|Traceback \(most recent call last\))"
)

_client = get_client()


class _PendingRequest(NamedTuple):
    """A tool call in a model's reply, whose result has not been seen."""

    call: ToolCall
    reply_ids: frozenset[str]  # of all the tool calls in that reply
    reply_names: frozenset[str]
    scope: Scope
    parent_id: str
    model_start_us: int  # the caller of a stream can start a tool before the stream ends
    model_end_us: int


class ToolMessagesIntegration(Integration):
    """Patches nothing: `Attempt` passes it the messages of each model call."""

    name = "tool_messages"

    def install(self) -> None:
        pass


def record_tool_results(request: ModelRequest, model_step: StepData) -> None:
    """Record a step for each new tool result in `request`, unless a decorator or a framework recorded that call."""
    results = _get_new_results(request.messages)
    if not (results or request.tools) or not _is_enabled():
        return
    history = _client.tool_history
    trace_key = _get_trace_key(model_step)
    if request.tools:
        history.watch_trace(trace_key)
    for key, result in _pair_results(results, request.messages):
        pending: _PendingRequest | None = history.pop_pending_request((trace_key, key))
        if pending is None:
            continue
        step = ToolStep("tool", pending.call.name)
        initialize_tool_step(step, parse_json_text(pending.call.arguments))
        recorded_calls = history.get_recorded_calls(trace_key, pending.model_start_us)
        if recorded_calls is not None and not any(_is_same_call(call, pending, step) for call in recorded_calls):
            _end_derived_step(step, pending, result, request.tools)


def record_tool_requests(messages: list[Message], model_step: StepData) -> None:
    """Store the tool calls in a model's reply, until a later request has their results."""
    calls = [call for message in messages for call in message.tool_calls]
    if not calls or not _is_enabled():
        return
    trace_key = _get_trace_key(model_step)
    _client.tool_history.watch_trace(trace_key)  # the request may have referred to cached tool definitions
    # Outside any run, the tool becomes a child of the model call, so that it is not a run of its own.
    parent = next((step for step in model_step.iter_ancestors() if step.kind != "model"), model_step)
    reply_ids = frozenset(call.id for call in calls if call.id)
    reply_names = frozenset(call.name for call in calls)
    now_us = time_ns() // 1000
    for key, call in _iter_keyed_calls(calls):
        pending = _PendingRequest(call, reply_ids, reply_names, parent.scope, parent.id, model_step.start_us, now_us)
        _client.tool_history.add_pending_request((trace_key, key), pending)


def _is_enabled() -> bool:
    return ToolMessagesIntegration.name not in _client.config.disabled_integrations


def _get_trace_key(model_step: StepData) -> str:
    is_in_run = any(step.kind != "model" for step in model_step.iter_ancestors())
    return model_step.scope.trace_id if is_in_run else ALL_TRACES


def _iter_keyed_calls(calls: Iterable[ToolCall]) -> Iterator[tuple[Hashable, ToolCall]]:
    """Yield each call of one reply with a key that it also has when the reply is sent back as history."""
    counts: Counter[Hashable] = Counter()
    for call in calls:
        identity = call.id or (call.name, hash(call.arguments))
        yield (identity, counts[identity]), call
        counts[identity] += 1


def _get_new_results(messages: list[Message]) -> list[Message]:
    """Return the tool results that follow the last reply."""
    results = []
    for message in reversed(messages):
        if message.role == "assistant":
            break
        if message.role == "tool":
            results.append(message)
    return results[::-1]


def _pair_results(results: list[Message], messages: list[Message]) -> Iterator[tuple[Hashable, Message]]:
    """Yield each of `results` with the key of its call in the last reply of `messages`.

    A Gemini result may have its tool's name in place of an id. A request that continues a stored conversation has
    results, and no reply.
    """
    if not results:
        return
    from_last_reply = dropwhile(lambda message: message.role != "assistant", reversed(messages))
    reply = list(takewhile(lambda message: message.role == "assistant", from_last_reply))
    calls_by_key = dict(_iter_keyed_calls(call for message in reversed(reply) for call in message.tool_calls))
    for result in results:
        reference = result.tool_call_id
        key: Hashable = (reference, 0)
        if key not in calls_by_key:
            key = next((key for key, call in calls_by_key.items() if reference in (call.id, call.name)), key)
        calls_by_key.pop(key, None)
        yield key, result


def _is_same_call(recorded: RecordedCall, pending: _PendingRequest, step: ToolStep) -> bool:
    """Compare by the call id, else by the name, else by the arguments: a function's name may not be its tool's."""
    if recorded.call_id in pending.reply_ids:
        return recorded.call_id == pending.call.id
    if recorded.name in pending.reply_names:
        return recorded.name == pending.call.name
    return recorded.input_hash == step.input_hash


def _end_derived_step(step: ToolStep, pending: _PendingRequest, result: Message, tools: list[Any]) -> None:
    """End `step`, which lasts from the reply that requested it until the request that has its result."""
    step.parent = None
    step.scope = pending.scope
    step.start_us = pending.model_end_us
    step.fields["parent_id"] = pending.parent_id
    step.fields["attributes"] = {"derived_from": "messages"}
    if (limits := step.scope.limits) and limits.step_limits:
        with _client.budgets.local_lock:
            limits.count_step()  # if `max_steps` is reached, the model call that carries the result is rejected
    text = "\n".join(result.texts)
    value = parse_json_text(text)
    if failure := _find_result_failure(text, value, result.is_error):
        if tools and dump_json(step.name) not in dump_json(tools):
            step.name = UNKNOWN_TOOL_NAME
            failure = Failure(UNKNOWN_TOOL, failure.message)
        step.fail(failure.error_type, failure.message)
        value = text
    end_tool_step(step, value, None)


def _find_result_failure(text: str, value: Any, is_flagged: bool) -> Failure | None:
    if match := _FAILURE_PREFIX.match(text):
        return Failure(match[1] or FLAGGED_RESULT, text)
    return find_failure(value) or (Failure(FLAGGED_RESULT, text) if is_flagged else None)
