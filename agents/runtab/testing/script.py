"""The request that a script receives and the reply that it returns, independent of the wire format."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from secrets import token_hex
from typing import Any, NamedTuple

type JsonObject = dict[str, Any]
type Script = Callable[[Request], Reply | str]

BYTES_PER_TOKEN = 4


class Message(NamedTuple):
    role: str  # system, user, assistant or tool
    text: str


class RawBody(NamedTuple):
    """The body of a response that is not JSON."""

    content_type: str
    content: bytes


@dataclass(frozen=True)
class Request:
    """A parsed model request. `body` is its original JSON."""

    api: str  # such as chat, responses, embeddings, anthropic, gemini, converse, images or realtime
    provider: str  # the genai-prices id of the provider whose prices apply
    model: str
    messages: list[Message]
    body: JsonObject
    tools: list[str] = field(default_factory=list)
    max_output_tokens: int | None = None
    stream: bool = False
    choice_count: int = 1  # each choice is the same reply, and is billed
    raw_body: bytes = b""
    stored_tokens: int = 0  # of the files and conversations that it refers to by id
    is_batch: bool = False  # it is billed at batch prices
    fixed_usage: dict[str, int] = field(default_factory=dict)  # billed in place of tokens: characters or seconds
    input_media_tokens: dict[str, int] = field(default_factory=dict)  # by modality: image or audio
    output_modality: str = ""  # image or audio, if the output is not text
    default_output_tokens: int | None = None  # for output whose size does not depend on the reply's text

    @property
    def tool_results(self) -> list[str]:
        return [message.text for message in self.messages if message.role == "tool"]


@dataclass(frozen=True)
class ToolCall:
    """A tool call in a reply."""

    name: str
    arguments: JsonObject | str = field(default_factory=dict)  # a string is sent verbatim, if the format allows it
    id: str = field(default_factory=lambda: f"call_{token_hex(8)}")

    @property
    def arguments_json(self) -> str:
        return self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments)


@dataclass(frozen=True)
class Reply:
    """The content, usage and simulated faults of a response.

    `input_tokens` includes cache reads and writes, and `output_tokens` includes reasoning. If omitted, they are
    computed from the text, at `BYTES_PER_TOKEN`.
    """

    text: str = ""
    tool_calls: Sequence[ToolCall] = ()
    input_tokens: int | None = None
    output_tokens: int | None = None  # limited to the request's `max_output_tokens`
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cache_write_1h_tokens: int = 0
    reasoning_tokens: int = 0
    web_searches: int = 0
    model: str = ""  # defaults to the requested model
    service_tier: str | None = None
    delay_s: float = 0
    chunk_delay_s: float = 0
    status: int = 200  # any other status sends `text` as the error message, and is not billed
    reset_after: int | None = None  # the number of stream events to send before a TCP reset
    report_usage: bool = True
    raw_usage: JsonObject = field(default_factory=dict)  # merged into the response's usage, and not billed


class ScriptedExchange:
    """A request, its reply, and the resulting token counts and cost."""

    def __init__(self, request: Request, reply: Reply) -> None:
        self.request = request
        self.reply = reply
        self.id = token_hex(12)
        self.model = reply.model or request.model
        self.cost_usd = Decimal(0)
        self.input_tokens = _count_input_tokens(request, reply)

        uncapped_tokens = _count_output_tokens(request, reply)
        max_tokens = request.max_output_tokens
        self.output_tokens = uncapped_tokens if max_tokens is None else min(uncapped_tokens, max_tokens)
        self.reasoning_tokens = min(reply.reasoning_tokens, self.output_tokens)
        self.is_truncated = self.output_tokens < uncapped_tokens
        self.text = reply.text[: self.output_tokens * BYTES_PER_TOKEN] if self.is_truncated else reply.text
        self.output_tokens *= request.choice_count
        self.reasoning_tokens *= request.choice_count

    @property
    def text_chunks(self) -> list[str]:
        """The text split for streaming, at about one token per chunk."""
        return [self.text[start : start + BYTES_PER_TOKEN] for start in range(0, len(self.text), BYTES_PER_TOKEN)]

    @property
    def usage(self) -> dict[str, int]:
        """The nonzero billable counts, as keyword arguments of `genai_prices.Usage`."""
        request = self.request
        if request.fixed_usage:
            return request.fixed_usage
        search_count = self.reply.web_searches
        if self.model.startswith("gemini-2"):  # billed per prompt, not per search
            search_count = min(search_count, 1)
        counts = {
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
            "cache_read_tokens": self.reply.cache_read_tokens,
            "cache_write_tokens": self.reply.cache_write_tokens,
            "cache_write_1h_tokens": self.reply.cache_write_1h_tokens,
            "output_reasoning_tokens": self.reasoning_tokens,
            "web_searches": search_count,
        }
        counts |= {f"input_{modality}_tokens": count for modality, count in request.input_media_tokens.items()}
        if request.output_modality:
            counts[f"output_{request.output_modality}_tokens"] = self.output_tokens
        return {key: count for key, count in counts.items() if count}


def build_default_reply(request: Request) -> Reply:
    return Reply("This is the stand-in provider's answer.")


def extract_text(content: str | list[JsonObject] | None) -> str:
    """Return the text of a message's content, which is a string or a list of parts."""
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content)
    return content or ""


def _count_input_tokens(request: Request, reply: Reply) -> int:
    if reply.input_tokens is not None:
        return reply.input_tokens
    prompt = "".join(message.text for message in request.messages)
    if request.tools:
        prompt += json.dumps(request.body.get("tools") or request.body["toolConfig"])
    attached_tokens = sum(request.input_media_tokens.values()) + request.stored_tokens
    return _count_tokens(prompt) + attached_tokens + reply.cache_read_tokens + reply.cache_write_tokens


def _count_output_tokens(request: Request, reply: Reply) -> int:
    if reply.output_tokens is not None:
        return reply.output_tokens
    if request.default_output_tokens is not None:
        return request.default_output_tokens
    output = reply.text + "".join(call.name + call.arguments_json for call in reply.tool_calls)
    return _count_tokens(output) + reply.reasoning_tokens


def _count_tokens(text: str) -> int:
    return math.ceil(len(text.encode(errors="replace")) / BYTES_PER_TOKEN)
