"""The base of the protocols that carry many model responses on one WebSocket connection."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from runtab.core.providers.endpoints import Endpoint
from runtab.core.providers.json_utils import JsonObject
from runtab.core.providers.messages import Message
from runtab.core.providers.request import ModelRequest

# A speculative turn is held with this much input to spare, and is replaced once more than that has been sent.
SPECULATIVE_INPUT_TOKENS = 1_000
_IMAGE_TOKENS = 1_500
_SAMPLE_RATE_PATTERN = re.compile(r"rate=([1-9]\d{3,5})")
_DEFAULT_SAMPLE_RATE_HZ = 16_000  # of audio that has a media type


@dataclass(eq=False, slots=True, kw_only=True)
class Turn:
    """One model response on a connection. It is one step, with one hold."""

    endpoint: Endpoint
    body: JsonObject = field(default_factory=dict)
    stream_id: str = ""  # turns with one id start in order
    request_id: str | None = None  # by which the server reports that it rejected the request
    response_id: str = ""
    is_speculative: bool = False  # the server decides whether it happens, as when it detects the end of speech
    is_started: bool = False
    is_over: bool = False  # set by the protocol if the turn's parser cannot tell
    covered_tokens: int = 0  # the input that the hold of a speculative turn allows for
    replaces: Turn | None = None  # a speculative turn that is cancelled before this one is held


class WebSocketProtocol(ABC):
    """Maps the events of one connection to turns. The caller adds each admitted turn to `turns`, and removes it."""

    def __init__(self) -> None:
        self.turns: list[Turn] = []

    @abstractmethod
    def plan_turns(self, client_event: JsonObject) -> list[Turn]:
        """Return the new turns that must be admitted before `client_event` is sent."""

    @abstractmethod
    def find_turn(self, server_event: JsonObject) -> Turn | None:
        """Return the turn that `server_event` belongs to. It is new if the server began a response by itself."""

    def _find_started_turn(self, stream_id: str, response_id: str | None = None) -> Turn | None:
        started_turns = (turn for turn in self.turns if turn.stream_id == stream_id and turn.is_started)
        return next((turn for turn in started_turns if response_id in (None, turn.response_id)), None)

    def _find_waiting_turn(self, stream_id: str) -> Turn | None:
        """Return the next turn to start in `stream_id`: the oldest that was requested, or else a speculative one."""
        waiting_turns = (turn for turn in self.turns if turn.stream_id == stream_id and not turn.is_started)
        return min(waiting_turns, key=lambda turn: turn.is_speculative, default=None)

    def _plan_speculative_turn(
        self, stream_id: str, input_tokens: int, build_turn: Callable[[int], Turn]
    ) -> list[Turn]:
        """Return a speculative turn from `build_turn(covered_tokens)`, unless `stream_id` has a turn that suffices."""
        stream_turns = [turn for turn in self.turns if turn.stream_id == stream_id]
        if any(
            turn.is_started or not turn.is_speculative or turn.covered_tokens >= input_tokens for turn in stream_turns
        ):
            return []
        turn = build_turn(input_tokens + SPECULATIVE_INPUT_TOKENS)
        turn.is_speculative = True
        turn.covered_tokens = input_tokens + SPECULATIVE_INPUT_TOKENS
        turn.replaces = stream_turns[0] if stream_turns else None
        return [turn]


class SessionInput:
    """Bounds the input of a realtime session, in which each response is billed for the whole conversation so far."""

    def __init__(self, characters_per_audio_token: int) -> None:
        self.characters_per_audio_token = characters_per_audio_token  # of base64
        self.max_tokens = 0.0
        self.audio_tokens = 0.0  # sent on this connection
        self.messages: list[Message] = []  # sent since the last turn was planned
        self._tokens_at_start = 0.0

    def add_content(self, value: object) -> None:
        """Count the JSON `value`, at one token for each byte of text."""
        if isinstance(value, str):
            self.max_tokens += len(value.encode(errors="replace"))
        elif isinstance(value, list):
            for item in value:
                self.add_content(item)
        elif isinstance(value, dict):
            media_type = str(value.get("mimeType") or value.get("mime_type") or "") if "data" in value else ""
            if "image_url" in value or media_type.startswith(("image", "video")):
                self.max_tokens += _IMAGE_TOKENS
            elif isinstance(audio := value.get("data" if media_type else "audio"), str):
                tokens = len(audio) / self.characters_per_audio_token
                if match := _SAMPLE_RATE_PATTERN.search(media_type):
                    tokens *= _DEFAULT_SAMPLE_RATE_HZ / int(match[1])
                self.audio_tokens += tokens
                self.max_tokens += tokens
            else:
                self.max_tokens += sum(map(len, value))
                self.add_content(list(value.values()))

    def record_response_start(self) -> None:
        self._tokens_at_start = self.max_tokens

    def record_response_end(self, total_tokens: int) -> None:
        """Replace the bound of what the response was given by `total_tokens`, its reported input and output."""
        self.max_tokens += total_tokens - self._tokens_at_start
        self._tokens_at_start = total_tokens

    def build_request(
        self, model: str, input_tokens: int, output_tokens: int, *, has_audio_output: bool
    ) -> ModelRequest:
        """Describe the next response. Every token that may be audio is held at the audio rate, which is the highest."""
        max_usage = {"input_tokens": input_tokens, "output_tokens": output_tokens}
        if self.audio_tokens or has_audio_output:
            max_usage["input_audio_tokens"] = input_tokens
        if has_audio_output:
            max_usage["output_audio_tokens"] = output_tokens
        messages = self.messages
        self.messages = []
        return ModelRequest(
            model=model,
            messages=messages,
            max_output_tokens=output_tokens,
            is_conversation=False,
            max_usage=max_usage,
            derived_usage=max_usage,
            is_stream=True,
        )
