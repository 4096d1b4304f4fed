"""LiteLLM's callbacks. The default callback may write to the caller's span, so the scope does not identify it."""

import re
from typing import Any

from tracker.ingest.otlp.attribute_utils import get_path, parse_json_or_keep, pop_indexed_attributes
from tracker.ingest.otlp.span import Span
from tracker.ingest.otlp.traces.dialects.base import Dialect, SpanFields
from tracker.ingest.otlp.traces.dialects.provider_usage import add_usage_fields

_JSON_BY_PYTHON_TOKEN = {"'": '"', "None": "null", "True": "true", "False": "false"}
_PYTHON_TOKEN = re.compile("|".join(_JSON_BY_PYTHON_TOKEN))


def _postprocess(span: Span, fields: SpanFields) -> None:
    """Read the usage object, make cache hits free, restore the tool calls, and remove empty attributes."""
    if "usage_repr" in fields:  # the only attribute with cache token counts
        add_usage_fields(_parse_repr(str(fields["usage_repr"])), fields)
    if span.attributes.get("litellm.cache_hit") in (True, "True"):  # no request reached the provider
        fields["cost_usd"] = 0
        fields.pop("response_id", None)
    _restore_tool_calls(span, fields)
    # LiteLLM writes dozens of empty attributes.
    span.attributes = {key: value for key, value in span.attributes.items() if value != ""}


def _parse_repr(text: str) -> Any:
    """Parse the `repr` of a dict of simple values, by translating it to JSON."""
    return parse_json_or_keep(_PYTHON_TOKEN.sub(lambda match: _JSON_BY_PYTHON_TOKEN[match[0]], text))


def _restore_tool_calls(span: Span, fields: SpanFields) -> None:
    """Add the tool calls from the indexed attributes to the output message, which omits them."""
    tool_calls = [
        {"function": {"name": call["function_call.name"], "arguments": call.get("function_call.arguments")}}
        for call in pop_indexed_attributes(span.attributes, "gen_ai.completion.")
        if "function_call.name" in call
    ]
    match parse_json_or_keep(fields.get("output")):
        case [{"parts": list(parts)} as message]:
            if tool_calls and all(get_path(part, "type") == "text" for part in parts):
                fields["output"] = [message | {"tool_calls": tool_calls}]


DIALECT = Dialect(
    fields={
        "usage_repr": ("metadata.usage_object",),
        "reported_cost_usd": ("litellm.cost.total", "gen_ai.cost.total_cost"),
        "user": ("metadata.user_api_key_end_user_id", "llm.user"),
    },
    postprocess=_postprocess,
    marker_attributes=("litellm.call_id", "metadata.usage_object"),
)
