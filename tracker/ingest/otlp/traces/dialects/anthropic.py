"""The built-in instrumentation of Anthropic's Python client."""

from runtab.core.providers import anthropic_usage
from runtab.core.providers.response import ReportedUsage
from tracker.ingest.otlp.span import Span
from tracker.ingest.otlp.traces.dialects.base import Dialect, SpanFields, mark_unreported
from tracker.ingest.otlp.traces.dialects.provider_usage import add_reported_usage

_FIELDS_BY_COMPACTION_ATTRIBUTE = {
    f"anthropic.usage.compaction.{field}": field for field in ("input_tokens", "output_tokens")
}


def _postprocess(span: Span, fields: SpanFields) -> None:
    """Apply compaction and refusals to the usage, and mark what the client's span does not report."""
    attributes = span.attributes
    _add_compaction_tokens(span, fields)
    if attributes.get("anthropic.message.stop_reason") == "refusal" and not fields.get("output_tokens"):
        reported = ReportedUsage({})
        anthropic_usage.apply_refusal(reported, attributes.get("anthropic.message.stop_details.category"))
        add_reported_usage(reported, fields)
    # The span sums the attempts of all models, billed or not.
    if "server-side-fallback" in str(attributes.get("anthropic.beta")) and _is_served_by_other_model(fields):
        mark_unreported(fields, "declined_attempts")
    if "fast-mode" in str(attributes.get("anthropic.beta")):  # the span does not say whether the call ran in that mode
        mark_unreported(fields, "fast_mode_tokens")
    if "web_search_20" in str(fields.get("tool_definitions")):
        mark_unreported(fields, "web_searches")


def _is_served_by_other_model(fields: SpanFields) -> bool:
    return "model" in fields and fields["model"] != fields.get("request_model")


def _add_compaction_tokens(span: Span, fields: SpanFields) -> None:
    """Add the tokens of conversation compaction, which are billed but are not included in the call's usage."""
    for key, field in _FIELDS_BY_COMPACTION_ATTRIBUTE.items():
        compaction_tokens = span.attributes.get(key)
        if isinstance(fields.get(field), int) and isinstance(compaction_tokens, int):
            fields[field] += compaction_tokens


DIALECT = Dialect(
    fields={
        "cache_write_1h_tokens": ("anthropic.usage.cache_creation.ephemeral_1h_input_tokens",),
        "service_tier": ("anthropic.response.service_tier",),
    },
    redundant_attributes=("anthropic.usage.cache_creation.ephemeral_5m_input_tokens",),
    postprocess=_postprocess,
    marker_attributes=tuple(_FIELDS_BY_COMPACTION_ATTRIBUTE),
    scope_prefixes=("com.anthropic.sdk",),
)
