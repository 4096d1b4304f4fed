"""Parsing that OpenAI's wire formats share, including the deviations of OpenAI-compatible servers."""

import re
from functools import lru_cache
from typing import Any

from runtab.core.pricing.usage import Usage
from runtab.core.providers.json_utils import JsonObject, get_count, get_object
from runtab.core.providers.messages import IMAGE_BYTES, Message
from runtab.core.providers.response import ReportedUsage, ResponseParser
from runtab.core.providers.stated_cost import parse_stated_cost

# OpenAI writes its prompt cache without being asked to, and its newer models charge for that.
CACHE_WRITE_KEYS = ("cache_write_tokens",)

_ATTACHMENT_KINDS = {
    "image_url": "image",
    "input_image": "image",
    "computer_screenshot": "image",
    "file": "file",
    "input_file": "file",
    "input_audio": "audio",
    "video_url": "video",
}
# gpt-4o-mini scales an image's count so that it costs the same as on gpt-4o. The later models can take an image at its
# original size, of up to 30,000 patches.
_MAX_IMAGE_TOKENS = ((re.compile(r"gpt-4o-mini"), 48_200), (re.compile(r"gpt-(5\.[4-9]|[6-9])"), 36_000))
_OPENAI_MODEL = re.compile(r"(ft:)?((chat)?gpt-(?!oss)|o\d|codex|chat-latest)")
_GROK_MODEL = re.compile(r"(^|[/.])grok-(?P<without_reasoning>2|3(?!-mini)|.*non-reasoning)?")


@lru_cache(maxsize=1024)
def is_openai_model(model: str) -> bool:
    return _OPENAI_MODEL.match(model) is not None


@lru_cache(maxsize=1024)
def _match_grok_model(model: str) -> re.Match[str] | None:
    return _GROK_MODEL.search(model.lower())


def has_unbounded_output(model: str, body: JsonObject) -> bool:
    """Return whether `body` can get output that no cap limits. xAI's caps exclude reasoning and function calls."""
    if not (match := _match_grok_model(model)):
        return False
    effort = body.get("reasoning_effort") or get_object(body, "reasoning").get("effort")
    return bool(body.get("tools") or body.get("functions")) or not (match["without_reasoning"] or effort == "none")


def parse_message(role: str, content: Any, tool_call_id: str | None = None) -> Message:
    """Parse `content`, which is a string, a content part, or a list of either."""
    if not content or isinstance(content, str):
        return Message(role, content, tool_call_id)
    message = Message(role, None, tool_call_id)
    for part in content if isinstance(content, list) else [content]:
        text = part if isinstance(part, str) else part.get("text", part.get("refusal"))
        if isinstance(text, str):
            message.texts.append(text)
        elif kind := _ATTACHMENT_KINDS.get(part.get("type")):
            message.add_attachment(kind, part)
        else:
            message.add_hidden_part(part)
    return message


@lru_cache(maxsize=1024)
def get_extra_image_tokens(model: str) -> int:
    """Return the tokens that `model` may count for one image, beyond the usual allowance."""
    return next((tokens - IMAGE_BYTES for pattern, tokens in _MAX_IMAGE_TOKENS if pattern.search(model)), 0)


def parse_context(body: JsonObject) -> dict[str, str]:
    """Return the price modifiers in a request or response body."""
    tier = body.get("service_tier")
    return {"service_tier": tier} if isinstance(tier, str) and tier != "auto" else {}


def build_reported_usage(counts: Usage, usage: JsonObject) -> ReportedUsage:
    """Complete the `counts` that were found in `usage` with omitted output, in place, and with the stated charge."""
    input_tokens = counts.get("input_tokens", 0)
    output_tokens = counts.get("output_tokens", 0)
    reasoning_tokens = counts.get("output_reasoning_tokens", 0)
    # Some servers omit reasoning from the output count, though not from the total.
    if reasoning_tokens > output_tokens:
        output_tokens += reasoning_tokens
    if usage.get("total_tokens") != input_tokens + output_tokens:
        output_tokens = max(output_tokens, get_count(usage, "total_tokens") - input_tokens)
    if not (input_tokens or output_tokens):  # some servers send zeros when they have no counts
        return ReportedUsage({}, parse_stated_cost(usage))
    counts["output_tokens"] = output_tokens
    return ReportedUsage(counts, parse_stated_cost(usage))


class OpenAIResponseParser(ResponseParser):
    """The base class of the parsers for OpenAI's formats."""

    def _set_usage(self, reported: ReportedUsage) -> None:
        if reported.counts:
            self.response.usage = reported.counts
            self.response.has_final_usage = True
        self.response.cost_usd = reported.cost_usd or self.response.cost_usd
        self.response.context |= reported.context
