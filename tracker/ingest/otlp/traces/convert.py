"""Converts a span of any dialect to a step of the native protocol."""

import re
from typing import Any

from runtab.core.span_attributes import DUPLICATE_ATTRIBUTE, PARENT_ID_ATTRIBUTE
from tracker.ingest.otlp.attribute_utils import parse_json_or_keep
from tracker.ingest.otlp.span import Span
from tracker.ingest.otlp.traces.calls import build_call, build_nested_steps, has_usage
from tracker.ingest.otlp.traces.dialects.base import SpanFields
from tracker.ingest.otlp.traces.mapping import extract_fields
from tracker.ingest.otlp.traces.messages import normalize_messages, prepend_instructions

# The start of a Python, JavaScript or Java stack trace.
_STACK_TRACE_START = re.compile(r"Traceback \(most recent call last\)|\n[ \t]+at ")
# An HTTP error status, in a semantic-convention attribute or in the exception message of a common client.
_HTTP_ERROR_STATUS = re.compile(r"(?:^|Error code: |status_code: )[45]\d\d\b")
_MODEL_CALL_NAME = re.compile(
    r"^(chat|llm|embeddings?)($| \S*[\d-])|(^|[._])(call_llm|llm_request|litellm_request|generate_?content)\b"
    r"|\.(chat|completions?|embeddings?|messages|responses|converse)(\.create)?$",
    re.IGNORECASE,
)
_UNBILLED_OPERATIONS = ("count_tokens", "fetch_response", "create_agent")
_UNBILLED_METHODS = ("count_tokens", "countTokens", "CountTokens", "responses.retrieve")

_SPAN_ID = re.compile("[0-9a-f]{16}")

_COPIED_STEP_FIELDS = ("agent", "user", "conversation", "status")
_DEFAULT_ROLES = (("input", "user"), ("output", "assistant"))


def get_id_error(span: Span) -> str | None:
    """Return an error message if the trace id or the span id is invalid."""
    if len(span.trace_id) != 32 or not span.trace_id.strip("0"):
        return "its trace id must be 16 bytes (32 hex digits in JSON), not all zero"
    if len(span.id) != 16 or not span.id.strip("0"):
        return "its span id must be 8 bytes (16 hex digits in JSON), not all zero"
    return None


def convert_span(span: Span) -> list[dict[str, Any]]:
    """Return `span` as an unvalidated `protocol.Step`, followed by one for each nested call. This modifies `span`."""
    fields = extract_fields(span)
    is_unbilled = _is_unbilled_operation(span, fields)
    kind = "other" if is_unbilled else fields.get("kind") or _infer_kind(span, fields)
    if (kind == "agent" and "agent" not in fields) or (kind == "tool" and DUPLICATE_ATTRIBUTE in span.attributes):
        kind = "other"
    step = {
        "trace_id": span.trace_id,
        "id": span.id,
        "parent_id": span.parent_id if span.parent_id.strip("0") else _pop_parent_step_id(span),
        "kind": kind,
        "name": _get_step_name(kind, fields) or span.name,
        "start_us": span.start_ns // 1000,
        "end_us": span.end_ns // 1000,
        "service": span.origin.service,
    }
    for field in _COPIED_STEP_FIELDS:
        if field in fields:
            step[field] = fields[field]
    if "tags" in fields:
        step["tags"] = _parse_tags(fields["tags"])
    if span.failed or "error_type" in fields:
        error_message = fields.get("error_message") or _STACK_TRACE_START.split(span.status_message, 1)[0]
        step.update(status="error", error_type=fields.get("error_type"), error_message=error_message)
        if kind == "model" and _is_rejected_by_provider(span, fields, error_message):
            fields["cost_usd"] = 0
    if not is_unbilled and (call := build_call(span, kind, fields)):
        step["call"] = call
    _add_content(step, fields)
    if span.attributes:
        step["attributes"] = span.attributes
    if "nested_calls" in fields and kind == "model":
        return [step, *build_nested_steps(step, fields["nested_calls"])]
    return [step]


def _is_unbilled_operation(span: Span, fields: SpanFields) -> bool:
    """Return whether the span counts tokens or fetches a stored response. It may have a model name and usage."""
    if fields.get("kind") in ("tool", "agent"):
        return False
    return span.attributes.get("gen_ai.operation.name") in _UNBILLED_OPERATIONS or span.name.endswith(_UNBILLED_METHODS)


def _pop_parent_step_id(span: Span) -> str | None:
    """Return the id of the SDK's step in which a root span started, if the span names one."""
    parent_id = span.attributes.pop(PARENT_ID_ATTRIBUTE, None)
    return parent_id if isinstance(parent_id, str) and _SPAN_ID.fullmatch(parent_id) else None


def _infer_kind(span: Span, fields: SpanFields) -> str:
    """Return the step kind of a span that has no recognized kind attribute."""
    if "tool" in fields:
        return "tool"
    if "model" not in fields and "request_model" not in fields:
        return "other"
    if has_usage(fields):
        return "model"
    # Applications put a model name on spans of every kind, so without usage the span must also be named as a call.
    was_attempted = "input_tokens" in fields or "output_tokens" in fields or "response_id" in fields or span.failed
    return "model" if was_attempted and _MODEL_CALL_NAME.search(span.name) else "other"


def _get_step_name(kind: str, fields: SpanFields) -> str | None:
    """Return the name of the step's model, tool or agent, if the span reports it."""
    if kind == "model":
        return fields.get("model") or fields.get("request_model")
    return None if kind == "other" else fields.get(kind)


def _parse_tags(raw_tags: Any) -> list[str]:
    tags = parse_json_or_keep(raw_tags)
    return [str(tag) for tag in tags] if isinstance(tags, list) else [str(tags)]


def _add_content(step: dict[str, Any], fields: SpanFields) -> None:
    """Set the step's input and output. Chat messages are normalized, except in the content of a tool."""
    is_tool = step["kind"] == "tool"
    for field, default_role in _DEFAULT_ROLES:
        if field in fields:
            content = parse_json_or_keep(fields[field])
            if not is_tool and not isinstance(content, str):
                content = normalize_messages(content, default_role) or content
            step[field] = content
    if "instructions" in fields and not is_tool:
        step["input"] = prepend_instructions(parse_json_or_keep(fields["instructions"]), step.get("input", []))


def _is_rejected_by_provider(span: Span, fields: SpanFields, error_message: str) -> bool:
    """Return whether a failed call got an HTTP error status and has no usage.

    A provider does not bill such a request, whereas it may have billed one that timed out.
    """
    indicators = (span.attributes.get("http.response.status_code"), fields.get("error_type"), error_message[:100])
    return not has_usage(fields) and any(_HTTP_ERROR_STATUS.search(str(indicator)) for indicator in indicators)
