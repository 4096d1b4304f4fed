"""Reads the provider's own response or usage object, which some dialects forward, with the SDK's parsers.

`fields` is the span's `SpanFields`. Every function here ignores a value that is not an object.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from pydantic.alias_generators import to_camel

from runtab.core.providers import anthropic_usage, gemini_interactions, gemini_usage, openai_chat, openai_responses
from runtab.core.providers.json_utils import CountPaths, JsonObject, get_count, get_object, get_objects
from runtab.core.providers.response import ReportedUsage
from tracker.ingest.otlp.traces.dialects.base import USAGE_FIELDS, SpanFields

# A span does not name the wire format of its usage object, so these keys identify it.
_GEMINI_KEYS = frozenset(("promptTokenCount", "candidatesTokenCount", "prompt_token_count", "candidates_token_count"))
_GEMINI_INTERACTIONS_KEYS = frozenset(("total_input_tokens", "total_output_tokens"))
_OPENAI_CHAT_KEYS = frozenset(("prompt_tokens", "completion_tokens", "prompt_tokens_details"))
_ANTHROPIC_KEYS = frozenset(
    ("cache_read_input_tokens", "cache_creation_input_tokens", "cache_creation", "server_tool_use", "iterations")
) | {"service_tier", "speed", "inference_geo"}
_OPENAI_RESPONSES_KEYS = frozenset(("input_tokens", "output_tokens", "is_byok"))
# LangChain has a chat response's usage under `token_usage`.
_USAGE_OBJECT_FIELDS = ("usage", "token_usage", "usageMetadata", "usage_metadata")
_MAX_GEMINI_DEPTH = 3

find_unknown_counts = CountPaths({}).find_unknown_counts  # for an object of which no key is known
_to_camel = lru_cache(maxsize=256)(to_camel)


def add_usage_fields(usage: Any, fields: SpanFields) -> None:
    """Add the counts, the price modifiers and the stated charge in `usage` to `fields`."""
    if not isinstance(usage, dict):
        return
    _add_billing({}, usage, fields)
    if total_tokens := get_count(usage, "total_tokens"):
        fields.setdefault("total_tokens", total_tokens)


def add_response_fields(response: Any, fields: SpanFields) -> None:
    """Add the id of `response` to `fields`, and everything in it that determines the charge."""
    if not isinstance(response, dict):
        return
    response_id = response.get("id") or response.get("response_id") or response.get("responseId")
    if isinstance(response_id, str):
        fields.setdefault("response_id", response_id)
    if isinstance(service_tier := response.get("service_tier"), str):
        fields.setdefault("context", {}).setdefault("service_tier", service_tier)
    for name in _USAGE_OBJECT_FIELDS:
        if usage := get_object(response, name):
            _add_billing(response, usage, fields)
            return
    if "x_groq" in response or "tool_usage" in response:
        _add_billing(response, get_object(get_object(response, "x_groq"), "usage"), fields)


def add_reported_usage(reported: ReportedUsage, fields: SpanFields) -> None:
    """Merge `reported` into `fields`. Of two counts the larger is kept, since instrumentors omit parts of a total."""
    for key, count in reported.counts.items():
        if key not in USAGE_FIELDS:
            fields.setdefault("other_usage", {})[key] = count
        elif type(attribute_count := fields.setdefault(key, count)) is int and 0 <= attribute_count < count:
            fields[key] = count
    if "input_tokens" in reported.counts and "output_tokens" not in reported.counts:
        fields["has_zero_output"] = True
    if reported.context:
        fields["context"] = reported.context | fields.get("context", {})
    if reported.cost_usd is not None:
        fields.setdefault("cost_usd", reported.cost_usd)
    if reported.nested_calls:
        fields["nested_calls"] = reported.nested_calls


def _add_billing(response: JsonObject, usage: JsonObject, fields: SpanFields) -> None:
    if parse_billing := _select_parser(response, usage):
        model = response.get("model") or fields.get("model") or fields.get("request_model")
        add_reported_usage(parse_billing({**response, "usage": usage, "model": model}), fields)


def _select_parser(response: JsonObject, usage: JsonObject) -> Callable[[JsonObject], ReportedUsage] | None:
    """Return the parser of the wire format that the keys of `usage` identify, or None if they identify none."""
    if not _GEMINI_KEYS.isdisjoint(usage):
        return _parse_gemini_billing
    if not _OPENAI_CHAT_KEYS.isdisjoint(usage):  # before Anthropic's keys, which LiteLLM adds to this format
        return openai_chat.parse_billing
    if not _GEMINI_INTERACTIONS_KEYS.isdisjoint(usage):
        return gemini_interactions.parse_billing
    if not _ANTHROPIC_KEYS.isdisjoint(usage):
        return anthropic_usage.parse_billing
    if _OPENAI_RESPONSES_KEYS.isdisjoint(usage) and "tool_usage" not in response:
        return None
    # Anthropic's format has the same keys for its totals.
    if "stop_reason" in response or "thinking_tokens" in get_object(usage, "output_tokens_details"):
        return anthropic_usage.parse_billing
    return openai_responses.parse_billing


def _parse_gemini_billing(response: JsonObject) -> ReportedUsage:
    """Parse a generateContent response, in the wire format or as the Python client dumps it, in snake case."""
    candidates = [
        {"groundingMetadata": _restore_camel_case(metadata)}
        for candidate in get_objects(response, "candidates")
        if (metadata := candidate.get("grounding_metadata") or candidate.get("groundingMetadata"))
    ]
    usage = _restore_camel_case(response["usage"])
    return gemini_usage.parse_billing(
        {"usageMetadata": usage, "candidates": candidates, "modelVersion": response["model"]}
    )


def _restore_camel_case(value: Any, depth: int = 0) -> Any:
    if isinstance(value, list) and depth < _MAX_GEMINI_DEPTH:
        return [_restore_camel_case(item, depth + 1) for item in value]
    if isinstance(value, dict) and depth < _MAX_GEMINI_DEPTH:
        return {_to_camel(key[:100]): _restore_camel_case(item, depth + 1) for key, item in value.items() if item}
    return value
