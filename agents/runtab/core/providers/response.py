"""The provider-independent form of a model response, and the base class of the parsers that build it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from runtab.core.pricing.usage import Usage
from runtab.core.providers.json_utils import JsonObject
from runtab.core.providers.messages import Message, sum_size_bytes
from runtab.core.providers.request import BYTES_PER_TOKEN

_MAX_STREAMED_TEXT_BYTES = 256 * 1024  # output past this is counted but not stored


class ProviderError(NamedTuple):
    """An error that the provider reported in the body of a successful HTTP response."""

    type: str
    message: str


class NestedCall(NamedTuple):
    """A call that the provider made to another model on behalf of this one, and bills separately."""

    model: str
    usage: Usage


@dataclass(slots=True)
class ReportedUsage:
    """What a provider bills for one response.

    Each format's `parse_usage` returns one for a usage object, and `parse_billing` for a complete body. The SDK and
    OTLP ingest both call them, and they accept any JSON object.
    """

    counts: Usage  # totals include their child counts; empty if the provider counted nothing
    cost_usd: str | None = None  # a charge that the provider stated
    context: dict[str, str] = field(default_factory=dict)  # price modifiers, such as service_tier
    nested_calls: list[NestedCall] = field(default_factory=list)


@dataclass(slots=True)
class ModelResponse:
    """What a response has reported so far."""

    id: str = ""
    model: str = ""
    usage: Usage = field(default_factory=dict)
    has_final_usage: bool = False  # whether `usage` includes the final output count
    is_finished: bool = False  # whether the model has stopped generating
    is_truncated: bool = False  # whether it stopped at a token limit
    error: ProviderError | None = None
    context: dict[str, str] = field(default_factory=dict)
    cost_usd: str | None = None
    unreported: list[str] = field(default_factory=list)  # usage keys that the model may bill, with unknown counts
    provider_tools: list[str] = field(default_factory=list)  # one name for each call of a provider-run tool
    nested_calls: list[NestedCall] = field(default_factory=list)
    # The input plus output tokens, under each id by which a later request can continue from this response.
    stored_token_counts: dict[str, int] = field(default_factory=dict)


@dataclass(slots=True)
class PartialOutput:
    """Text, or the arguments of one tool call, arriving as deltas."""

    choice_index: int = 0
    is_tool_call: bool = False
    tool_call_id: str | None = None
    tool_name: str | None = None
    deltas: list[str] = field(default_factory=list)


class ResponseParser(ABC):
    """Builds `response` from one complete body, or from the events of one stream.

    `response` is valid after every event, so a stream that is interrupted still has its partial usage.
    """

    # Finds the JSON of an event that can end the output or report usage. Others may be parsed later, in their order.
    urgent_event_pattern: ClassVar[re.Pattern[bytes] | None] = None

    def __init__(self) -> None:
        self.response = ModelResponse()
        self.delta_count = 0
        self.is_awaiting_usage = False  # the stream's output is complete, and only its usage event remains
        self.is_stream_done = False  # the stream has sent its last event
        self._delta_bytes = 0
        self._messages: list[Message] = []
        self._partial_outputs: dict[Hashable, PartialOutput] = {}

    def parse_headers(self, headers: Mapping[str, str]) -> None:  # noqa: B027
        """Parse the headers of a successful response. `headers.get` must accept lowercase names."""

    def parse_body(self, body: JsonObject) -> None:
        """Parse the body of a response that is not streamed."""
        self.response.is_finished = True
        if "error" in body:
            self._set_error(body["error"])
        self._parse_body(body)

    def parse_event(self, event: JsonObject) -> None:
        """Parse the next event of a stream."""
        self._parse_event(event)
        if "error" in event:
            self._set_error(event["error"])

    def parse_non_json_body(self, body: bytes) -> None:  # noqa: B027
        """Parse the body of a response that is neither streamed nor JSON."""

    def parse_non_json_frame(self, frame: bytes) -> None:
        """Parse a frame of a stream that holds no JSON event, such as a comment or the end marker."""
        if b"[DONE]" in frame:
            self.is_stream_done = True

    def get_output_messages(self) -> list[Message]:
        """Return the output so far, as one message for each choice."""
        if self._messages:
            return self._messages
        messages_by_choice: dict[int, Message] = {}
        for output in self._partial_outputs.values():
            message = messages_by_choice.setdefault(output.choice_index, Message("assistant"))
            text = "".join(output.deltas)
            if output.is_tool_call:
                message.add_tool_call(output.tool_call_id, output.tool_name, text or None)
            else:
                message.texts.append(text)
        return list(messages_by_choice.values())

    def estimate_output_tokens(self) -> int:
        """Estimate the output so far from its size, at no less than one token for each delta."""
        output_bytes = self._delta_bytes or sum_size_bytes(self._messages)
        return max(self.delta_count, output_bytes // BYTES_PER_TOKEN)

    @abstractmethod
    def _parse_body(self, body: JsonObject) -> None: ...

    def _parse_event(self, event: JsonObject) -> None:
        """Override this unless the format's events have the shape of its bodies."""
        self._parse_body(event)

    def _set_id_and_model(self, response_id: object, model: object) -> None:
        if response_id and isinstance(response_id, str):
            self.response.id = response_id
        if model and isinstance(model, str):
            self.response.model = model

    def _set_error(self, error: object) -> None:
        """Record `error`, which is an object or a message, unless it is empty."""
        if not error:
            return
        fields = error if isinstance(error, dict) else {"message": error}
        error_type = fields.get("type") or fields.get("code") or "ProviderError"
        self.response.error = ProviderError(str(error_type), str(fields.get("message", "")))

    def _start_tool_call(self, key: Hashable, call_id: str | None, name: str | None, choice_index: int = 0) -> None:
        """Make the output at `key` a tool call, whose arguments follow as deltas."""
        self._partial_outputs[key] = PartialOutput(
            choice_index=choice_index, is_tool_call=True, tool_call_id=call_id, tool_name=name
        )

    def _add_delta(self, key: Hashable, delta: object, choice_index: int = 0) -> None:
        """Append `delta` to the output at `key`. If `key` is None, the delta is counted but not stored."""
        if not delta or not isinstance(delta, str):
            return
        self.delta_count += 1
        self._delta_bytes += len(delta) if delta.isascii() else len(delta.encode(errors="replace"))
        if key is not None and self._delta_bytes <= _MAX_STREAMED_TEXT_BYTES:
            output = self._partial_outputs.get(key)
            if output is None:
                output = self._partial_outputs[key] = PartialOutput(choice_index)
            output.deltas.append(delta)
