"""The tool format of OpenAI's Responses API."""

from collections.abc import Sequence
from typing import Any

from runtab.tools.definition import Tool
from runtab.tools.formats.base import ParamList, ToolRequest
from runtab.tools.formats.openai_chat import STRICT_DIALECT
from runtab.tools.result import Outcome, get_field


def build_schemas(tools: Sequence[Tool], is_strict: bool) -> ParamList:
    dialect = STRICT_DIALECT if is_strict else None
    return [
        {"type": "function", **tool.build_declaration("parameters", dialect), "strict": is_strict} for tool in tools
    ]


def build_call_options(instructions: str, messages: ParamList, tools: ParamList, is_strict: bool) -> dict[str, Any]:
    return {"instructions": instructions, "input": messages, "tools": tools}


def parse_request(item: Any) -> ToolRequest | None:
    if get_field(item, "type") == "function_call":
        return ToolRequest(get_field(item, "name"), get_field(item, "arguments"), get_field(item, "call_id"))
    return None


def build_result_messages(requests: Sequence[ToolRequest], outcomes: Sequence[Outcome]) -> ParamList:
    return [
        {"type": "function_call_output", "call_id": request.id, "output": outcome.text}
        for request, outcome in zip(requests, outcomes, strict=True)
    ]
