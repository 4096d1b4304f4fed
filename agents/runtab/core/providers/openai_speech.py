"""OpenAI's speech API. A response is binary audio with no usage, unless it was requested as server-sent events."""

import math
from collections.abc import Mapping

from runtab.core.model_limits import get_model_limits
from runtab.core.providers.json_utils import JsonObject, get_count
from runtab.core.providers.messages import Message, sum_size_bytes
from runtab.core.providers.request import BYTES_PER_TOKEN, ModelRequest
from runtab.core.providers.response import ResponseParser

# Speech is about 15 bytes of text and 21 audio tokens a second.
_AUDIO_TOKENS_PER_BYTE = 1.4
_MIN_SPEED = 0.25


def parse_request(body: JsonObject) -> ModelRequest:
    model = str(body["model"])
    speech = Message("user", body["input"])
    messages = [Message("system", body["instructions"]), speech] if body.get("instructions") else [speech]
    request = ModelRequest(model=model, messages=messages, max_output_tokens=0, is_conversation=False)
    if "gpt-" not in model and "gemini" not in model:  # billed by the character
        request.max_usage = {"input_characters": len(body["input"])}
        request.derived_usage = request.max_usage
        request.is_derived_usage_exact = True
        return request

    input_bytes = sum_size_bytes(messages)
    spoken_bytes = speech.get_size_bytes() / max(body.get("speed") or 1, _MIN_SPEED)
    # The length of the text is no bound: `instructions` can slow the speech, and a model can repeat itself.
    request.max_output_tokens = get_model_limits(model).output_tokens
    request.has_unbounded_output = True
    request.max_usage = _build_usage(input_bytes, request.max_output_tokens)
    estimated_tokens = math.ceil(spoken_bytes * _AUDIO_TOKENS_PER_BYTE)
    request.derived_usage = _build_usage(input_bytes // BYTES_PER_TOKEN, estimated_tokens)
    return request


def _build_usage(input_tokens: int, audio_tokens: int) -> dict[str, int]:
    return {"input_tokens": input_tokens, "output_tokens": audio_tokens, "output_audio_tokens": audio_tokens}


class SpeechParser(ResponseParser):
    """Parses the usage in the last event of a speech stream. Binary audio is not read."""

    def parse_headers(self, headers: Mapping[str, str]) -> None:
        self._messages = [Message("assistant", "[audio]")]
        if "event-stream" not in headers.get("content-type", ""):
            self.response.is_finished = True
            self.is_stream_done = True

    def _parse_body(self, body: JsonObject) -> None:
        if body.get("type") != "speech.audio.done":
            return
        self.response.is_finished = True
        self.is_stream_done = True
        if audio_tokens := get_count(body, "usage.output_tokens"):
            self.response.usage = _build_usage(get_count(body, "usage.input_tokens"), audio_tokens)
            self.response.has_final_usage = True
