"""OpenAI's speech API. `tts-1` models are billed by the character, and the others by the token."""

import re
from base64 import b64encode

from runtab.testing.script import JsonObject, Message, RawBody, Request, ScriptedExchange
from runtab.testing.stream_encoders import EncodedStream, encode_sse

PATH_PATTERN = re.compile(r"/audio/speech$")
_AUDIO = bytes(range(256)) * 400


def parse_request(path: str, body: JsonObject) -> Request:
    text = body["input"]
    return Request(
        api="speech",
        provider="openai",
        model=body["model"],
        messages=[Message("user", text)],
        body=body,
        stream=body.get("stream_format") == "sse",
        fixed_usage={"input_characters": len(text)} if body["model"].startswith("tts-1") else {},
        output_modality="audio",
        default_output_tokens=len(text),
    )


def build_response(exchange: ScriptedExchange) -> RawBody:
    return RawBody("audio/mpeg", _AUDIO)


def build_stream(exchange: ScriptedExchange) -> EncodedStream:
    delta = {"type": "speech.audio.delta", "audio": b64encode(_AUDIO).decode()}
    usage = {"input_tokens": exchange.input_tokens, "output_tokens": exchange.output_tokens}
    return encode_sse([delta, {"type": "speech.audio.done", "usage": usage}], send_done=True)
