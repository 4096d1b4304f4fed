"""OpenAI's Chat Completions API, which Azure and compatible servers also implement."""

import re
import time

from runtab.testing.script import JsonObject, Message, Request, ScriptedExchange, extract_text
from runtab.testing.stream_encoders import EncodedStream, encode_sse

PATH_PATTERN = re.compile(r"/chat/completions$")


def parse_request(path: str, body: JsonObject) -> Request:
    return Request(
        api="chat",
        provider="azure" if path.startswith("/openai/") else "openai",
        model=body["model"],
        messages=[Message(message["role"], extract_text(message.get("content"))) for message in body["messages"]],
        body=body,
        tools=[tool[tool["type"]]["name"] for tool in body.get("tools") or ()],
        max_output_tokens=body.get("max_completion_tokens") or body.get("max_tokens"),
        stream=bool(body.get("stream")),
        choice_count=body.get("n") or 1,
    )


def build_response(exchange: ScriptedExchange) -> JsonObject:
    message: JsonObject = {"role": "assistant", "content": exchange.text or None}
    if calls := _build_tool_calls(exchange):
        message["tool_calls"] = calls
    choice = {"message": message, "finish_reason": _get_finish_reason(exchange)}
    choices = [{"index": index, **choice} for index in range(exchange.request.choice_count)]
    return {**_build_envelope(exchange, "chat.completion"), "choices": choices, "usage": _build_usage(exchange)}


def build_stream(exchange: ScriptedExchange) -> EncodedStream:
    envelope = _build_envelope(exchange, "chat.completion.chunk")
    deltas: list[JsonObject] = [
        {"role": "assistant", "content": ""},
        *({"content": chunk} for chunk in exchange.text_chunks),
    ]
    for index, call in enumerate(_build_tool_calls(exchange)):
        deltas.append({"tool_calls": [{**call, "index": index, "function": {**call["function"], "arguments": ""}}]})
        deltas.append({"tool_calls": [{"index": index, "function": {"arguments": call["function"]["arguments"]}}]})
    events = [{**envelope, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    events.append({**envelope, "choices": [{"index": 0, "delta": {}, "finish_reason": _get_finish_reason(exchange)}]})
    stream_options = exchange.request.body.get("stream_options") or {}
    if stream_options.get("include_usage") and (usage := _build_usage(exchange)):
        events.append({**envelope, "choices": [], "usage": usage})
    return encode_sse(events, send_done=True)


def _build_envelope(exchange: ScriptedExchange, object_type: str) -> JsonObject:
    return {
        "id": f"chatcmpl-{exchange.id}",
        "object": object_type,
        "created": int(time.time()),
        "model": exchange.model,
        "service_tier": exchange.reply.service_tier,
    }


def _build_tool_calls(exchange: ScriptedExchange) -> list[JsonObject]:
    return [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments_json}}
        for call in exchange.reply.tool_calls
    ]


def _get_finish_reason(exchange: ScriptedExchange) -> str:
    if exchange.reply.tool_calls:
        return "tool_calls"
    return "length" if exchange.is_truncated else "stop"


def _build_usage(exchange: ScriptedExchange) -> JsonObject | None:
    reply = exchange.reply
    usage = {
        "prompt_tokens": exchange.input_tokens,
        "completion_tokens": exchange.output_tokens,
        "total_tokens": exchange.input_tokens + exchange.output_tokens,
        "prompt_tokens_details": {
            "cached_tokens": reply.cache_read_tokens,
            "cache_write_tokens": reply.cache_write_tokens,
        },
        "completion_tokens_details": {"reasoning_tokens": exchange.reasoning_tokens},
    }
    return usage | reply.raw_usage if reply.report_usage else None
