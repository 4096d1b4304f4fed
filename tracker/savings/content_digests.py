"""Reduces a step's content to the hashes and sizes that the analysis needs, so that it need not stay in memory."""

from itertools import accumulate, takewhile
from typing import Any, NamedTuple

import orjson

from runtab.core.providers.tool_definitions import TOOL_SIZES_ATTRIBUTE, measure_tool_definitions

_SYSTEM_ROLES = ("system", "developer")
_TRUNCATION_MARKER = b"[cut: "
_OTLP_DEFINITION_ATTRIBUTES = ("gen_ai.tool.definitions", "llm.tools", "ai.prompt.tools")
_REPLY_HASH_CHARACTERS = 100  # never truncated

type Content = dict[str, Any]


class PromptDigest(NamedTuple):
    """A prompt's messages. The SDK stores only those that follow an earlier prompt; OTLP sources send them all."""

    omitted_count: int  # the messages that an earlier prompt contained, and that were not stored again
    system_count: int
    system_hash: int
    system_bytes: int
    turn_hashes: list[int]  # the item at index `n` is the hash of the first `n + 1` messages after the system prompt
    first_turn_hash: int  # equals `ModelDigest.reply_hash` of the call that this prompt continues
    size_bytes: int
    is_truncated: bool

    @property
    def message_count(self) -> int:
        return self.omitted_count + self.system_count + len(self.turn_hashes)


class ModelDigest(NamedTuple):
    prompt: PromptDigest | None = None
    reply_hash: int | None = None
    requested_tools: tuple[str, ...] = ()
    tokens_by_defined_tool: dict[str, int] | None = None


class ToolDigest(NamedTuple):
    input_hash: int | None = None
    output_hash: int | None = None
    output_bytes: int | None = None
    is_truncated: bool = False


EMPTY_MODEL_DIGEST = ModelDigest()
EMPTY_TOOL_DIGEST = ToolDigest()


def digest_model_content(content: Content) -> ModelDigest:
    attributes = content["attributes"] if isinstance(content.get("attributes"), dict) else {}
    prompt = _get_messages(content.get("input"))
    reply = _get_messages(content.get("output"))
    if not (prompt or reply or attributes):
        return EMPTY_MODEL_DIGEST
    return ModelDigest(
        prompt=_digest_prompt(prompt, attributes.get("earlier_messages")) if prompt else None,
        reply_hash=_hash_reply(reply[0]) if reply else None,
        requested_tools=tuple(str(call.get("name")) for message in reply for call in _get_tool_calls(message)),
        tokens_by_defined_tool=_measure_defined_tools(attributes),
    )


def digest_tool_content(content: Content) -> ToolDigest:
    input_hash = hash(orjson.dumps(content["input"])) if "input" in content else None
    if "output" not in content:
        return ToolDigest(input_hash)
    output = orjson.dumps(content["output"])
    return ToolDigest(input_hash, hash(output), len(output), is_truncated=_TRUNCATION_MARKER in output)


def _get_messages(value: Any) -> list[Content]:
    """Return the messages in `value`, or none if it is not a list of messages. A truncated list has a text too."""
    return [item for item in value if isinstance(item, dict) and "role" in item] if isinstance(value, list) else []


def _get_tool_calls(message: Content) -> list[Content]:
    calls = message.get("tool_calls")
    return [call for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []


def _digest_prompt(messages: list[Content], omitted_count: Any) -> PromptDigest:
    encoded_messages = [orjson.dumps(message) for message in messages]
    system_count = len(list(takewhile(lambda message: message["role"] in _SYSTEM_ROLES, messages)))
    system = b"".join(encoded_messages[:system_count])
    turns = encoded_messages[system_count:]
    return PromptDigest(
        omitted_count=omitted_count if isinstance(omitted_count, int) else 0,
        system_count=system_count,
        system_hash=hash(system),
        system_bytes=len(system),
        turn_hashes=list(accumulate(map(hash, turns), lambda prefix_hash, turn_hash: hash((prefix_hash, turn_hash)))),
        first_turn_hash=_hash_reply(messages[system_count]) if turns else 0,
        size_bytes=sum(map(len, encoded_messages)),
        is_truncated=any(_TRUNCATION_MARKER in message for message in encoded_messages),
    )


def _hash_reply(message: Content) -> int:
    call_ids = [str(call.get("id")) for call in _get_tool_calls(message)]
    return hash((str(message.get("content"))[:_REPLY_HASH_CHARACTERS], *call_ids))


def _measure_defined_tools(attributes: Content) -> dict[str, int]:
    sizes = attributes.get(TOOL_SIZES_ATTRIBUTE)
    for name in _OTLP_DEFINITION_ATTRIBUTES:
        if tools := attributes.get(name):
            sizes = measure_tool_definitions(tools.encode() if isinstance(tools, str) else orjson.dumps(tools))
    tokens_by_name = {}
    for size in sizes if isinstance(sizes, list) else ():
        match size:
            case {"name": str(name), "tokens": int(tokens)} if tokens > 0:
                tokens_by_name[name] = tokens
    return tokens_by_name
