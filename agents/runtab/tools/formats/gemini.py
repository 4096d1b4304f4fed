"""The tool format of Gemini's generateContent API."""

from collections.abc import Sequence
from typing import Any

from runtab.tools.definition import Tool
from runtab.tools.formats.base import ParamList, ToolRequest
from runtab.tools.result import Outcome, get_field


def build_schemas(tools: Sequence[Tool], is_strict: bool) -> ParamList:
    declarations = [tool.build_declaration("parameters_json_schema") for tool in tools]
    return [{"function_declarations": declarations}] if declarations else []


def build_call_options(instructions: str, messages: ParamList, tools: ParamList, is_strict: bool) -> dict[str, Any]:
    config: dict[str, Any] = {"system_instruction": instructions, "tools": tools}
    if tools and is_strict:  # in this API, strict mode is an option of the call and not of each tool
        config["tool_config"] = {"function_calling_config": {"mode": "VALIDATED"}}
    return {"contents": messages, "config": {name: value for name, value in config.items() if value}}


def parse_request(item: Any) -> ToolRequest | None:
    call = get_field(item, "function_call") or get_field(item, "functionCall")
    if not call and get_field(item, "type") is None and get_field(item, "name"):  # from `response.function_calls`
        call = item
    return ToolRequest(get_field(call, "name"), get_field(call, "args"), get_field(call, "id")) if call else None


def build_result_messages(requests: Sequence[ToolRequest], outcomes: Sequence[Outcome]) -> ParamList:
    parts = [
        {"function_response": _build_function_response(request, outcome)}
        for request, outcome in zip(requests, outcomes, strict=True)
    ]
    return [{"role": "user", "parts": parts}]


def _build_function_response(request: ToolRequest, outcome: Outcome) -> dict[str, Any]:
    response = {"name": request.name, "response": {"error" if outcome.failed else "output": outcome.value}}
    return {"id": request.id, **response} if request.id else response
