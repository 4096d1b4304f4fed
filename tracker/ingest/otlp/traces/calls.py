"""Builds the `protocol.Call` of a span: its model, its usage and its price modifiers."""

import re
from hashlib import blake2b
from typing import Any

from runtab.core.pricing.catalog import find_url_provider_id
from runtab.core.pricing.modifiers import select_inherited_modifiers
from runtab.core.providers.request import BYTES_PER_TOKEN
from runtab.core.providers.response import NestedCall
from runtab.core.providers.url_context import parse_url_context
from tracker.ingest.otlp.span import Span
from tracker.ingest.otlp.traces.dialects.base import USAGE_FIELDS, SpanFields
from tracker.ingest.otlp.traces.dialects.provider_usage import find_unknown_counts

# Response ids that LiteLLM, LangChain, the Vercel AI SDK and OpenAI Agents generate themselves. No other report of
# the same call has them, so they would prevent deduplication.
_SYNTHETIC_RESPONSE_ID = re.compile(
    r"(chatcmpl|run)-[0-9a-f]{8}-|resp_bGl0ZWxsbT|lc_run-|run--|ai(txt|obj)-|__fake_id__"
)
# On Bedrock, the price depends on the region, and only the requested model name contains the region.
_REGIONAL_MODEL = re.compile(r"(.*/)?(us|us-gov|eu|apac|jp|au|ca|global)\.[a-z]+\.")
# Frameworks that report their own name as the provider. The model name alone then determines the price.
_FRAMEWORK_NAMES = frozenset({"strands-agents", "gcp.vertex.agent", "langchain", "langgraph", "crewai"})

_COPIED_CALL_FIELDS = frozenset({"model", "request_model", "cost_usd", "reported_cost_usd", "first_token_us"})
_COPIED_NESTED_STEP_FIELDS = ("trace_id", "parent_id", "start_us", "end_us", "service", "agent", "user", "conversation")
_USAGE_ATTRIBUTE_PREFIXES = ("gen_ai.usage.", "llm.token_count.", "llm.usage.", "ai.usage.")
_URL_HOST = re.compile(r"https://([\w.-]{1,253})", re.IGNORECASE)
_MAX_HOST_LENGTH = 253
_MAX_NESTED_CALLS = 20
_ZERO_VALUES = (0, "0")


def build_call(span: Span, kind: str, fields: SpanFields) -> dict[str, Any] | None:
    """Return an unvalidated `protocol.Call`, or None if the span is no model call and has no usage or charge."""
    is_counted = has_usage(fields)
    if not (is_counted or kind == "model" or "cost_usd" in fields):
        return None
    call = {field: value for field, value in fields.items() if field in _COPIED_CALL_FIELDS}
    if is_counted:
        call["usage"] = _build_usage(span, fields)
        if "unreported" in fields:
            call["unreported"] = fields["unreported"]
        if undercounted_key := _find_undercounted_key(span, call["usage"], fields):
            call["unreported"] = list(dict.fromkeys([*call.get("unreported", ()), undercounted_key]))
        if "tool_definitions" in fields:
            call["definition_tokens"] = len(str(fields["tool_definitions"])) // BYTES_PER_TOKEN
    if _REGIONAL_MODEL.match(call.get("request_model", "")):
        call.pop("model", None)
    host = _get_host(span)
    provider = fields.get("provider")
    if host and provider in (None, "openai"):  # the name of the client library, whichever server it calls
        provider = find_url_provider_id(f"https://{host}/") or provider
    if provider and provider not in _FRAMEWORK_NAMES:
        call["provider"] = provider
    response_id = fields.get("response_id")
    if response_id and not _SYNTHETIC_RESPONSE_ID.match(response_id):
        call["response_id"] = response_id
    if context := _build_context(host, fields):
        call["context"] = context
    return call


def build_nested_steps(step: dict[str, Any], nested_calls: list[NestedCall]) -> list[dict[str, Any]]:
    """Return a sibling of `step` for each call that the provider made for it. A resent span yields the same ids."""
    shared_fields = {field: step[field] for field in _COPIED_NESTED_STEP_FIELDS if field in step}
    shared_call = {"provider": step["call"].get("provider", "")}
    if context := select_inherited_modifiers(step["call"].get("context", {})):
        shared_call["context"] = context
    return [
        {
            **shared_fields,
            "id": blake2b(f"{step['id'].lower()}/{index}".encode(), digest_size=8).hexdigest(),
            "kind": "model",
            "name": nested_call.model,
            "call": {**shared_call, "model": nested_call.model, "usage": nested_call.usage},
        }
        for index, nested_call in enumerate(nested_calls[:_MAX_NESTED_CALLS])
    ]


def _build_usage(span: Span, fields: SpanFields) -> dict[str, Any]:
    """Return the span's counts, including those in usage attributes that no dialect knows."""
    usage = {field: count for field, count in fields.items() if field in USAGE_FIELDS}
    if len(usage) > 2 and "total_tokens" in fields:  # it has more than the input and output counts
        _add_excluded_tokens(usage, fields["total_tokens"])
    if "other_usage" in fields:
        usage |= fields["other_usage"]
    if unknown_keys := [key for key in span.attributes if key.startswith(_USAGE_ATTRIBUTE_PREFIXES)]:
        usage |= find_unknown_counts({key: span.attributes[key] for key in unknown_keys})
    return usage


def _find_undercounted_key(span: Span, usage: dict[str, Any], fields: SpanFields) -> str | None:
    """Return the key of the input or output count if it is too low or absent, or else None.

    A span's `total_tokens` decides, if it has one: an absent count is 0 if the other count equals the total.
    """
    total_tokens = fields.get("total_tokens")
    input_tokens = usage.get("input_tokens", 0)
    output_tokens = usage.get("output_tokens", 0)
    are_integers = isinstance(total_tokens, int) and isinstance(input_tokens, int) and isinstance(output_tokens, int)
    if are_integers and total_tokens:
        if total_tokens > input_tokens + output_tokens:
            return "output_tokens" if input_tokens else "input_tokens"
        return None
    if "input_tokens" not in usage:
        return "input_tokens"
    if "output_tokens" not in usage and "has_zero_output" not in fields and not _is_embedding(span, fields):
        return "output_tokens"
    return None


def _is_embedding(span: Span, fields: SpanFields) -> bool:
    """Return whether the span's name, operation or model shows that it is an embedding, which has no output tokens."""
    names = (span.name, span.attributes.get("gen_ai.operation.name"), fields.get("model"), fields.get("request_model"))
    return any("embed" in str(name).lower() for name in names)


def _get_host(span: Span) -> str:
    """Return the host that the call was sent to, or "" if the span does not report it."""
    if host := span.attributes.get("server.address"):
        return str(host)[:_MAX_HOST_LENGTH]
    base_url = span.attributes.get("gen_ai.openai.api_base")
    return match[1] if base_url and (match := _URL_HOST.match(str(base_url))) else ""


def _build_context(host: str, fields: SpanFields) -> dict[str, str]:
    """Return the price modifiers. Those of the response replace those of the request."""
    context = dict(parse_url_context(f"https://{host}")) if host else {}
    if "request_context" in fields:
        context |= fields["request_context"]
    if "request_service_tier" in fields:
        context["service_tier"] = fields["request_service_tier"]
    if "context" in fields:
        context |= fields["context"]
    for field in ("service_tier", "speed"):
        if field in fields:
            context[field] = fields[field]
    return context


def has_usage(fields: SpanFields) -> bool:
    """Return whether the span reports a non-zero count. Frameworks write zeros when the provider sent no usage."""
    if fields.get("input_tokens", 0) not in _ZERO_VALUES:
        return True
    has_totals = "input_tokens" in fields or "output_tokens" in fields
    return has_totals and any(fields.get(field, 0) not in _ZERO_VALUES for field in USAGE_FIELDS)


def _add_excluded_tokens(usage: dict[str, Any], total_tokens: Any) -> None:
    """Add cache tokens to the input count and reasoning tokens to the output count, if the sender excluded them.

    They were excluded if `total_tokens` exceeds input plus output by exactly their number.
    """
    if not all(isinstance(count, int) and count >= 0 for count in (total_tokens, *usage.values())):
        return
    cache_tokens = usage.get("cache_read_tokens", 0) + usage.get("cache_write_tokens", 0)
    reasoning_tokens = usage.get("output_reasoning_tokens", 0)
    input_tokens = usage.get("input_tokens", 0)
    output_tokens = usage.get("output_tokens", 0)
    excluded_tokens = total_tokens - input_tokens - output_tokens
    for extra_input, extra_output in ((0, reasoning_tokens), (cache_tokens, 0), (cache_tokens, reasoning_tokens)):
        if excluded_tokens > 0 and extra_input + extra_output == excluded_tokens:
            usage.update(input_tokens=input_tokens + extra_input, output_tokens=output_tokens + extra_output)
            return
