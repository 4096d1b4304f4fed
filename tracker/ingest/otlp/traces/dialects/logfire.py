"""Logfire: its own spans, and its instrumentation of provider clients and OpenAI Agents."""

from tracker.ingest.otlp.attribute_utils import parse_json_or_keep, scale_duration
from tracker.ingest.otlp.span import Span
from tracker.ingest.otlp.traces.dialects.base import Dialect, SpanFields
from tracker.ingest.otlp.traces.dialects.provider_usage import add_usage_fields

_OPENAI_AGENTS_KINDS_BY_SPAN_NAME = {"Agent run: {name!r}": "agent", "Function: {name}": "tool"}


def _postprocess(span: Span, fields: SpanFields) -> None:
    """Read OpenAI Agents spans and raw usage, and resolve pending spans and streamed calls."""
    attributes = span.attributes
    if kind := _OPENAI_AGENTS_KINDS_BY_SPAN_NAME.get(span.name):
        fields["kind"] = kind
        fields[kind] = str(attributes.pop("name", span.name))
        fields.update({field: attributes.pop(field) for field in ("input", "output") if field in attributes})
    span.name = str(fields.get("message", span.name))  # the name is an unformatted template
    add_usage_fields(parse_json_or_keep(fields.get("raw_usage")), fields)
    if fields.get("tags") == ["LLM"]:
        del fields["tags"]
    if fields.get("span_type") == "pending_span":
        # A pending span reports the start of another span, whose id is in its `parent_id`.
        span.id = span.parent_id
        span.parent_id = str(attributes.pop("logfire.pending_parent_id", ""))
        fields["status"] = "running"
    elif fields.get("kind") == "model" and "request_data" in attributes:
        _resolve_streamed_call(span, fields)


def _resolve_streamed_call(span: Span, fields: SpanFields) -> None:
    """Make the log record of a streamed call its only model step.

    Logfire reports a stream as two siblings: a span for the request, without the response, and a log record at the end.
    """
    if fields.get("span_type") == "log":
        span.start_ns = max(0, span.end_ns - scale_duration(span.attributes.get("duration"), 10**9))
    elif not span.failed and fields.keys().isdisjoint(("input_tokens", "response_id", "output")):
        fields["kind"] = "other"
        fields.pop("input", None)  # the log record also contains the input


DIALECT = Dialect(
    fields={
        "span_type": ("logfire.span_type",),
        "message": ("logfire.msg",),
        "raw_usage": ("gen_ai.usage.raw",),
        "reported_cost_usd": ("operation.cost",),
        "tags": ("logfire.tags",),
    },
    redundant_attributes=("logfire.msg_template", "logfire.json_schema"),
    postprocess=_postprocess,
    marker_attributes=("logfire.span_type", "gen_ai.usage.raw"),
)
