"""Anthropic's Messages API."""

import re
from typing import Any

from runtab.core.providers import anthropic_usage
from runtab.core.providers.json_utils import JsonObject, get_count, get_object
from runtab.core.providers.messages import Message
from runtab.core.providers.request import (
    DEFAULT_MAX_SEARCHES,
    PROVIDER_TOOL_INPUT_TOKENS,
    ModelRequest,
    select_cache_write_keys,
)
from runtab.core.providers.response import ResponseParser

_PROVIDER_TOOL_PREFIXES = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor")
_PROVIDER_TOOL_BLOCK_TYPES = ("server_tool_use", "mcp_tool_use")
_BUILT_IN_TOOL_TOKENS = 1_500  # for a tool whose definition the provider adds, such as bash or computer use


def parse_request(body: JsonObject) -> ModelRequest:
    messages = _parse_messages("system", body["system"]) if body.get("system") else []
    for message in body["messages"]:
        messages += _parse_messages(message["role"], message["content"])
    request = ModelRequest(str(body["model"]), messages)
    # A `max_tokens` of 0 is a valid cap: the call only writes the prompt cache.
    request.max_output_tokens = 0 if body.get("max_tokens") in (0, "0") else get_count(body, "max_tokens") or None
    request.tools = body.get("tools") or []
    request.output_format = body.get("output_config") or body.get("output_format")
    request.context = anthropic_usage.parse_context(body)
    request.stored_conversation_id = (body.get("thread") or {}).get("previous_message_id")
    request.cache_write_keys = _get_cache_write_keys(body)
    if request.tools or body.get("mcp_servers"):
        _add_tool_allowances(request, has_mcp_servers=bool(body.get("mcp_servers")))
    return request


def _add_tool_allowances(request: ModelRequest, has_mcp_servers: bool) -> None:
    """Set the input tokens and the searches that the provider may add for the built-in tools of `request`."""
    built_in_tools = [tool for tool in request.tools if "input_schema" not in tool]
    request.hidden_tokens = _BUILT_IN_TOOL_TOKENS * len(built_in_tools)
    if has_mcp_servers or any(tool.get("type", "").startswith(_PROVIDER_TOOL_PREFIXES) for tool in built_in_tools):
        request.hidden_tokens += PROVIDER_TOOL_INPUT_TOKENS
    if search_tools := [tool for tool in built_in_tools if tool.get("type", "").startswith("web_search")]:
        request.max_tool_usage["web_searches"] = get_count(search_tools[0], "max_uses") or DEFAULT_MAX_SEARCHES


def _get_cache_write_keys(body: JsonObject) -> tuple[str, ...]:
    """Return the usage keys of the cache writes that the request's `cache_control` markers allow."""
    markers = []
    pending_blocks = [body, body.get("tools"), body.get("system"), *body["messages"]]
    while pending_blocks:
        block = pending_blocks.pop()
        if isinstance(block, list):
            pending_blocks += block
        elif isinstance(block, dict):
            if isinstance(marker := block.get("cache_control"), dict):
                markers.append(marker)
            pending_blocks.append(block.get("content") or block.get("source") or block.get("tool_references"))
    return select_cache_write_keys(markers) if markers else ()


def _parse_messages(role: str, content: Any, tool_call_id: str | None = None) -> list[Message]:
    """Parse the `content` of one message. Each tool result in it becomes a separate message."""
    if not content or isinstance(content, str):
        return [Message(role, content, tool_call_id)]
    tool_results: list[Message] = []
    message = Message(role, None, tool_call_id)
    for block in content:
        block_type = block.get("type")
        if block_type == "text":
            message.texts.append(block["text"])
        elif block_type == "tool_use":
            message.add_tool_call(block.get("id"), block.get("name"), block.get("input"))
        elif block_type == "tool_result":
            tool_results += _parse_messages("tool", block.get("content"), block.get("tool_use_id"))
            tool_results[-1].is_error = block.get("is_error") is True
        elif block_type == "image":
            message.add_attachment("image", block["source"])
        elif block_type == "document" and block["source"].get("type") not in ("text", "content"):
            message.add_attachment("file", block["source"])
        else:
            message.add_hidden_part(block)
    return tool_results if len(tool_results) == len(content) else [*tool_results, message]


class MessagesParser(ResponseParser):
    """Parses a Messages API response."""

    urgent_event_pattern = re.compile(rb'"(?:message_|error")')

    def __init__(self) -> None:
        super().__init__()
        # The parts of the message that determine its charge, as a stream's events have reported them so far.
        self._message: JsonObject = {"usage": {}, "content": []}

    def _parse_body(self, body: JsonObject) -> None:
        self._set_id_and_model(body.get("id"), body.get("model"))
        self._set_billing(body, is_final=True)
        blocks = body.get("content") or []
        self.response.provider_tools = [
            block["name"] for block in blocks if block.get("type") in _PROVIDER_TOOL_BLOCK_TYPES
        ]
        self._messages = _parse_messages("assistant", blocks) if blocks else []

    def _parse_event(self, event: JsonObject) -> None:
        event_type = event.get("type")
        if event_type == "content_block_delta":
            delta = event["delta"]
            index = event.get("index")
            is_recorded = "text" in delta or index in self._partial_outputs
            text = delta.get("text") or delta.get("partial_json") or delta.get("thinking")
            self._add_delta(index if is_recorded else None, text)
        elif event_type == "content_block_start":
            block = event["content_block"]
            if block.get("type") == "tool_use":
                self._start_tool_call(event.get("index"), block.get("id"), block.get("name"))
            elif block.get("type") in _PROVIDER_TOOL_BLOCK_TYPES:
                self.response.provider_tools.append(block["name"])
                self._message["content"].append(block)
            elif block.get("type") == "fallback":
                self._set_id_and_model(None, get_object(block, "to").get("model"))
                self._message["content"].append(block)
        elif event_type == "message_start":
            message = event["message"]
            self._set_id_and_model(message.get("id"), message.get("model"))
            self._merge_usage(message.get("usage"), is_final=False)
        elif event_type == "message_delta":
            self.response.is_finished = bool((event.get("delta") or {}).get("stop_reason"))
            if self.response.is_finished:
                self._message |= {field: event["delta"].get(field) for field in ("stop_reason", "stop_details")}
            self._merge_usage(event.get("usage"), is_final=self.response.is_finished)
        elif event_type == "message_stop":
            self.is_stream_done = True
            self.response.is_finished = True
            self.response.has_final_usage = bool(self.response.usage)

    def _merge_usage(self, usage: JsonObject | None, *, is_final: bool) -> None:
        """Update the response from `usage`. In a stream the counts are cumulative, and null means unchanged."""
        self._message["usage"] |= {key: value for key, value in (usage or {}).items() if value is not None}
        self._message["model"] = self.response.model
        self._set_billing(self._message, is_final=is_final)

    def _set_billing(self, message: JsonObject, *, is_final: bool) -> None:
        reported = anthropic_usage.parse_billing(message)
        response = self.response
        response.usage = reported.counts
        response.cost_usd = reported.cost_usd
        response.context = reported.context
        response.nested_calls = reported.nested_calls
        response.has_final_usage = is_final and bool(reported.counts)
        if response.has_final_usage:  # a later request can continue a thread from this message
            token_count = response.usage.get("input_tokens", 0) + response.usage.get("output_tokens", 0)
            response.stored_token_counts = {response.id: token_count}
