"""OpenLLMetry (Traceloop): the GenAI conventions, its decorators, and the indexed messages of earlier releases."""

from tracker.ingest.otlp.attribute_utils import parse_json_or_keep, pop_indexed_attributes
from tracker.ingest.otlp.records import Attributes
from tracker.ingest.otlp.span import Span
from tracker.ingest.otlp.traces.dialects.base import Dialect, SpanFields, unwrap_keyword_arguments
from tracker.ingest.otlp.traces.dialects.langchain_common import unwrap_tool_message
from tracker.ingest.otlp.traces.messages import Message

_KIND_ATTRIBUTE = "traceloop.span.kind"
_PROPERTY_PREFIX = "traceloop.association.properties."


def _postprocess(span: Span, fields: SpanFields) -> None:
    """Read the name of a decorated agent or tool, and the messages in indexed attributes."""
    kind = fields.get("kind")
    name = fields.get("entity_name")
    if name and kind == "agent":
        fields.setdefault("agent", str(name))
    elif kind == "tool":
        if name:
            fields.setdefault("tool", str(name))
        _unwrap_tool_content(fields)
    for field, prefix in (("input", "gen_ai.prompt."), ("output", "gen_ai.completion.")):
        if f"{prefix}0.role" in span.attributes or f"{prefix}0.content" in span.attributes:
            fields.setdefault(
                field, [_build_message(message) for message in pop_indexed_attributes(span.attributes, prefix)]
            )


def _unwrap_tool_content(fields: SpanFields) -> None:
    """Extract a tool's arguments and result from the LangChain callback arguments that wrap them."""
    unwrap_keyword_arguments(fields)
    match parse_json_or_keep(fields.get("input")):
        case {"input_str": text} as wrapper:
            fields["input"] = wrapper.get("inputs") or text
    match parse_json_or_keep(fields.get("output")):
        case {"output": result, "kwargs": _}:
            fields["output"] = unwrap_tool_message(result)


def _build_message(attributes: Attributes) -> Message:
    """Build a message from its flattened attributes."""
    tool_calls = [{"function": call} for call in pop_indexed_attributes(attributes, "tool_calls.")]
    content = attributes.get("content")
    parts = parse_json_or_keep(content)
    if isinstance(parts, list):
        content = parts
    return {"role": None, **attributes, "content": content, "tool_calls": tool_calls}


DIALECT = Dialect(
    kinds={
        _KIND_ATTRIBUTE: {"agent": "agent", "tool": "tool", "workflow": "other", "task": "other"},
        "llm.request.type": dict.fromkeys(("chat", "completion", "embedding"), "model"),
    },
    fields={
        "entity_name": ("traceloop.entity.name",),
        "total_tokens": ("llm.usage.total_tokens",),
        "output_reasoning_tokens": ("llm.usage.reasoning_tokens",),
        "agent": (f"{_PROPERTY_PREFIX}lc_agent_name",),
        "user": (f"{_PROPERTY_PREFIX}user_id",),
        "conversation": (f"{_PROPERTY_PREFIX}session_id", f"{_PROPERTY_PREFIX}thread_id"),
        "input": ("traceloop.entity.input", "gen_ai.task.input"),
        "output": ("traceloop.entity.output", "gen_ai.task.output"),
    },
    postprocess=_postprocess,
    marker_attributes=(
        _KIND_ATTRIBUTE,
        "gen_ai.prompt.0.role",
        "gen_ai.prompt.0.content",
        "gen_ai.completion.0.content",
    ),
    scope_prefixes=("opentelemetry.instrumentation.langchain",),
)
