"""Strands Agents."""

from tracker.ingest.otlp.attribute_utils import get_path, parse_json_or_keep, scale_duration
from tracker.ingest.otlp.span import Span
from tracker.ingest.otlp.traces.dialects.base import USAGE_FIELDS, Dialect, SpanFields
from tracker.ingest.otlp.traces.messages import unwrap_tool_result


def _postprocess(span: Span, fields: SpanFields) -> None:
    """Discard cumulative usage, read the time to the first token, and unwrap a tool's result."""
    if fields.get("kind") != "model":
        # An agent's counts accumulate over the lifetime of the Agent object, so they do not measure this span.
        for field in USAGE_FIELDS:
            fields.pop(field, None)
    elif first_token_ms := span.attributes.pop("gen_ai.server.time_to_first_token", None):
        fields["first_token_us"] = scale_duration(first_token_ms, 1000)
    if fields.get("kind") == "tool" and "output" in fields:
        result = parse_json_or_keep(fields["output"])
        fields["output"] = unwrap_tool_result(get_path(result, 0, "parts", 0, "response") or result)


DIALECT = Dialect(
    redundant_attributes=("gen_ai.event.start_time", "gen_ai.event.end_time", "gen_ai.tool.status"),
    postprocess=_postprocess,
    scope_prefixes=("strands",),
)
