"""OpenAI's Responses API."""

import re
import time
from collections.abc import Iterator

from runtab.testing.script import JsonObject, Message, Request, ScriptedExchange, extract_text
from runtab.testing.stream_encoders import EncodedStream, encode_sse

PATH_PATTERN = re.compile(r"/responses$")


def parse_request(path: str, body: JsonObject) -> Request:
    raw_input = body.get("input", [])
    items = [{"role": "user", "content": raw_input}] if isinstance(raw_input, str) else raw_input
    system = [Message("system", body["instructions"])] if body.get("instructions") else []
    return Request(
        api="responses",
        provider="azure" if path.startswith("/openai/") else "openai",
        model=body["model"],
        messages=system + [_parse_message(item) for item in items],
        body=body,
        tools=[tool.get("name", tool["type"]) for tool in body.get("tools") or ()],
        max_output_tokens=body.get("max_output_tokens"),
        stream=bool(body.get("stream")),
    )


def _parse_message(item: JsonObject) -> Message:
    if item.get("type") == "function_call_output":
        return Message("tool", extract_text(item["output"]))
    return Message(item.get("role", "assistant"), extract_text(item.get("content")))


def build_response(exchange: ScriptedExchange) -> JsonObject:
    reply = exchange.reply
    usage = {
        "input_tokens": exchange.input_tokens,
        "output_tokens": exchange.output_tokens,
        "total_tokens": exchange.input_tokens + exchange.output_tokens,
        "input_tokens_details": {
            "cached_tokens": reply.cache_read_tokens,
            "cache_write_tokens": reply.cache_write_tokens,
        },
        "output_tokens_details": {"reasoning_tokens": exchange.reasoning_tokens},
    }
    return {
        "id": f"resp_{exchange.id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": exchange.model,
        "status": "incomplete" if exchange.is_truncated else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if exchange.is_truncated else None,
        "service_tier": reply.service_tier,
        "output": list(_generate_output_items(exchange)),
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": usage | reply.raw_usage if reply.report_usage else None,
        "tool_usage": {"web_search": {"num_requests": reply.web_searches}},
    }


def _generate_output_items(exchange: ScriptedExchange) -> Iterator[JsonObject]:
    for index in range(exchange.reply.web_searches):
        action = {"type": "search", "query": "stand-in"}
        yield {"type": "web_search_call", "id": f"ws_{exchange.id}{index}", "action": action, "status": "completed"}
    if exchange.text:
        content = [{"type": "output_text", "text": exchange.text, "annotations": []}]
        yield {
            "type": "message",
            "id": f"msg_{exchange.id}",
            "role": "assistant",
            "content": content,
            "status": "completed",
        }
    for call in exchange.reply.tool_calls:
        call_fields = {"call_id": call.id, "name": call.name, "arguments": call.arguments_json}
        yield {"type": "function_call", "id": f"fc_{call.id}", **call_fields, "status": "completed"}


def build_stream(exchange: ScriptedExchange) -> EncodedStream:
    return encode_sse({**event, "sequence_number": number} for number, event in enumerate(generate_events(exchange)))


def generate_events(exchange: ScriptedExchange) -> Iterator[JsonObject]:
    response = build_response(exchange)
    initial_response: JsonObject = {
        **response,
        "status": "in_progress",
        "output": [],
        "usage": None,
        "incomplete_details": None,
        "tool_usage": None,
    }
    yield {"type": "response.created", "response": initial_response}
    for index, item in enumerate(response["output"]):
        item_reference = {"output_index": index, "item_id": item["id"]}
        empty_fields = {key: type(item[key])() for key in ("content", "arguments") if key in item}
        yield {"type": "response.output_item.added", "output_index": index, "item": item | empty_fields}
        if item["type"] == "message":
            item_reference["content_index"] = 0
            part = item["content"][0]
            yield {"type": "response.content_part.added", **item_reference, "part": {**part, "text": ""}}
            for chunk in exchange.text_chunks:
                yield {"type": "response.output_text.delta", **item_reference, "delta": chunk, "logprobs": []}
            yield {"type": "response.output_text.done", **item_reference, "text": exchange.text, "logprobs": []}
            yield {"type": "response.content_part.done", **item_reference, "part": part}
        elif item["type"] == "function_call":
            yield {"type": "response.function_call_arguments.delta", **item_reference, "delta": item["arguments"]}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": f"response.{response['status']}", "response": response}
