"""Amazon Bedrock's Converse API."""

import json
import re
from collections.abc import Iterator

from runtab.testing.script import JsonObject, Message, Request, ScriptedExchange, extract_text
from runtab.testing.stream_encoders import EncodedStream, encode_aws_events

PATH_PATTERN = re.compile(r"/model/(?P<model>.+)/converse(?P<stream>-stream)?$")


def parse_request(path: str, body: JsonObject) -> Request:
    [match] = PATH_PATTERN.finditer(path)
    system = [Message("system", extract_text(body["system"]))] if body.get("system") else []
    tools = body.get("toolConfig", {}).get("tools", [])
    return Request(
        api="converse",
        provider="aws",
        model=match["model"],
        messages=system + [parsed for message in body["messages"] for parsed in _parse_messages(message)],
        body=body,
        tools=[tool["toolSpec"]["name"] for tool in tools if "toolSpec" in tool],
        max_output_tokens=body.get("inferenceConfig", {}).get("maxTokens"),
        stream=bool(match["stream"]),
    )


def _parse_messages(message: JsonObject) -> Iterator[Message]:
    """Yield one `Message` per tool result, followed by one for the text."""
    results = [block["toolResult"] for block in message["content"] if "toolResult" in block]
    for result in results:
        parts = (json.dumps(part["json"]) if "json" in part else part.get("text", "") for part in result["content"])
        yield Message("tool", "".join(parts))
    if (text := extract_text(message["content"])) or not results:
        yield Message(message["role"], text)


def build_response(exchange: ScriptedExchange) -> JsonObject:
    reply = exchange.reply
    blocks: list[JsonObject] = [{"text": exchange.text}] if exchange.text else []
    for call in reply.tool_calls:
        blocks.append({"toolUse": {"toolUseId": call.id, "name": call.name, "input": call.arguments}})
    stop_reason = "max_tokens" if exchange.is_truncated else "end_turn"
    response = {
        "output": {"message": {"role": "assistant", "content": blocks}},
        "stopReason": "tool_use" if reply.tool_calls else stop_reason,
    }
    return response | _build_metadata(exchange)


def _build_metadata(exchange: ScriptedExchange) -> JsonObject:
    reply = exchange.reply
    write_counts = {"1h": reply.cache_write_1h_tokens, "5m": reply.cache_write_tokens - reply.cache_write_1h_tokens}
    usage = {
        "inputTokens": exchange.input_tokens - reply.cache_read_tokens - reply.cache_write_tokens,
        "outputTokens": exchange.output_tokens,
        "totalTokens": exchange.input_tokens + exchange.output_tokens,
        "cacheReadInputTokens": reply.cache_read_tokens,
        "cacheWriteInputTokens": reply.cache_write_tokens,
        "cacheDetails": [{"ttl": ttl, "inputTokens": count} for ttl, count in write_counts.items() if count],
    }
    metadata: JsonObject = {"metrics": {"latencyMs": 1}}
    if reply.report_usage:
        metadata["usage"] = usage | reply.raw_usage
    if reply.service_tier:
        metadata["serviceTier"] = {"type": reply.service_tier}
    return metadata


def build_stream(exchange: ScriptedExchange) -> EncodedStream:
    return encode_aws_events(_generate_events(exchange))


def _generate_events(exchange: ScriptedExchange) -> Iterator[tuple[str, JsonObject]]:
    response = build_response(exchange)
    yield "messageStart", {"role": "assistant"}
    for index, block in enumerate(response["output"]["message"]["content"]):
        block_reference = {"contentBlockIndex": index}
        deltas: list[JsonObject] = [{"text": chunk} for chunk in exchange.text_chunks]
        if call := block.get("toolUse"):
            start = {"toolUse": {"toolUseId": call["toolUseId"], "name": call["name"]}}
            yield "contentBlockStart", {**block_reference, "start": start}
            deltas = [{"toolUse": {"input": json.dumps(call["input"])}}]
        for delta in deltas:
            yield "contentBlockDelta", {**block_reference, "delta": delta}
        yield "contentBlockStop", block_reference
    yield "messageStop", {"stopReason": response["stopReason"]}
    yield "metadata", _build_metadata(exchange)
