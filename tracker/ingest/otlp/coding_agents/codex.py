"""OpenAI's Codex. Its events have no prompt id, so a run is one conversation."""

import re

from tracker.ingest.otlp.coding_agents.base import (
    Program,
    SpanStep,
    StepFields,
    build_model_step,
    build_prompt_step,
    build_tool_step,
    is_failure,
    mark_model_failure,
    pop_count,
    pop_text,
)
from tracker.ingest.otlp.records import Attributes
from tracker.ingest.otlp.span import Span
from tracker.runs.models import HOSTED_SEARCH_NAME

# For each usage key, its attribute in a log event and in a span. The totals include their parts.
_USAGE_ATTRIBUTES = {
    "input_tokens": ("input_token_count", "gen_ai.usage.input_tokens"),
    "output_tokens": ("output_token_count", "gen_ai.usage.output_tokens"),
    "cache_read_tokens": ("cached_token_count", "gen_ai.usage.cache_read.input_tokens"),
    "cache_write_tokens": ("cache_write_token_count", "gen_ai.usage.cache_write.input_tokens"),
    "output_reasoning_tokens": ("reasoning_token_count", "codex.usage.reasoning_output_tokens"),
}
# A turn has hundreds of internal spans. These two are the parent and the grandparent of the span that has the usage,
# and only the grandparent names the model.
_STREAM_SPAN = "receiving_stream"
_REQUEST_SPAN = "try_run_sampling_request"
_TURN_SPAN = "run_turn"
# The header that precedes a command's own output. The event's `success` is true for any exit code.
_EXIT_CODE = re.compile(
    r"(?:(?:Chunk ID|Wall time): .*\n)*(?:Process exited with code|Exit code:) (-?\d{1,10})$", re.MULTILINE
)


def _parse_stream_event(attributes: Attributes) -> StepFields | None:
    """Parse the event that ends a response or a hosted search. A response also ends with a raw event, without usage."""
    if attributes.get("event.kind") == "response.web_search_call.completed":
        return _build_web_search_step(attributes)
    if attributes.get("event.kind") != "response.completed":
        return None
    if "error.message" in attributes or is_failure(attributes):
        return _parse_failure(attributes)
    if "input_token_count" not in attributes:
        return None
    usage = {key: pop_count(attributes, attribute) for key, (attribute, _) in _USAGE_ATTRIBUTES.items()}
    step = _build_response_step(pop_text(attributes, "model", "slug"), usage)
    if service_tier := pop_text(attributes, "service_tier"):
        step["call"]["context"] = {"service_tier": service_tier}
    return step


def _build_web_search_step(attributes: Attributes) -> StepFields:
    """Return the fee of a hosted search. It is an estimate, because opening a page has the same event and is free."""
    step = build_model_step(pop_text(attributes, "model", "slug"), "", {"web_searches": 1})
    step["call"]["estimated"] = True
    return step | {"name": HOSTED_SEARCH_NAME}


def _build_response_step(model: str, usage: dict[str, int]) -> StepFields:
    step = build_model_step(model, "", usage)
    if not usage["output_tokens"]:  # a WebSocket warm-up, which generates nothing and may not be billed
        step["call"]["estimated"] = True
    return step


def _parse_api_request(attributes: Attributes) -> StepFields | None:
    """Parse an HTTP attempt. A successful one is not a step, unless no stream event follows it."""
    endpoint = str(attributes.get("endpoint", "/responses"))
    if "responses" not in endpoint:
        return None
    status_code = str(attributes.get("http.response.status_code", ""))
    if attributes.get("error.message") or status_code.startswith(("4", "5")):
        return _parse_failure(attributes)
    if endpoint.endswith("/compact"):  # billed, but its usage is not exported
        return build_model_step(pop_text(attributes, "model", "slug"), "")
    return None


def _parse_failure(attributes: Attributes) -> StepFields:
    return mark_model_failure(
        build_model_step(pop_text(attributes, "model", "slug"), ""),
        status_code=pop_text(attributes, "http.response.status_code"),
        error_type=pop_text(attributes, "error.type"),
        message=pop_text(attributes, "error.message"),
    )


def _parse_tool_result(attributes: Attributes) -> StepFields:
    output = pop_text(attributes, "output")
    step = build_tool_step(
        pop_text(attributes, "tool_name"), arguments=pop_text(attributes, "arguments"), output=output
    )
    if (match := _EXIT_CODE.match(output)) and int(match[1]):
        step.update(status="error", error_type="NonZeroExit", error_message=f"Exit code {match[1]}")
    elif is_failure(attributes):
        step.update(status="error", error_message=pop_text(attributes, "error.message") or output)
    return step


def _parse_span(span: Span) -> SpanStep | None:
    attributes = span.attributes
    if "gen_ai.usage.input_tokens" in attributes:
        usage = {key: pop_count(attributes, attribute) for key, (_, attribute) in _USAGE_ATTRIBUTES.items()}
        return SpanStep(_build_response_step("", usage))
    if span.name == _REQUEST_SPAN:
        return SpanStep({"kind": "other", "name": span.name, "call": {"request_model": pop_text(attributes, "model")}})
    if span.name in (_STREAM_SPAN, _TURN_SPAN):
        return SpanStep({"kind": "other", "name": span.name})
    return None


PROGRAM = Program(
    name="codex",
    event_parsers={
        "codex.user_prompt": build_prompt_step,
        "codex.sse_event": _parse_stream_event,
        "codex.api_request": _parse_api_request,
        "codex.tool_result": _parse_tool_result,
    },
    conversation_attribute="conversation.id",
    scope_prefixes=("codex", "Codex"),  # the name of the front end, such as `codex_exec` or `codex_cli_rs`
    resource_markers={"telemetry.sdk.language": "rust"},
    parse_span=_parse_span,
    has_span_events=True,
)
