"""Instrumentors that follow the GenAI conventions, but omit or miscount some of a provider's usage."""

from tracker.ingest.otlp.span import Span
from tracker.ingest.otlp.traces.dialects.base import Dialect, SpanFields, mark_unreported

_SCOPE_PREFIX = "opentelemetry.instrumentation."
_ANTHROPIC_SCOPE = f"{_SCOPE_PREFIX}anthropic"
_BEDROCK_SCOPE = f"{_SCOPE_PREFIX}bedrock"
_LANGCHAIN_SCOPE = f"{_SCOPE_PREFIX}langchain"
_SCOPES_WITHOUT_CACHE_COUNTS = (f"{_SCOPE_PREFIX}openai_v2", f"{_SCOPE_PREFIX}botocore")
_SHARED_HANDLER_SCOPE = "opentelemetry.util.genai.handler"  # openai_v2's scope with the latest conventions


def _mark_anthropic_stream(span: Span, fields: SpanFields) -> None:
    """Mark OpenLLMetry's output count of an Anthropic stream, which includes the first event's count twice.

    The only sign of a stream is that its usage attributes were set before its response model.
    """
    if span.origin.source != _ANTHROPIC_SCOPE:
        return
    keys = [key for key in span.attributes if key in ("gen_ai.usage.output_tokens", "gen_ai.response.model")]
    if keys == ["gen_ai.usage.output_tokens", "gen_ai.response.model"]:
        mark_unreported(fields, "output_tokens")


def _correct_cache_counts(span: Span, fields: SpanFields) -> None:
    source = span.origin.source
    if source == _BEDROCK_SCOPE:
        _add_cache_tokens_to_input(fields)
    elif source == _LANGCHAIN_SCOPE:
        model = str(fields.get("model") or fields.get("request_model"))
        if "claude" in model and not fields.get("cache_write_tokens"):
            mark_unreported(fields, "cache_write_tokens")  # it reports 0 whatever was written
    elif "cache_read_tokens" not in fields and (
        source.startswith(_SCOPES_WITHOUT_CACHE_COUNTS)
        or (source == _SHARED_HANDLER_SCOPE and fields.get("provider") == "openai")
    ):
        mark_unreported(fields, "cache_read_tokens")


def _add_cache_tokens_to_input(fields: SpanFields) -> None:
    """Complete Bedrock's input count, which excludes cache reads and writes, and which OpenLLMetry copies."""
    counts = [fields.get(field, 0) for field in ("input_tokens", "cache_read_tokens", "cache_write_tokens")]
    if "input_tokens" in fields and all(type(count) is int and count >= 0 for count in counts):
        fields["input_tokens"] = sum(counts)
        fields.pop("total_tokens", None)


DIALECT = Dialect(
    preprocess=_mark_anthropic_stream,
    postprocess=_correct_cache_counts,
    scope_prefixes=(
        _ANTHROPIC_SCOPE,
        _BEDROCK_SCOPE,
        _LANGCHAIN_SCOPE,
        _SHARED_HANDLER_SCOPE,
        *_SCOPES_WITHOUT_CACHE_COUNTS,
    ),
)
