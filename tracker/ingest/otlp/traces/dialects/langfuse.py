"""Langfuse's SDKs, whose attribute values are JSON strings."""

import re
from typing import Any

from tracker.ingest.otlp.attribute_utils import get_path, parse_json_or_keep
from tracker.ingest.otlp.span import Span
from tracker.ingest.otlp.traces.dialects.base import Dialect, SpanFields, unwrap_keyword_arguments
from tracker.ingest.otlp.traces.dialects.langchain_common import extract_agent_fields
from tracker.ingest.otlp.traces.dialects.provider_usage import add_usage_fields, find_unknown_counts

_PREFIX = "langfuse.observation."
# In Langfuse's own usage format, the keys are disjoint ("input", "input_cache_read"), so a field is the sum of
# the keys that match its pattern.
_USAGE_KEY_PATTERNS = {
    "input_tokens": re.compile(r"input(?!_priority)|cache_(read|creation)_input_tokens"),
    "output_tokens": re.compile(r"output(?!_priority)"),
    "cache_read_tokens": re.compile(r"input_\w*(cache_read|cached_tokens)|cache_read_input_tokens"),
    "cache_write_tokens": re.compile(r"input_(cache_creation|cache_write|ephemeral)|cache_creation_input_tokens"),
    "cache_write_1h_tokens": re.compile(r"input_(cache_creation|ephemeral)_1h"),
    "output_reasoning_tokens": re.compile(r"output_\w*reasoning"),
    **{
        f"{direction}_{modality}_tokens": re.compile(rf"{direction}_(modality_)?{modality}")
        for direction in ("input", "output")
        for modality in ("audio", "image", "video")
    },
}
_KNOWN_USAGE_KEY_PREFIXES = ("input", "output", "total", "cache_read_input", "cache_creation_input")


def _postprocess(span: Span, fields: SpanFields) -> None:
    """Read the agent name and the error level, and the details of a model call or the arguments of any other span."""
    if f"{_PREFIX}metadata.ls_integration" in span.attributes:
        extract_agent_fields(span.name, _parse_attribute(span, "metadata.lc_agent_name"), fields)
    kind = fields.get("kind")
    if kind == "agent":
        fields.setdefault("agent", span.name)
    if kind == "model":
        _extract_generation_fields(span, fields)
    else:
        unwrap_keyword_arguments(fields)
    span.failed = span.failed or fields.get("level") == "ERROR"


def _parse_attribute(span: Span, name: str) -> Any:
    return parse_json_or_keep(span.attributes.get(f"{_PREFIX}{name}"))


def _extract_generation_fields(span: Span, fields: SpanFields) -> None:
    """Read the usage, cost, response id, service tier and messages of a model call."""
    usage = parse_json_or_keep(fields.get("usage_details"))
    if isinstance(usage, dict) and usage.keys() & {"input", "output"}:
        for field, pattern in _USAGE_KEY_PATTERNS.items():
            if counts := [count for key, count in usage.items() if isinstance(count, int) and pattern.match(key)]:
                fields.setdefault(field, sum(counts))
        other_counts = {key: count for key, count in usage.items() if not key.startswith(_KNOWN_USAGE_KEY_PREFIXES)}
        fields["other_usage"] = find_unknown_counts(other_counts)
    else:
        add_usage_fields(usage, fields)
    cost = get_path(parse_json_or_keep(fields.get("cost_details")), "total")
    if cost is not None:
        fields.setdefault("reported_cost_usd", cost)
    response_id = _parse_attribute(span, "metadata.id")
    if str(response_id).startswith("resp_"):  # user-defined metadata may also have an `id`
        fields.setdefault("response_id", response_id)
    service_tier = get_path(_parse_attribute(span, "model.parameters"), "service_tier")
    if isinstance(service_tier, str):
        fields.setdefault("request_service_tier", service_tier)
    match parse_json_or_keep(fields.get("input")):
        case {"messages": _} as request:
            fields["input"] = request.pop("messages")
            span.attributes.update(request)


DIALECT = Dialect(
    kinds={
        f"{_PREFIX}type": {
            "generation": "model",
            "embedding": "model",
            "tool": "tool",
            "agent": "agent",
            **dict.fromkeys(("span", "event", "chain", "retriever", "evaluator", "guardrail"), "other"),
        }
    },
    fields={
        "model": (f"{_PREFIX}model.name",),
        "usage_details": (f"{_PREFIX}usage_details",),
        "cost_details": (f"{_PREFIX}cost_details",),
        "level": (f"{_PREFIX}level",),
        "error_message": (f"{_PREFIX}status_message",),
        "user": ("langfuse.user.id",),
        "conversation": ("langfuse.session.id",),
        "tags": ("langfuse.trace.tags",),
        "input": (f"{_PREFIX}input", "langfuse.trace.input"),
        "output": (f"{_PREFIX}output", "langfuse.trace.output"),
    },
    postprocess=_postprocess,
    marker_attributes=(f"{_PREFIX}type",),
)
