"""Parses a step's input or output, which can be any JSON value, into chat messages for display."""

from typing import Any, NamedTuple

import orjson

_TEXT_PART_TYPES = ("text", "input_text", "output_text")


class ToolCall(NamedTuple):
    name: str
    arguments: str


class Message(NamedTuple):
    role: str
    text: str
    tool_calls: list[ToolCall]
    extra_json: str  # all other fields, so that the page hides nothing


def parse_messages(content: Any) -> list[Message]:
    """Return the messages in `content`, or an empty list unless it is a message or a list of only messages."""
    items = content if isinstance(content, list) else [content]
    if not all(isinstance(item, dict) and isinstance(item.get("role"), str) for item in items):
        return []
    return [_parse_message(item) for item in items]


def format_json_value(value: Any) -> str:
    """Return a string unchanged, None as an empty string, and any other value as indented JSON."""
    if isinstance(value, str):
        return value
    return "" if value is None else orjson.dumps(value, option=orjson.OPT_INDENT_2).decode()


def _parse_message(item: dict[str, Any]) -> Message:
    fields = {key: value for key, value in item.items() if key not in ("role", "tool_call_id") and value is not None}
    body = fields.pop("content", None) or fields.pop("parts", None)
    tool_calls = fields.pop("tool_calls") if isinstance(fields.get("tool_calls"), list) else []
    return Message(
        role=item["role"],
        text="\n\n".join(map(_format_part, body)) if isinstance(body, list) else format_json_value(body),
        tool_calls=[_parse_tool_call(call) for call in tool_calls],
        extra_json=format_json_value(fields or None),
    )


def _format_part(part: Any) -> str:
    if isinstance(part, dict) and part.get("type") in _TEXT_PART_TYPES:
        return format_json_value(part.get("text", part.get("content")))
    return format_json_value(part)


def _parse_tool_call(call: Any) -> ToolCall:
    if isinstance(call, dict) and isinstance(call.get("function"), dict):
        call = call["function"]
    if isinstance(call, dict) and "name" in call and "arguments" in call:
        return ToolCall(name=format_json_value(call["name"]), arguments=format_json_value(call["arguments"]))
    return ToolCall(name="", arguments=format_json_value(call))
