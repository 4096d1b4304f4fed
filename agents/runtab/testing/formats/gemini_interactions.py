"""Gemini's Interactions API."""

import re
from collections.abc import Iterator

from runtab.testing.script import JsonObject, Message, Request, ScriptedExchange, extract_text
from runtab.testing.stream_encoders import EncodedStream, encode_sse

PATH_PATTERN = re.compile(r"/interactions$")


def parse_request(path: str, body: JsonObject) -> Request:
    raw_input = body["input"]
    system = [Message("system", body["system_instruction"])] if body.get("system_instruction") else []
    messages = (
        [Message("user", raw_input)] if isinstance(raw_input, str) else [_parse_message(step) for step in raw_input]
    )
    return Request(
        api="interactions",
        provider="google",
        model=body["model"],
        messages=system + messages,
        body=body,
        tools=[tool["name"] for tool in body.get("tools", ()) if tool["type"] == "function"],
        max_output_tokens=body.get("generation_config", {}).get("max_output_tokens"),
        stream=bool(body.get("stream")),
    )


def _parse_message(step: JsonObject) -> Message:
    if step["type"] == "function_result":
        return Message("tool", str(step["result"]))
    role = "assistant" if step["type"] in ("model_output", "function_call") else "user"
    return Message(role, extract_text(step.get("content") or [step]))


def build_response(exchange: ScriptedExchange) -> JsonObject:
    reply = exchange.reply
    steps: list[JsonObject] = [
        {"type": "google_search_call", "id": f"search_{index}", "arguments": {"queries": [f"query {index}"]}}
        for index in range(reply.web_searches)
    ]
    if exchange.text:
        steps.append({"type": "model_output", "content": [{"type": "text", "text": exchange.text}]})
    steps += [
        {"type": "function_call", "id": call.id, "name": call.name, "arguments": call.arguments}
        for call in reply.tool_calls
    ]
    usage = {
        "total_input_tokens": exchange.input_tokens,
        "total_cached_tokens": reply.cache_read_tokens,
        "total_output_tokens": exchange.output_tokens - exchange.reasoning_tokens,
        "total_thought_tokens": exchange.reasoning_tokens,
        "total_tokens": exchange.input_tokens + exchange.output_tokens,
        "grounding_tool_count": [{"type": "google_search", "count": reply.web_searches}] if reply.web_searches else [],
    }
    return {
        "id": exchange.id,
        "model": exchange.model,
        "status": "requires_action" if reply.tool_calls else "completed",
        "steps": steps,
        "usage": usage | reply.raw_usage if reply.report_usage else None,
    }


def build_stream(exchange: ScriptedExchange) -> EncodedStream:
    return encode_sse(_generate_events(exchange), send_done=True)


def _generate_events(exchange: ScriptedExchange) -> Iterator[JsonObject]:
    interaction = build_response(exchange)
    steps = interaction.pop("steps")
    yield {"event_type": "interaction.created", "interaction": {**interaction, "status": "in_progress", "usage": None}}
    for index, step in enumerate(steps):
        is_text = step["type"] == "model_output"
        yield {"event_type": "step.start", "index": index, "step": {"type": step["type"]} if is_text else step}
        if is_text:
            for chunk in exchange.text_chunks:
                yield {"event_type": "step.delta", "index": index, "delta": {"type": "text", "text": chunk}}
        yield {"event_type": "step.stop", "index": index}
    yield {"event_type": "interaction.completed", "interaction": interaction}
