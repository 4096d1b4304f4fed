"""Amazon Bedrock's Converse API. The model is named in the URL path, from which `endpoints` adds it."""

from typing import Any

from runtab.core.providers.json_utils import CountPaths, JsonObject, dump_json, get_count, get_objects
from runtab.core.providers.messages import Message
from runtab.core.providers.request import PROVIDER_TOOL_INPUT_TOKENS, ModelRequest, select_cache_write_keys
from runtab.core.providers.response import ReportedUsage, ResponseParser

# `inputTokens` excludes cache reads and writes. InvokeModel gives the cache counts the names that end in `TokenCount`.
_CACHE_READ_PATHS = ("cacheReadInputTokens", "cacheReadInputTokenCount")
_CACHE_WRITE_PATHS = ("cacheWriteInputTokens", "cacheWriteInputTokenCount")
_CACHE_PATHS = CountPaths({"cache_read_tokens": _CACHE_READ_PATHS, "cache_write_tokens": _CACHE_WRITE_PATHS})
_TOTAL_PATHS = CountPaths(
    {"input_tokens": ("inputTokens", "inputTokenCount"), "output_tokens": ("outputTokens", "outputTokenCount")}
)
_ATTACHMENT_KINDS = {"image": "image", "document": "file", "video": "video", "audio": "audio"}


def parse_request(body: JsonObject) -> ModelRequest:
    model = body["model"]
    tools = (body.get("toolConfig") or {}).get("tools") or []
    messages = _parse_messages("system", body["system"]) if body.get("system") else []
    for message in body.get("messages") or ():
        messages += _parse_messages(message["role"], message["content"])
    hidden_tokens = PROVIDER_TOOL_INPUT_TOKENS if any("systemTool" in tool for tool in tools) else 0
    is_stored_prompt = ":prompt/" in model  # the ARN of a prompt that Bedrock stores with its settings
    return ModelRequest(
        model=model,
        messages=messages,
        max_output_tokens=get_count(body, "inferenceConfig.maxTokens") or None,
        output_cap_path=() if is_stored_prompt else ("inferenceConfig", "maxTokens"),
        has_hidden_input=is_stored_prompt,
        tools=tools,
        output_format=body.get("outputConfig"),
        context=_parse_context(body),
        hidden_tokens=hidden_tokens,
        cache_write_keys=_get_cache_write_keys(body, tools),
    )


def parse_usage(usage: JsonObject) -> ReportedUsage:
    """Parse a `usage` object, or the `amazon-bedrock-invocationMetrics` of an InvokeModel stream."""
    cache_counts = _CACHE_PATHS.find_counts(usage)
    counts = _TOTAL_PATHS.find_counts(usage) | cache_counts
    if cache_counts:
        counts["input_tokens"] = counts.get("input_tokens", 0) + sum(cache_counts.values())
    for detail in get_objects(usage, "cacheDetails"):
        if detail.get("ttl") in ("5m", "1h") and (token_count := get_count(detail, "inputTokens")):
            counts[f"cache_write_{detail['ttl']}_tokens"] = token_count
    return ReportedUsage(counts)


def build_context(service_tier: object, latency: object) -> dict[str, str]:
    """Return the price modifiers for Bedrock's `service_tier` and `latency` settings, omitting their defaults."""
    settings = {"service_tier": service_tier, "latency": latency}
    return {
        key: value for key, value in settings.items() if isinstance(value, str) and value not in ("default", "standard")
    }


def _parse_context(document: JsonObject) -> dict[str, str]:
    service_tier = (document.get("serviceTier") or {}).get("type")
    return build_context(service_tier, (document.get("performanceConfig") or {}).get("latency"))


def _get_cache_write_keys(body: JsonObject, tools: list[JsonObject]) -> tuple[str, ...]:
    """Return the usage keys of the cache writes that the request's `cachePoint` blocks allow."""
    blocks = [*tools, *get_objects(body, "system")]
    for message in get_objects(body, "messages"):
        blocks += get_objects(message, "content")
    return select_cache_write_keys(block["cachePoint"] for block in blocks if "cachePoint" in block)


def _parse_messages(role: str, blocks: list[Any], tool_call_id: str | None = None) -> list[Message]:
    """Parse the content blocks of one message. Each tool result in them becomes a separate message."""
    tool_results: list[Message] = []
    message = Message(role, None, tool_call_id)
    for block in blocks:
        if "text" in block:
            message.texts.append(block["text"])
        elif "json" in block:
            message.texts.append(dump_json(block["json"]).decode())
        elif call := block.get("toolUse"):
            message.add_tool_call(call.get("toolUseId"), call.get("name"), call.get("input"))
        elif result := block.get("toolResult"):
            tool_results += _parse_messages("tool", result.get("content") or [], result.get("toolUseId"))
            tool_results[-1].is_error = result.get("status") == "error"
        elif field := next((field for field in _ATTACHMENT_KINDS if field in block), None):
            message.add_attachment(_ATTACHMENT_KINDS[field], block[field])
        else:
            message.add_hidden_part(block)
    return tool_results if blocks and len(tool_results) == len(blocks) else [*tool_results, message]


class ConverseParser(ResponseParser):
    """Parses a Converse response. Each event of a stream is an object whose only key is the event's type."""

    def _parse_body(self, body: JsonObject) -> None:
        self._parse_metadata(body)
        self.response.is_truncated = body.get("stopReason") == "max_tokens"
        if blocks := ((body.get("output") or {}).get("message") or {}).get("content"):
            self._messages = _parse_messages("assistant", blocks)

    def _parse_event(self, event: JsonObject) -> None:
        if fields := event.get("contentBlockDelta"):
            delta = fields["delta"]
            index = fields.get("contentBlockIndex", 0)
            self._add_delta(index, delta.get("text") or (delta.get("toolUse") or {}).get("input"))
            self._add_delta(None, (delta.get("reasoningContent") or {}).get("text"))
        elif fields := event.get("contentBlockStart"):
            if call := fields["start"].get("toolUse"):
                self._start_tool_call(fields.get("contentBlockIndex", 0), call.get("toolUseId"), call.get("name"))
        elif "messageStop" in event:
            self.response.is_truncated = event["messageStop"].get("stopReason") == "max_tokens"
            self.response.is_finished = True
            self.is_awaiting_usage = True
        elif fields := event.get("metadata"):
            self.is_stream_done = True
            self._parse_metadata(fields)

    def _parse_metadata(self, fields: JsonObject) -> None:
        response = self.response
        response.context |= _parse_context(fields)
        router_trace = (fields.get("trace") or {}).get("promptRouter") or {}
        self._set_id_and_model(None, router_trace.get("invokedModelId"))
        if isinstance(usage := fields.get("usage"), dict):
            response.usage = parse_usage(usage).counts
            response.has_final_usage = "inputTokens" in usage  # which is 0 if a guardrail blocked the input
