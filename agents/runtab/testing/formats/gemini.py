"""Gemini's generateContent, on the Gemini API and on Vertex."""

import json
import re

from runtab.testing.script import JsonObject, Message, Request, ScriptedExchange, extract_text
from runtab.testing.stream_encoders import EncodedStream, encode_sse

PATH_PATTERN = re.compile(r"/models/([^/]+):(?:generate|(streamGenerate))Content$")


def parse_request(path: str, body: JsonObject) -> Request:
    [(model, stream_method)] = PATH_PATTERN.findall(path)
    # The API accepts field names in snake case too.
    instruction = body.get("systemInstruction") or body.get("system_instruction")
    config = body.get("generationConfig") or body.get("generation_config") or {}
    system = [Message("system", extract_text(instruction["parts"]))] if instruction else []
    declarations = [
        declaration for tool in body.get("tools", ()) for declaration in tool.get("functionDeclarations", ())
    ]
    return Request(
        api="gemini",
        provider="google",
        model=model,
        messages=system + [message for content in body["contents"] for message in _parse_messages(content)],
        body=body,
        tools=[declaration["name"] for declaration in declarations],
        max_output_tokens=config.get("maxOutputTokens", config.get("max_output_tokens")),
        stream=bool(stream_method),
    )


def _parse_messages(content: JsonObject) -> list[Message]:
    """Convert a content object to one `Message` per function response, or else to one for its text."""
    results = [part["functionResponse"]["response"] for part in content["parts"] if "functionResponse" in part]
    role = "assistant" if content.get("role") == "model" else "user"
    return [Message("tool", json.dumps(result)) for result in results] or [
        Message(role, extract_text(content["parts"]))
    ]


def build_response(exchange: ScriptedExchange) -> JsonObject:
    return _build_final_chunk(exchange, exchange.text)


def build_stream(exchange: ScriptedExchange) -> EncodedStream:
    *leading_chunks, last_chunk = exchange.text_chunks or [""]
    usage = {"promptTokenCount": exchange.input_tokens}
    events = [
        _build_chunk(exchange, {"content": {"role": "model", "parts": [{"text": chunk}]}}, usage)
        for chunk in leading_chunks
    ]
    return encode_sse([*events, _build_final_chunk(exchange, last_chunk)])


def _build_final_chunk(exchange: ScriptedExchange, text: str) -> JsonObject:
    """Build the last chunk of a stream, or a whole non-streaming response: both have the same format."""
    reply = exchange.reply
    parts: list[JsonObject] = [{"text": text}] if text else []
    parts += [{"functionCall": {"id": call.id, "name": call.name, "args": call.arguments}} for call in reply.tool_calls]
    candidate: JsonObject = {
        "content": {"role": "model", "parts": parts},
        "finishReason": "MAX_TOKENS" if exchange.is_truncated else "STOP",
    }
    if reply.web_searches:
        candidate["groundingMetadata"] = {"webSearchQueries": [f"query {index}" for index in range(reply.web_searches)]}
    usage = {
        "promptTokenCount": exchange.input_tokens,
        "cachedContentTokenCount": reply.cache_read_tokens,
        "candidatesTokenCount": exchange.output_tokens - exchange.reasoning_tokens,
        "thoughtsTokenCount": exchange.reasoning_tokens,
        "totalTokenCount": exchange.input_tokens + exchange.output_tokens,
    }
    return _build_chunk(exchange, candidate, usage | reply.raw_usage)


def _build_chunk(exchange: ScriptedExchange, candidate: JsonObject, usage: JsonObject) -> JsonObject:
    response = {"responseId": exchange.id, "modelVersion": exchange.model, "candidates": [candidate]}
    return {**response, "usageMetadata": usage} if exchange.reply.report_usage else response
