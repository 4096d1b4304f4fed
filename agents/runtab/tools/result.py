"""Classifies the result of a tool call, and converts it to the `Outcome` that is sent to the model.

The text of every failure tells the model what to try next.
"""

import json
import traceback
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import orjson

from runtab.core import redaction

# Values of a step's `error_type`. A tool that raises is recorded with the name of its exception class.
UNKNOWN_TOOL = "UnknownTool"
INVALID_JSON = "InvalidJSON"
INVALID_ARGUMENTS = "InvalidArguments"
TOOL_TIMEOUT = "ToolTimeout"
FLAGGED_RESULT = "FlaggedResult"
TOOL_FAILED = "ToolFailed"

MAX_ERROR_CHARS = 2000
MAX_SUGGESTED_TOOLS = 50

_TYPES_WITHOUT_ERROR_FLAG = frozenset({str, bytes, int, float, bool, list, tuple, type(None)})
_DEFAULT_ADVICE = "Try different arguments or another tool, or tell the user what went wrong."
_TIMEOUT_ADVICE = (
    "It may still have taken effect, so check before you repeat it. Try a smaller request or another tool."
)


class failed(str):
    """A string result that marks the call as failed: `return failed("No such city.")`."""

    __slots__ = ()


class InvalidToolCallError(Exception):
    """A model requested a call that cannot be made, because the tool is unknown or the arguments are invalid."""

    def __init__(self, error_type: str, message: str) -> None:
        super().__init__(message)
        self.error_type = error_type


class Failure(NamedTuple):
    """A failure that a tool reported in its return value."""

    error_type: str
    message: str


class Outcome(NamedTuple):
    """The result of a dispatched call, as the model receives it."""

    value: Any  # a string or other JSON data
    error_type: str | None = None

    @property
    def failed(self) -> bool:
        return self.error_type is not None

    @property
    def text(self) -> str:
        """`value` if it is a string, else its JSON."""
        return self.value if isinstance(self.value, str) else json.dumps(self.value, ensure_ascii=False)


def get_field(source: Any, name: str) -> Any:
    """Return a field of a client library's object or of the equivalent dict, or None if it is missing."""
    return source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)


def parse_json_text(text: str) -> Any:
    """Return the object or array that `text` encodes, or else `text` itself."""
    if text.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            return orjson.loads(text)
    return text


def may_report_failure(result: Any) -> bool:
    """A fast check that lets most results skip `find_failure`."""
    if type(result) is dict:
        return "error" in result or "isError" in result or "is_error" in result
    return type(result) not in _TYPES_WITHOUT_ERROR_FLAG


def find_failure(result: Any) -> Failure | None:
    """Return the failure that `result` reports: it is a `failed` string, or has an `error` or an MCP error flag."""
    if isinstance(result, failed):
        return Failure(TOOL_FAILED, str(result))
    # Read `__dict__`, because `getattr` would run properties and load lazy proxies.
    fields = result if isinstance(result, dict) else getattr(result, "__dict__", None)
    if not fields:
        return None
    error = fields.get("error") if fields is result else None
    if isinstance(error, (str, dict)) and error:
        return Failure(FLAGGED_RESULT, error if isinstance(error, str) else str(error.get("message", error)))
    if error is True or fields.get("isError") is True or fields.get("is_error") is True:
        return Failure(FLAGGED_RESULT, _extract_mcp_text(result) or "The result is flagged as an error.")
    return None


def build_result_outcome(result: Any) -> Outcome:
    """Convert a tool's return value to an outcome, which is a failure if the value reports one."""
    try:
        outcome = Outcome(_convert_to_json_data(_extract_mcp_text(result) or result))
        failure = find_failure(result)
    except Exception:  # raised by a property or a repr; the tool itself succeeded
        return Outcome(_replace_surrogates(redaction.convert_to_text(result)))
    return _build_failure_outcome(failure.error_type, outcome.text, _DEFAULT_ADVICE) if failure else outcome


def build_exception_outcome(error: Exception) -> Outcome:
    return _build_failure_outcome(type(error).__name__, format_exception(error), _DEFAULT_ADVICE)


def build_timeout_outcome(message: str) -> Outcome:
    return _build_failure_outcome(TOOL_TIMEOUT, message, _TIMEOUT_ADVICE)


def build_unknown_tool_outcome(error: InvalidToolCallError, tool_names: Iterable[str]) -> Outcome:
    """Build a failure that lists the available tools."""
    suggestions = ", ".join(list(tool_names)[:MAX_SUGGESTED_TOOLS])
    advice = f"Use one of: {suggestions}." if suggestions else "Answer without tools."
    return _build_failure_outcome(error.error_type, str(error), advice)


def build_invalid_arguments_outcome(error: InvalidToolCallError, tool_name: str, schema: dict[str, Any]) -> Outcome:
    """Build a failure that lists the parameters in `schema`."""
    required_names = schema.get("required", ())
    parameters = ", ".join(
        f"{name} (required)" if name in required_names else name for name in schema.get("properties", ())
    )
    advice = f"Call {tool_name} again with one JSON object that fits its schema."
    if parameters:
        advice += f" It takes: {parameters}."
    return _build_failure_outcome(error.error_type, str(error), advice)


def format_exception(error: Exception) -> str:
    """Return the type and message of `error`, masked: it may quote a URL or a header, and is sent to the provider."""
    text = "".join(traceback.format_exception_only(error)).strip()
    return redaction.mask_and_truncate(text, MAX_ERROR_CHARS)


def _build_failure_outcome(error_type: str, message: str, advice: str) -> Outcome:
    return Outcome(_replace_surrogates(f"Error: {message}\n{advice}"), error_type)


def _extract_mcp_text(result: Any) -> str:
    """Return the text of an MCP tool result, or "" for any other value."""
    blocks = get_field(result, "content")
    if isinstance(blocks, list) and any(isinstance(get_field(result, flag), bool) for flag in ("is_error", "isError")):
        return "\n".join(map(_extract_block_text, blocks))
    return ""


def _extract_block_text(block: Any) -> str:
    """Return the text or URI of an MCP content block, or a placeholder for a binary one."""
    text = get_field(block, "text") or get_field(get_field(block, "resource"), "text") or get_field(block, "uri")
    if text:
        return str(text)
    block_type = get_field(block, "type")
    if block_type == "text":
        return ""
    return f"[{block_type} left out]" if block_type else str(block)


def _convert_to_json_data(result: Any) -> Any:
    from pydantic_core import from_json, to_json  # deferred: only dispatch needs it

    if isinstance(result, bytes):
        return result.decode(errors="replace")
    if isinstance(result, str):
        return _replace_surrogates(result)
    try:
        return from_json(to_json(result, fallback=redaction.convert_to_text, inf_nan_mode="strings"))
    except ValueError:  # for example, a reference cycle
        return _replace_surrogates(repr(result))


def _replace_surrogates(text: str) -> str:
    """Replace lone surrogates with `?`, because the provider's client raises on them."""
    return text.encode(errors="replace").decode()
