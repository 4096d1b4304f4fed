"""OpenAI's Realtime API, with 24 kHz PCM audio. With turn detection, a chunk of silence after speech ends a turn."""

import math
from base64 import b64decode
from collections.abc import Callable, Iterator
from http import HTTPStatus
from secrets import token_hex
from urllib.parse import parse_qs, urlsplit

from runtab.testing.script import JsonObject, Message, Request, ScriptedExchange, extract_text

_AUDIO_BYTES_PER_SECOND = 48_000
_AUDIO_TOKENS_PER_SECOND = 10


class RealtimeSession:
    def __init__(self, target: str, run_script: Callable[[Request], ScriptedExchange]) -> None:
        self._run_script = run_script
        self._session: JsonObject = {
            "type": "realtime",
            "model": parse_qs(urlsplit(target).query)["model"][0],
            "output_modalities": ["audio"],
            "max_output_tokens": "inf",
            "audio": {"input": {"turn_detection": {"type": "server_vad"}}},
        }
        self._messages: list[Message] = []
        self._audio_tokens = 0  # in the conversation, all of which each response reads
        self._buffered_bytes = 0

    def generate_opening_events(self) -> Iterator[JsonObject]:
        yield {"type": "session.created", "event_id": "event_0", "session": self._session}

    def handle_event(self, event: JsonObject) -> Iterator[JsonObject]:
        for server_event in self._generate_events(event):
            yield {"event_id": f"event_{token_hex(8)}", **server_event}

    def _generate_events(self, event: JsonObject) -> Iterator[JsonObject]:
        match event["type"]:
            case "session.update":
                update = event["session"]
                audio_input = self._session["audio"]["input"] | update.get("audio", {}).get("input", {})
                self._session |= update | {"audio": {"input": audio_input}}
                yield {"type": "session.updated", "session": self._session}
            case "conversation.item.create":
                item = event["item"]
                text = extract_text(item.get("content") or item.get("output"))
                self._messages.append(Message(item.get("role", "tool"), text))
            case "input_audio_buffer.append":
                audio = b64decode(event["audio"])
                if any(audio):
                    self._buffered_bytes += len(audio)
                elif self._buffered_bytes and self._session["audio"]["input"]["turn_detection"]:
                    yield from self._commit_audio()
                    yield from self._generate_response({})
            case "input_audio_buffer.commit":
                yield from self._commit_audio()
            case "response.create":
                yield from self._generate_response(event)

    def _commit_audio(self) -> Iterator[JsonObject]:
        """Add the buffer to the conversation. Transcribing it is a call of its own, which is billed by the second."""
        seconds = math.ceil(self._buffered_bytes / _AUDIO_BYTES_PER_SECOND)
        self._audio_tokens += seconds * _AUDIO_TOKENS_PER_SECOND
        self._buffered_bytes = 0
        if transcription := self._session["audio"]["input"].get("transcription"):
            usage = {"audio_seconds": seconds, "input_audio_seconds": seconds}
            request = Request("transcription", "openai", transcription["model"], [], transcription, fixed_usage=usage)
            exchange = self._run_script(request)
            yield {
                "type": "conversation.item.input_audio_transcription.completed",
                "item_id": f"item_{exchange.id}",
                "content_index": 0,
                "transcript": exchange.text,
                "usage": {"type": "duration", "seconds": seconds},
            }

    def _generate_response(self, event: JsonObject) -> Iterator[JsonObject]:
        settings = self._session | (event.get("response") or {})
        is_audio = "audio" in settings["output_modalities"]
        request = Request(
            api="realtime",
            provider="openai",
            model=settings["model"],
            messages=list(self._messages),
            body=settings,
            max_output_tokens=None if settings["max_output_tokens"] == "inf" else settings["max_output_tokens"],
            input_media_tokens={"audio": self._audio_tokens},
            output_modality="audio" if is_audio else "",
        )
        exchange = self._run_script(request)
        if exchange.reply.status != HTTPStatus.OK:
            error = {"type": "stand_in_error", "message": exchange.reply.text, "event_id": event.get("event_id")}
            yield {"type": "error", "error": error}
            return
        self._messages.append(Message("assistant", exchange.text))
        response = {"id": f"resp_{exchange.id}", "object": "realtime.response", "conversation_id": "conv_1"}
        yield {"type": "response.created", "response": response | {"status": "in_progress"}}
        delta_type = "response.output_audio_transcript.delta" if is_audio else "response.output_text.delta"
        part_reference = {"item_id": f"item_{exchange.id}", "output_index": 0, "content_index": 0}
        for chunk in exchange.text_chunks:
            yield {"type": delta_type, "response_id": response["id"], **part_reference, "delta": chunk}
        final_fields = {"status": "completed", "output": _build_output(exchange), "usage": _build_usage(exchange)}
        yield {"type": "response.done", "response": response | final_fields}


def _build_output(exchange: ScriptedExchange) -> list[JsonObject]:
    part = {"type": "output_text", "text": exchange.text}
    if exchange.request.output_modality:
        part = {"type": "output_audio", "transcript": exchange.text}
    items: list[JsonObject] = [{"type": "message", "role": "assistant", "content": [part]}]
    for call in exchange.reply.tool_calls:
        items.append({"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments_json})
    return items


def _build_usage(exchange: ScriptedExchange) -> JsonObject:
    usage = exchange.usage
    return {
        "input_tokens": exchange.input_tokens,
        "output_tokens": exchange.output_tokens,
        "total_tokens": exchange.input_tokens + exchange.output_tokens,
        "input_token_details": {
            "audio_tokens": usage.get("input_audio_tokens", 0),
            "cached_tokens": exchange.reply.cache_read_tokens,
        },
        "output_token_details": {"audio_tokens": usage.get("output_audio_tokens", 0)},
    }
