"""Normalizes the chat messages of every dialect and provider.

A normalized message has `role` and `content`, and may have `reasoning`, `tool_calls` and `tool_call_id`.
"""

from typing import Any, Literal

from tracker.common.json_values import wrap_in_list
from tracker.ingest.otlp.attribute_utils import get_path, parse_json_or_keep
from tracker.ingest.otlp.records import Attributes

type Message = dict[str, Any]
type _PartCategory = Literal["content", "reasoning", "tool_calls", "tool_results"]

_ROLE_ALIASES = {"model": "assistant", "ai": "assistant", "human": "user", "tool-response": "tool"}


def normalize_messages(value: Any, default_role: str) -> list[Message]:
    """Normalize one message or a list of messages. Return an empty list if `value` is neither."""
    items = value if isinstance(value, list) else [value]
    if not all(map(_is_message, items)):
        return []
    messages: list[Message] = []
    for item in items:
        for message in _normalize_message(item, default_role):
            if messages and _is_same_turn(messages[-1], message):
                _merge_message(messages[-1], message)
            else:
                messages.append(message)
    return messages


def prepend_instructions(instructions: Any, content: Any) -> list[Message]:
    """Return `content` as messages, preceded by a system message with `instructions` unless it starts with one.

    `content` is a list of normalized messages, or else becomes the content of one user message.
    """
    if isinstance(content, list) and all(isinstance(item, dict) and "role" in item for item in content):
        messages = content
    else:
        messages = [{"role": "user", "content": content}]
    if messages and messages[0]["role"] == "system":
        return messages
    return [*_normalize_message({"content": instructions}, "system"), *messages]


def unwrap_tool_result(result: Any) -> Any:
    """Return a tool's return value without the content block that a provider requires around it."""
    match result:
        case {"type": "text" | "json" | "error-text", "value": value} | [{"text": value}] | [{"json": value}]:
            return value
    return result


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and ("role" in item or "parts" in item or _is_responses_item(item))


def _is_responses_item(item: Attributes) -> bool:
    """Return whether `item` is one of the entries without a role that OpenAI's Responses API lists among messages."""
    return item.get("type") in ("function_call", "function_call_output", "reasoning")


def _is_same_turn(previous: Message, message: Message) -> bool:
    """Return whether two consecutive messages are parts of one assistant turn.

    OpenAI's Responses API emits a separate item for the reasoning, the text and each tool call of a turn.
    """
    return previous["role"] == message["role"] == "assistant" and not (previous["content"] and message["content"])


def _merge_message(target: Message, message: Message) -> None:
    if "tool_calls" in message:
        target.setdefault("tool_calls", []).extend(message.pop("tool_calls"))
    target.update({key: value for key, value in message.items() if value})


def _normalize_message(item: Attributes, default_role: str) -> list[Message]:
    """Return one message for each tool result in `item`, followed by one for the rest of its content."""
    content: Any
    if _is_responses_item(item):
        default_role = "assistant"
        content = [item]
    else:
        content = item.get("parts", item.get("content"))
    role = str(item.get("role") or default_role)

    parts: dict[_PartCategory, list[Any]] = {"content": [], "reasoning": [], "tool_calls": [], "tool_results": []}
    for raw_part in (*wrap_in_list(content), *wrap_in_list(parse_json_or_keep(item.get("tool_calls")))):
        category, part = _parse_part(raw_part)
        if part:
            parts[category].append(part)

    message: Message = {"role": _ROLE_ALIASES.get(role, role), "content": _join_parts(parts["content"])}
    if parts["reasoning"]:
        message["reasoning"] = _join_parts(parts["reasoning"])
    if parts["tool_calls"]:
        message["tool_calls"] = parts["tool_calls"]
    if tool_call_id := item.get("tool_call_id"):
        message["tool_call_id"] = tool_call_id

    tool_results = parts["tool_results"]
    if tool_results and not message["content"] and message.keys() == {"role", "content"}:
        return tool_results
    return [*tool_results, message]


def _parse_part(part: Any) -> tuple[_PartCategory, Any]:
    """Return the category and the normalized value of one part of a message."""
    if not isinstance(part, dict):
        return "content", part
    match part.get("type"):
        case "text" if isinstance(text := part.get("text", part.get("content")), str):
            return "reasoning" if part.get("thought") else "content", text
        case "reasoning" | "thinking" | "redacted_thinking":
            return "reasoning", _get_first_value(part, "content", "text", "thinking", "summary")
        case "tool_call" | "tool-call" | "tool_use" | "function_call":
            return "tool_calls", _parse_tool_call(part)
        case "tool_call_response" | "tool-result" | "tool_result" | "function_call_output":
            return "tool_results", _parse_tool_result(part)
    return _parse_part_by_keys(part)


def _parse_part_by_keys(part: Attributes) -> tuple[_PartCategory, Any]:
    """Parse a part that has no recognized `type`, such as one from Bedrock or Gemini."""
    match part:
        case {"function": dict(function)}:
            return "tool_calls", _parse_tool_call({**part, **function})
        case {"toolUse": dict(tool_call)} | {"function_call": dict(tool_call)}:
            return "tool_calls", _parse_tool_call(tool_call)
        case {"toolResult": dict(tool_result)} | {"function_response": dict(tool_result)}:
            return "tool_results", _parse_tool_result(tool_result)
        case {"reasoningContent": reasoning}:
            return "reasoning", get_path(reasoning, "reasoningText", "text")
        case {"text": str(text)} | {"type": "text", "content": str(text)}:
            return "reasoning" if part.get("thought") else "content", text
    return "content", part


def _parse_tool_call(part: Attributes) -> Attributes:
    return {
        "id": _get_tool_call_id(part),
        "name": _get_first_value(part, "name", "toolName"),
        "arguments": parse_json_or_keep(_get_first_value(part, "arguments", "input", "args")),
    }


def _parse_tool_result(part: Attributes) -> Message:
    content = unwrap_tool_result(_get_first_value(part, "response", "result", "output", "content"))
    return {"role": "tool", "content": content, "tool_call_id": _get_tool_call_id(part)}


def _get_tool_call_id(part: Attributes) -> Any:
    return _get_first_value(part, "call_id", "toolCallId", "toolUseId", "tool_use_id", "id")


def _get_first_value(part: Attributes, *keys: str) -> Any:
    """Return the value of the first of `keys` whose value is not None."""
    for key in keys:
        if (value := part.get(key)) is not None:
            return value
    return None


def _join_parts(parts: list[Any]) -> Any:
    """Join text parts into one string. If any part is not text, such as an image, return the parts unjoined."""
    if all(isinstance(part, str) for part in parts):
        return "\n".join(parts)
    return parts[0] if len(parts) == 1 else parts
