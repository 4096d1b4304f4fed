"""The tool format of Anthropic's Messages API."""

from collections.abc import Sequence
from typing import Any

from runtab.tools.definition import Tool
from runtab.tools.formats.base import ParamList, ToolRequest
from runtab.tools.result import Outcome, get_field
from runtab.tools.strict_schema import StrictDialect


def build_schemas(tools: Sequence[Tool], is_strict: bool) -> ParamList:
    dialect = StrictDialect() if is_strict else None
    strict_field = {"strict": True} if is_strict else {}
    return [tool.build_declaration("input_schema", dialect) | strict_field for tool in tools]


def build_call_options(instructions: str, messages: ParamList, tools: ParamList, is_strict: bool) -> dict[str, Any]:
    return {"system": instructions, "messages": messages, "tools": tools}


def parse_request(item: Any) -> ToolRequest | None:
    if get_field(item, "type") == "tool_use":
        return ToolRequest(get_field(item, "name"), get_field(item, "input"), get_field(item, "id"))
    return None


def build_result_messages(requests: Sequence[ToolRequest], outcomes: Sequence[Outcome]) -> ParamList:
    results = [
        {"type": "tool_result", "tool_use_id": request.id, "content": outcome.text, "is_error": outcome.failed}
        for request, outcome in zip(requests, outcomes, strict=True)
    ]
    return [{"role": "user", "content": results}]
