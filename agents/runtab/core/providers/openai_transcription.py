"""OpenAI's transcription and translation APIs, whose requests are multipart forms with an audio `file`."""

import io
import math
from typing import NamedTuple

from runtab.core.model_limits import find_model_limits
from runtab.core.money import MAX_COUNT
from runtab.core.pricing.usage import Usage
from runtab.core.providers.json_utils import CountPaths, JsonObject
from runtab.core.providers.messages import Message
from runtab.core.providers.request import ModelRequest
from runtab.core.providers.response import ReportedUsage, ResponseParser

_USAGE_PATHS = CountPaths(
    {
        "input_tokens": ("input_tokens",),
        "output_tokens": ("output_tokens",),
        "input_audio_tokens": ("input_token_details.audio_tokens",),
    }
)
_MIN_BYTES_PER_SECOND = 750  # Opus at 6 kbit/s
_TYPICAL_BYTES_PER_SECOND = 8_000
_MAX_REMOTE_FILE_SECONDS = 3 * 3600  # for a file that the request names by URL or id


class _TokenRates(NamedTuple):
    """The tokens for one second of audio."""

    audio: int
    transcript: int


_MAX_TOKEN_RATES = _TokenRates(audio=32, transcript=16)
_TYPICAL_TOKEN_RATES = _TokenRates(audio=10, transcript=4)


def parse_request(body: JsonObject) -> ModelRequest:
    model = str(body["model"])
    message = Message("user", body.get("prompt"))
    message.texts.append("[audio]")
    audio = body["file"]["content"] if isinstance(body.get("file"), dict) else b""
    seconds = _read_duration_seconds(audio)
    max_seconds = seconds or len(audio) / _MIN_BYTES_PER_SECOND or _MAX_REMOTE_FILE_SECONDS
    request = build_request(model, message, max_seconds)
    estimated_seconds = seconds or len(audio) / _TYPICAL_BYTES_PER_SECOND or max_seconds
    request.derived_usage = _build_usage(model, message, estimated_seconds, _TYPICAL_TOKEN_RATES)
    request.is_derived_usage_exact = bool(seconds) and not _is_billed_by_token(model)
    return request


def build_request(model: str, message: Message, max_seconds: float) -> ModelRequest:
    """Describe the transcription of at most `max_seconds` of audio, with the prompt in `message`."""
    max_usage = _build_usage(model, message, max_seconds, _MAX_TOKEN_RATES)
    if "output_tokens" in max_usage and (limits := find_model_limits(model)):  # a model can repeat itself
        max_usage["output_tokens"] = max(max_usage["output_tokens"], limits.output_tokens)
    return ModelRequest(
        model=model,
        messages=[message],
        max_output_tokens=max_usage.get("output_tokens", 0),
        has_unbounded_output=True,
        is_conversation=False,
        max_usage=max_usage,
        derived_usage=max_usage,
    )


def parse_usage(usage: JsonObject) -> ReportedUsage:
    """Parse a `usage` object, which has either tokens or a duration. Mistral names that `prompt_audio_seconds`."""
    seconds = usage.get("seconds") or usage.get("prompt_audio_seconds")
    if isinstance(seconds, int | float) and 0 < seconds <= MAX_COUNT:
        return ReportedUsage(_build_duration_usage(seconds))
    return ReportedUsage(_USAGE_PATHS.find_counts(usage))


def _is_billed_by_token(model: str) -> bool:
    return "gpt-4o" in model or "gemini" in model


def _build_usage(model: str, message: Message, seconds: float, rates: _TokenRates) -> Usage:
    if not _is_billed_by_token(model):
        return _build_duration_usage(seconds)
    audio_tokens = math.ceil(seconds) * rates.audio
    return {
        "input_tokens": audio_tokens + message.get_size_bytes(),
        "input_audio_tokens": audio_tokens,
        "output_tokens": math.ceil(seconds) * rates.transcript,
    }


def _build_duration_usage(seconds: float) -> Usage:
    return dict.fromkeys(("audio_seconds", "input_audio_seconds"), math.ceil(seconds))


def _read_duration_seconds(audio: bytes) -> float:
    """Return the duration that the headers of the file `audio` state, or 0 if they state none that is plausible."""
    from tinytag import TinyTag, TinyTagException  # needed by few hosts

    try:
        seconds = TinyTag.get(file_obj=io.BytesIO(audio), tags=False).duration or 0
    except TinyTagException:
        return 0
    # A WAV file that was written to a pipe has a placeholder for its length, far above its size.
    return seconds if seconds * _MIN_BYTES_PER_SECOND <= 10 * len(audio) else 0


class TranscriptionParser(ResponseParser):
    """Parses a transcript in JSON, in plain text or subtitles, or as a stream of events."""

    def parse_non_json_body(self, body: bytes) -> None:
        self.response.is_finished = True
        self._messages = [Message("assistant", body.decode(errors="replace"))]

    def _parse_body(self, body: JsonObject) -> None:
        self._messages = [Message("assistant", body.get("text") or body.get("transcript"))]
        usage = body.get("usage")
        counts = parse_usage(usage if isinstance(usage, dict) else {"seconds": body.get("duration")}).counts
        self.response.usage = counts
        self.response.has_final_usage = bool(counts)

    def _parse_event(self, event: JsonObject) -> None:
        event_type = event.get("type", "")
        if event_type.endswith(".delta"):
            self._add_delta(0, event.get("delta") or event.get("text"))
        elif event_type.endswith((".done", ".completed", ".failed")):
            self.is_stream_done = True
            self.parse_body(event)
