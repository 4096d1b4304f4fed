"""OpenAI's transcription and translation APIs, for WAV files. `gpt-4o` models are billed by the token."""

import io
import math
import re
import wave

from runtab.testing.script import JsonObject, Message, RawBody, Request, ScriptedExchange
from runtab.testing.stream_encoders import EncodedStream, encode_sse

PATH_PATTERN = re.compile(r"/audio/(transcriptions|translations)$")
_AUDIO_TOKENS_PER_SECOND = 10


def parse_request(path: str, body: JsonObject) -> Request:
    with wave.open(io.BytesIO(body["file"])) as audio:
        seconds = math.ceil(audio.getnframes() / audio.getframerate())
    is_billed_by_token = body["model"].startswith("gpt-4o")
    return Request(
        api="transcription",
        provider="openai",
        model=body["model"],
        messages=[Message("user", body.get("prompt", ""))],
        body=body,
        stream=body.get("stream") == "true",
        fixed_usage={} if is_billed_by_token else {"audio_seconds": seconds, "input_audio_seconds": seconds},
        input_media_tokens={"audio": seconds * _AUDIO_TOKENS_PER_SECOND} if is_billed_by_token else {},
    )


def build_response(exchange: ScriptedExchange) -> JsonObject | RawBody:
    if exchange.request.body.get("response_format") in ("text", "srt", "vtt"):
        return RawBody("text/plain; charset=utf-8", exchange.text.encode())
    return _build_transcript(exchange)


def build_stream(exchange: ScriptedExchange) -> EncodedStream:
    deltas = [{"type": "transcript.text.delta", "delta": chunk} for chunk in exchange.text_chunks]
    return encode_sse([*deltas, {"type": "transcript.text.done", **_build_transcript(exchange)}], send_done=True)


def _build_transcript(exchange: ScriptedExchange) -> JsonObject:
    request = exchange.request
    if not exchange.reply.report_usage:
        return {"text": exchange.text}
    usage: JsonObject
    if request.fixed_usage:
        usage = {"type": "duration", "seconds": request.fixed_usage["input_audio_seconds"]}
    else:
        usage = {
            "type": "tokens",
            "input_tokens": exchange.input_tokens,
            "input_token_details": {"audio_tokens": request.input_media_tokens["audio"]},
            "output_tokens": exchange.output_tokens,
            "total_tokens": exchange.input_tokens + exchange.output_tokens,
        }
    return {"text": exchange.text, "usage": usage}
