"""Anthropic's Messages API, direct and through Bedrock and Vertex."""

import json
import re
from collections.abc import Iterator

from runtab.testing.script import JsonObject, Message, Request, ScriptedExchange, extract_text
from runtab.testing.stream_encoders import EncodedStream, encode_aws_event_stream, encode_sse

PATH_PATTERN = re.compile(
    r"/v1/messages$|/model/(?P<aws>.+)/invoke(?P<stream>-with-response-stream)?$"
    r"|/models/(?P<google>[^/]+):(?:raw|streamRaw)Predict$"
)
_FINAL_USAGE_KEYS = ("output_tokens", "output_tokens_details", "server_tool_use")


def parse_request(path: str, body: JsonObject) -> Request:
    """Parse a request. Bedrock and Vertex have the model in the path, in the group named after the provider."""
    [path_groups] = [match.groupdict() for match in PATH_PATTERN.finditer(path)]
    provider = next((cloud for cloud in ("aws", "google") if path_groups[cloud]), "anthropic")
    system = [Message("system", extract_text(body["system"]))] if body.get("system") else []
    return Request(
        api="anthropic",
        provider=provider,
        model=path_groups.get(provider) or body["model"],
        messages=system + [parsed for message in body["messages"] for parsed in _parse_messages(message)],
        body=body,
        tools=[tool["name"] for tool in body.get("tools") or ()],
        max_output_tokens=body["max_tokens"],
        stream=bool(body.get("stream") or path_groups["stream"]),
    )


def _parse_messages(message: JsonObject) -> list[Message]:
    """Convert a message to one `Message` per tool result, followed by one for its text."""
    blocks = message["content"] if isinstance(message["content"], list) else []
    results = [
        Message("tool", extract_text(block.get("content"))) for block in blocks if block["type"] == "tool_result"
    ]
    text = extract_text(message["content"])
    if results and not text:
        return results
    return [*results, Message(message["role"], text)]


def build_response(exchange: ScriptedExchange) -> JsonObject:
    reply = exchange.reply
    usage = {
        "input_tokens": exchange.input_tokens - reply.cache_read_tokens - reply.cache_write_tokens,
        "output_tokens": exchange.output_tokens,
        "cache_read_input_tokens": reply.cache_read_tokens,
        "cache_creation_input_tokens": reply.cache_write_tokens,
        "cache_creation": {
            "ephemeral_5m_input_tokens": reply.cache_write_tokens - reply.cache_write_1h_tokens,
            "ephemeral_1h_input_tokens": reply.cache_write_1h_tokens,
        },
        "output_tokens_details": {"thinking_tokens": exchange.reasoning_tokens},
        "server_tool_use": {"web_search_requests": reply.web_searches, "web_fetch_requests": 0},
        "service_tier": reply.service_tier or "standard",
    }
    return {
        "id": f"msg_{exchange.id}",
        "type": "message",
        "role": "assistant",
        "model": exchange.model,
        "content": list(_generate_content_blocks(exchange)),
        "stop_reason": _get_stop_reason(exchange),
        "stop_sequence": None,
        "usage": usage | reply.raw_usage if reply.report_usage else {},
    }


def _get_stop_reason(exchange: ScriptedExchange) -> str:
    if exchange.reply.tool_calls:
        return "tool_use"
    return "max_tokens" if exchange.is_truncated else "end_turn"


def _generate_content_blocks(exchange: ScriptedExchange) -> Iterator[JsonObject]:
    for index in range(exchange.reply.web_searches):
        yield {
            "type": "server_tool_use",
            "id": f"srvtoolu_{index}",
            "name": "web_search",
            "input": {"query": "stand-in"},
        }
    if exchange.text:
        yield {"type": "text", "text": exchange.text}
    for call in exchange.reply.tool_calls:
        yield {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}


def build_stream(exchange: ScriptedExchange) -> EncodedStream:
    encode_events = encode_aws_event_stream if exchange.request.provider == "aws" else encode_sse
    return encode_events(_generate_events(exchange))


def _generate_events(exchange: ScriptedExchange) -> Iterator[JsonObject]:
    """Yield the stream events. `message_start` reports the input usage, and `message_delta` the output usage."""
    message = build_response(exchange)
    usage = message["usage"]
    final_usage = {key: usage[key] for key in _FINAL_USAGE_KEYS if key in usage}
    initial_usage = {key: usage[key] for key in usage.keys() - final_usage}
    if usage:
        initial_usage["output_tokens"] = 1
    yield {"type": "message_start", "message": {**message, "content": [], "stop_reason": None, "usage": initial_usage}}
    for index, block in enumerate(message["content"]):
        if block["type"] == "text":
            empty_fields: JsonObject = {"text": ""}
            deltas = [{"type": "text_delta", "text": chunk} for chunk in exchange.text_chunks]
        else:
            empty_fields = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        yield {"type": "content_block_start", "index": index, "content_block": block | empty_fields}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    stop_fields = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": stop_fields, "usage": {**final_usage, "input_tokens": None}}
    yield {"type": "message_stop"}
