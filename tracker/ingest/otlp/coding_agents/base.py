"""The definition of a coding agent, and builders for the fields of its steps."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tracker.ingest.otlp.attribute_utils import parse_json_or_keep, scale_duration
from tracker.ingest.otlp.records import Attributes
from tracker.ingest.otlp.span import Span
from tracker.runs.models import CODING_AGENT_SPAN_SOURCE

# The fields of an unvalidated `protocol.Step`, except for its ids, times, agent, user and attributes.
type StepFields = dict[str, Any]
# Returns None for an event that is not a step. It removes the attributes that should not be stored with the step.
type EventParser = Callable[[Attributes], StepFields | None]

_REDACTED_VALUES = ("", "<REDACTED>", "[REDACTED]")
_HTTP_ERROR_STATUS = re.compile(r"[45]\d\d")
_USER_ABORT = re.compile(r"AbortError|APIUserAbortError|(Request|This operation) was aborted")


class SpanStep(NamedTuple):
    fields: StepFields
    source: str = CODING_AGENT_SPAN_SOURCE


@dataclass(frozen=True, kw_only=True)
class Program:
    """The telemetry conventions of one coding agent.

    Attributes:
        name: The agent of its steps, and the prefix of each `service.name` that the program itself sets.
        event_parsers: The parser of each event that may be a step, by the event's full name.
        conversation_attribute: The attribute that identifies a session.
        get_prompt_id: Returns the id that the events of one run share, or "" if the session is the run.
        scope_prefixes: Prefixes of the instrumentation scope names of its spans.
        resource_markers: Resource attributes that its spans have, if other programs may use such scope names.
        parse_span: Returns the step of one of those spans, or None to discard the span.
        has_span_events: Whether it repeats its log events as span events.
    """

    name: str
    event_parsers: Mapping[str, EventParser]
    conversation_attribute: str
    get_prompt_id: Callable[[Attributes], str] = lambda _attributes: ""
    scope_prefixes: tuple[str, ...]
    resource_markers: Mapping[str, str] = field(default_factory=dict)
    parse_span: Callable[[Span], SpanStep | None] = lambda _span: None
    has_span_events: bool = False


def pop_count(attributes: Attributes, key: str) -> int:
    """Remove and return a count, which may be a string, or 0 if it is missing. Raise `ValueError` if it is invalid."""
    value = attributes.pop(key, 0) or 0
    text = str(value).removesuffix(".0")
    if not (text.isascii() and text.isdigit()):
        raise ValueError(f"{key} must be a non-negative integer, got {value!r:.50}")
    return int(text)


def pop_text(attributes: Attributes, *keys: str) -> str:
    """Remove `keys`, and return the first of their values that is neither empty nor redacted, or else ""."""
    values = [attributes.pop(key, "") for key in keys]
    return next((str(value) for value in values if value not in _REDACTED_VALUES), "")


def pop_milliseconds_as_us(attributes: Attributes, key: str) -> int:
    """Remove a duration in milliseconds, which may be a string. Return it in microseconds, or 0 if it is invalid."""
    try:
        return scale_duration(float(attributes.pop(key, 0)), 1000)
    except TypeError, ValueError:
        return 0


def is_failure(attributes: Attributes) -> bool:
    """Return whether the attribute `success`, which may be a string, is false."""
    return attributes.get("success") in (False, "false")


def build_prompt_step(attributes: Attributes) -> StepFields:
    step: StepFields = {"kind": "other", "name": "prompt"}
    if prompt := pop_text(attributes, "prompt", "prompt_text", "user_prompt"):
        step["input"] = [{"role": "user", "content": prompt}]
    return step


def build_model_step(model: str, provider: str, usage: dict[str, int] | None = None) -> StepFields:
    """Return a model call. Counts that are all zero mean that the usage is missing, so the call is unpriced."""
    call: dict[str, Any] = {}
    if model:
        call["request_model"] = model
    if provider:
        call["provider"] = provider
    if usage and any(usage.values()):
        call["usage"] = usage
    return {"kind": "model", "name": model or "unknown model", "call": call}


def mark_model_failure(step: StepFields, *, status_code: str, error_type: str, message: str) -> StepFields:
    """Return `step`, marked as failed or cancelled. A request with an HTTP error status and no usage is free."""
    if _HTTP_ERROR_STATUS.fullmatch(status_code):
        error_type = f"HTTP {status_code}"
        if "usage" not in step["call"]:
            step["call"]["cost_usd"] = 0
    status = "cancelled" if _USER_ABORT.match(error_type) or _USER_ABORT.match(message) else "error"
    return step | {"status": status, "error_type": error_type, "error_message": message}


def build_tool_step(name: str, *, arguments: str = "", output: str = "") -> StepFields:
    step: StepFields = {"kind": "tool", "name": name or "unknown tool"}
    if arguments:
        step["input"] = parse_json_or_keep(arguments)
    if output:
        step["output"] = output
    return step
