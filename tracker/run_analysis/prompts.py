"""Reassembles the whole prompt of a model call.

The SDK stores only the messages that follow an earlier call's prompt, and the number that it omitted as the attribute
`earlier_messages`. The system messages are stored again only if they changed.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched, takewhile
from typing import Any, NamedTuple

from django.db.models import Q

from tracker.common.json_values import wrap_in_list
from tracker.runs.content import load_steps_content
from tracker.runs.models import SDK_SOURCE, Kind, Run, Step

MAX_EARLIER_CALLS = 2000
MAX_EARLIER_RUNS = 200  # of the same conversation

_CONTENT_BATCH_SIZE = 100
_SYSTEM_ROLES = ("system", "developer")
_CUT_MARKER = re.compile(r"… \[cut: ([\d,]{1,12}) items\]")  # replaces the middle of a list that was too large


class Prompt(NamedTuple):
    messages: list[Any]
    missing_count: int  # the earlier messages that no stored step has


@dataclass(slots=True)
class _Call:
    """A model call's prompt, as a linked list of the messages that each call added."""

    step: Step
    previous: _Call | None
    system_messages: list[Any]
    new_turns: list[Any]
    turn_count: int  # of the whole prompt, without `system_messages`
    reply_keys: set[str]


def get_earlier_message_count(content: dict[str, Any]) -> int:
    """Return how many messages of the prompt a step's `content` omits."""
    attributes = content.get("attributes")
    count = attributes.get("earlier_messages") if isinstance(attributes, dict) else 0
    return count if isinstance(count, int) and count > 0 else 0


def assemble_prompt(run: Run, step: Step) -> Prompt:
    """Return the prompt of `step`, from its own input and those of earlier calls in its run and conversation."""
    [(_, content)] = _load_contents([step])
    calls_by_message_count: defaultdict[int, list[_Call]] = defaultdict(list)
    if get_earlier_message_count(content):
        for earlier_step, earlier_content in _load_contents(_find_earlier_calls(run, step)):
            if "input" in earlier_content:
                earlier = _link_call(earlier_step, earlier_content, calls_by_message_count)
                # A later call omits the system messages too, unless it has different ones.
                for count in {earlier.turn_count, earlier.turn_count + len(earlier.system_messages)}:
                    calls_by_message_count[count].append(earlier)

    call = _link_call(step, content, calls_by_message_count)
    chain = [call]
    while previous := chain[-1].previous:
        chain.append(previous)
    turns = [message for member in reversed(chain) for message in member.new_turns]
    return Prompt([*call.system_messages, *turns], missing_count=call.turn_count - _count_messages(turns))


def _find_earlier_calls(run: Run, step: Step) -> list[Step]:
    """Return the latest calls that could have preceded `step`, oldest first."""
    run_ids = [run.id]
    if run.conversation:
        earlier_runs = Run.objects.filter(
            ~Q(conversation=""), project=run.project_id, conversation=run.conversation, started_us__lte=step.started_us
        )
        run_ids += earlier_runs.order_by("-started_us").values_list("id", flat=True)[:MAX_EARLIER_RUNS]
    calls = Step.objects.filter(
        run__in=run_ids, kind=Kind.MODEL, source=SDK_SOURCE, content_key__gt=0, started_us__lte=step.started_us
    )
    calls = calls.exclude(id=step.id).only("run", "span_id", "parent_id", "agent", "content_key")
    return list(calls.order_by("-started_us", "-id")[:MAX_EARLIER_CALLS])[::-1]


def _load_contents(steps: list[Step]) -> Iterator[tuple[Step, dict[str, Any]]]:
    for batch in batched(steps, _CONTENT_BATCH_SIZE, strict=False):
        content_by_step_id = load_steps_content(batch)
        yield from ((step, content_by_step_id.get(step.id, {})) for step in batch)


def _link_call(step: Step, content: dict[str, Any], calls_by_message_count: dict[int, list[_Call]]) -> _Call:
    messages = wrap_in_list(content.get("input"))
    system_messages = list(takewhile(lambda message: _get_role(message) in _SYSTEM_ROLES, messages))
    new_turns = messages[len(system_messages) :]
    earlier_count = get_earlier_message_count(content)
    candidates = calls_by_message_count.get(earlier_count, []) if earlier_count else []
    if system_messages:
        candidates = [call for call in candidates if call.turn_count == earlier_count]
    previous = _choose_previous_call(step, new_turns, candidates)
    if previous and previous.turn_count != earlier_count:
        system_messages = previous.system_messages
    return _Call(
        step=step,
        previous=previous,
        system_messages=system_messages,
        new_turns=new_turns,
        turn_count=(previous.turn_count if previous else earlier_count) + _count_messages(new_turns),
        reply_keys=_get_reply_keys(wrap_in_list(content.get("output"))),
    )


def _choose_previous_call(step: Step, new_turns: list[Any], candidates: list[_Call]) -> _Call | None:
    """Return the candidate whose reply `new_turns` begins with or, if that is ambiguous, the closest one.

    A candidate whose reply differs is accepted only if it is the agent's only one: a wrong history is worse than none.
    """
    resent_turns = list(takewhile(lambda message: _get_role(message) == "assistant", new_turns))
    resent_keys = _get_reply_keys(resent_turns)
    if matches := [call for call in candidates if not resent_keys.isdisjoint(call.reply_keys)]:
        return max(reversed(matches), key=lambda call: call.step.parent_id == step.parent_id)
    own_calls = [call for call in candidates if call.step.agent == step.agent and call.reply_keys]
    own_calls = [call for call in own_calls if call.step.parent_id == step.parent_id] or own_calls
    return own_calls[0] if len(own_calls) == 1 else None


def _get_reply_keys(messages: list[Any]) -> set[str]:
    """Return the tool calls of `messages` or, for a message without any, its text."""
    keys: set[str] = set()
    for message in messages:
        if isinstance(message, dict):
            tool_calls = [call for call in wrap_in_list(message.get("tool_calls")) if isinstance(call, dict)]
            keys.update(str(call.get("id") or call) for call in tool_calls)
            if not tool_calls and message.get("content"):
                keys.add(str(message["content"]).strip())
    return keys


def _count_messages(messages: list[Any]) -> int:
    markers = (_CUT_MARKER.fullmatch(message) if isinstance(message, str) else None for message in messages)
    return sum(int(marker[1].replace(",", "") or 1) if marker else 1 for marker in markers)


def _get_role(message: Any) -> Any:
    return message.get("role") if isinstance(message, dict) else None
