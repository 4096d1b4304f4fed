"""Builds the request to a provider's token-count endpoint, which is free, from the body of a model request."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from runtab.core.providers.json_utils import JsonObject, dump_json

_RESPONSES_FIELDS = (
    "model",
    "input",
    "instructions",
    "conversation",
    "previous_response_id",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "reasoning",
    "text",
    "truncation",
)
_ANTHROPIC_FIELDS = ("model", "messages", "system", "tools", "tool_choice", "thinking", "output_config", "mcp_servers")
_VERTEX_FIELDS = ("contents", "systemInstruction", "tools")
_CONVERSE_FIELDS = ("messages", "system", "toolConfig")
_GEMINI_PATH = re.compile(r"(?P<resource>.*/(?P<model>models/[^/:]+))(:|%3A)(streamG|g)enerateContent")


class CountRequest(NamedTuple):
    path: str
    body: JsonObject
    count_field: str  # the field of the response that has the count


def build_count_request(path: str, body: JsonObject) -> CountRequest | None:
    """Return the request that counts the input of a POST to `path`, or None if no endpoint can count all of it."""
    if path.endswith("/responses") and not body.get("prompt"):
        return CountRequest(f"{path}/input_tokens", _select_fields(body, _RESPONSES_FIELDS), "input_tokens")
    if path.endswith("/chat/completions"):  # which has no count endpoint of its own
        count_path = f"{path.removesuffix('/chat/completions')}/responses/input_tokens"
        return CountRequest(count_path, _convert_chat_request(body), "input_tokens")
    if path.endswith("/v1/messages") and (body.get("thread") or {}).get("type") != "continue":
        return CountRequest(f"{path}/count_tokens", _select_fields(body, _ANTHROPIC_FIELDS), "input_tokens")
    if match := _GEMINI_PATH.fullmatch(path):
        count_path = f"{match['resource']}:countTokens"
        if "/publishers/" not in path:
            return CountRequest(count_path, {"generateContentRequest": body | {"model": match["model"]}}, "totalTokens")
        if not body.get("cachedContent"):
            return CountRequest(count_path, _select_fields(body, _VERTEX_FIELDS), "totalTokens")
    if path.endswith(("/converse", "/converse-stream")) and body.get("messages"):
        count_body = {"input": {"converse": _select_fields(body, _CONVERSE_FIELDS)}}
        return CountRequest(f"{path.rpartition('/')[0]}/count-tokens", count_body, "inputTokens")
    return None


def _select_fields(body: JsonObject, names: tuple[str, ...]) -> JsonObject:
    return {name: body[name] for name in names if name in body}


def _convert_chat_request(body: JsonObject) -> JsonObject:
    """Return a Responses request with all of the input of a Chat Completions request. Structure becomes JSON text."""
    items = [{"role": "user", "content": list(_iter_input_parts(message))} for message in body["messages"]]
    if definitions := _select_fields(body, ("tools", "functions", "response_format")):
        items.append({"role": "user", "content": [_build_text_part(definitions)]})
    return {"model": body["model"], "input": items}


def _iter_input_parts(message: JsonObject) -> Iterator[JsonObject]:
    content = message.get("content") or []
    parts: list[Any] = [content] if isinstance(content, str) else content
    for part in parts:
        part_type = part.get("type") if isinstance(part, dict) else None
        if part_type == "file":
            yield {"type": "input_file", **part["file"]}
        elif part_type == "image_url":
            image = part["image_url"]
            yield {"type": "input_image", "image_url": image["url"], "detail": image.get("detail", "auto")}
        elif part_type in (None, "text", "refusal"):
            yield _build_text_part(part[part_type] if part_type else part)
        else:
            yield part  # the endpoint rejects a part that it cannot count
    yield _build_text_part({name: value for name, value in message.items() if name != "content"})


def _build_text_part(value: Any) -> JsonObject:
    return {"type": "input_text", "text": value if isinstance(value, str) else dump_json(value).decode()}
