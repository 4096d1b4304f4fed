"""The tool format of OpenAI's Chat Completions API."""

from collections.abc import Sequence
from typing import Any

from runtab.tools.definition import Tool
from runtab.tools.formats.base import ParamList, ToolRequest
from runtab.tools.result import Outcome, get_field
from runtab.tools.strict_schema import StrictDialect

STRICT_DIALECT = StrictDialect(
    keywords=frozenset(
        {"pattern", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minItems", "maxItems"}
    ),
    requires_all_properties=True,
    allows_recursion=True,
)


def build_schemas(tools: Sequence[Tool], is_strict: bool) -> ParamList:
    dialect = STRICT_DIALECT if is_strict else None
    # Some compatible servers reject the `strict` field even when it is false.
    strict_field = {"strict": True} if is_strict else {}
    return [
        {"type": "function", "function": tool.build_declaration("parameters", dialect) | strict_field} for tool in tools
    ]


def build_call_options(instructions: str, messages: ParamList, tools: ParamList, is_strict: bool) -> dict[str, Any]:
    system = [{"role": "system", "content": instructions}] if instructions else []
    return {"messages": system + messages, "tools": tools}


def parse_request(item: Any) -> ToolRequest | None:
    if function := get_field(item, "function"):
        return ToolRequest(get_field(function, "name"), get_field(function, "arguments"), get_field(item, "id"))
    return None


def build_result_messages(requests: Sequence[ToolRequest], outcomes: Sequence[Outcome]) -> ParamList:
    return [
        {"role": "tool", "tool_call_id": request.id, "content": outcome.text}
        for request, outcome in zip(requests, outcomes, strict=True)
    ]
