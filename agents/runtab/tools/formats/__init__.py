"""The formats in which providers declare tools, request calls and accept results. Each module is a `ToolFormat`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from runtab.tools.formats import anthropic, gemini, openai_chat, openai_responses
from runtab.tools.formats.base import ToolFormat, ToolRequest
from runtab.tools.result import get_field

FORMATS: dict[str, ToolFormat] = {
    "openai": openai_chat,
    "openai-responses": openai_responses,
    "anthropic": anthropic,
    "gemini": gemini,
}

_CHOICE_FIELDS = ("choices", "candidates")  # a conversation continues with the first choice
_CONTAINER_FIELDS = ("message", "tool_calls", "output", "parts", "content")
_REPLY_FIELDS = (*_CHOICE_FIELDS, *_CONTAINER_FIELDS, "role", "type", "text", "promptFeedback", "finishReason")


class ReplyRequests(NamedTuple):
    tool_format: ToolFormat
    requests: list[ToolRequest]


def get_format(provider: str) -> ToolFormat:
    if provider not in FORMATS:
        raise ValueError(f"There is no tool format named {provider!r}. Use one of: {', '.join(FORMATS)}.")
    return FORMATS[provider]


def parse_reply(reply: Any) -> ReplyRequests:
    """Find the tool requests in a response, a message, a list of calls or one call, and detect their format.

    Raise `TypeError` for any other value, so that the caller cannot mistake it for a reply without tool calls.
    """
    items = _extract_items(reply)
    for tool_format in FORMATS.values():
        if requests := [_normalize_request(request) for request in map(tool_format.parse_request, items) if request]:
            return ReplyRequests(tool_format, requests)
    if isinstance(reply, list | tuple) or any(_has_field(reply, name) for name in _REPLY_FIELDS):
        return ReplyRequests(openai_chat, [])
    raise TypeError(f"Expected a model's finished reply, but got {type(reply).__name__}.")


def _normalize_request(request: ToolRequest) -> ToolRequest:
    """A provider can omit the name or the id."""
    return ToolRequest(str(request.name or ""), request.arguments, request.id or "")


def _extract_items(reply: Any) -> list[Any]:
    """Descend through the containers in `reply` to the items that can be tool calls."""
    if isinstance(reply, list | tuple):
        return list(reply)
    for name in _CHOICE_FIELDS:
        if choices := get_field(reply, name):
            if _has_field(choices[0], "delta"):
                raise TypeError("Expected a model's finished reply, but got one chunk of a stream.")
            return _extract_items(choices[0])
    for name in _CONTAINER_FIELDS:
        container = get_field(reply, name)
        if container and not isinstance(container, str | bytes):
            return _extract_items(container)
    return [reply]


def _has_field(source: Any, name: str) -> bool:
    """Unlike `hasattr`, this ignores properties, such as the `content` and `text` of a raw HTTP response."""
    return name in (source if isinstance(source, Mapping) else getattr(source, "__dict__", ()))
