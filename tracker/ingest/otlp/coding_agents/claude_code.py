"""Claude Code, and the Claude Agent SDK that embeds it. A run is one prompt."""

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
    pop_milliseconds_as_us,
    pop_text,
)
from tracker.ingest.otlp.records import Attributes
from tracker.ingest.otlp.span import Span
from tracker.runs.models import CODING_AGENT_FAILURE_SOURCE

SCOPE_PREFIX = "com.anthropic.claude_code"
EVENT_PREFIX = "claude_code."

# With any other value, or with none, the model's name determines the provider.
_PROVIDERS = {"firstParty": "anthropic", "bedrock": "aws", "vertex": "vertex_ai"}


def _get_request_id(attributes: Attributes) -> str:
    """Return the provider's request id, or "". A span's `gen_ai.response.id` is either that or a message id."""
    response_id = str(attributes.get("gen_ai.response.id", ""))
    return str(attributes.get("request_id") or (response_id if response_id.startswith("req_") else ""))


def _parse_api_request(attributes: Attributes) -> StepFields:
    """Parse an event or a span. Its `input_tokens` excludes cache reads and writes, as in Anthropic's API."""
    unreported_keys = [key for key in ("input_tokens", "output_tokens") if key not in attributes]
    cache_read_tokens = pop_count(attributes, "cache_read_tokens")
    cache_write_tokens = pop_count(attributes, "cache_creation_tokens")
    # A span has only the requested lifetime. An event has two zeros if the response did not split the count.
    split_tokens = {ttl: pop_count(attributes, f"cache_creation_{ttl}_tokens") for ttl in ("5m", "1h")}
    is_all_1h = attributes.get("cache_ttl") == "1h" and not any(split_tokens.values())
    usage = {
        "input_tokens": pop_count(attributes, "input_tokens") + cache_read_tokens + cache_write_tokens,
        "output_tokens": pop_count(attributes, "output_tokens"),
        "cache_read_tokens": cache_read_tokens,
        "cache_write_tokens": cache_write_tokens,
        "cache_write_1h_tokens": cache_write_tokens if is_all_1h else split_tokens["1h"],
    }
    model = pop_text(attributes, "model", "gen_ai.request.model").removesuffix("[1m]")  # selects the context window
    step = build_model_step(model, _PROVIDERS.get(str(attributes.get("anthropic.provider")), ""), usage)
    call = step["call"]
    if request_id := _get_request_id(attributes):
        call["request_id"] = request_id
    if (speed := pop_text(attributes, "speed")) not in ("", "normal"):
        call["context"] = {"speed": speed}
    if cost_usd := attributes.pop("cost_usd", None):
        call["reported_cost_usd"] = cost_usd
    if first_token_us := pop_milliseconds_as_us(attributes, "ttft_ms"):
        call["first_token_us"] = first_token_us
    if "web_search_tool" in (attributes.get("query_source"), attributes.get("query_source_safe")):
        unreported_keys.append("web_searches")
    if unreported_keys and "usage" in call:
        call["unreported"] = unreported_keys
    return step


def _parse_api_error(attributes: Attributes) -> StepFields:
    return mark_model_failure(
        _parse_api_request(attributes),
        status_code=pop_text(attributes, "status_code"),
        error_type=pop_text(attributes, "error_type", "error.type"),
        message=pop_text(attributes, "error"),
    )


def _parse_tool_result(attributes: Attributes) -> StepFields:
    arguments = pop_text(attributes, "tool_input", "tool_parameters")
    step = build_tool_step(pop_text(attributes, "tool_name"), arguments=arguments)
    if is_failure(attributes):
        error_type = pop_text(attributes, "error_type", "error_class", "error.type")
        step.update(status="error", error_type=error_type, error_message=pop_text(attributes, "error"))
    return step


def _parse_tool_decision(attributes: Attributes) -> StepFields | None:
    """Return a cancelled step for a rejected tool call, which has no result event."""
    if attributes.get("decision") != "reject":
        return None
    return _parse_tool_result(attributes) | {"status": "cancelled"}


def _parse_assistant_response(attributes: Attributes) -> StepFields | None:
    if not (text := pop_text(attributes, "response")):
        return None
    return {"kind": "other", "name": "response", "output": [{"role": "assistant", "content": text}]}


def _parse_span(span: Span) -> SpanStep:
    attributes = span.attributes
    has_failed = span.failed or is_failure(attributes)
    match span.name.removeprefix(EVENT_PREFIX):
        case "llm_request":
            return SpanStep(_parse_api_error(attributes) if has_failed else _parse_api_request(attributes))
        case "tool":
            return SpanStep(_parse_tool_result(attributes))
        case "tool.execution" if has_failed and "tool_name" in attributes:  # its parent, the tool span, has no status
            return SpanStep(_parse_tool_result(attributes) | {"status": "error"}, CODING_AGENT_FAILURE_SOURCE)
        case "interaction":
            return SpanStep(build_prompt_step(attributes))
    return SpanStep({"kind": "other", "name": span.name, "status": "error" if has_failed else "ok"})


PROGRAM = Program(
    name="claude-code",
    event_parsers={
        "claude_code.user_prompt": build_prompt_step,
        "claude_code.api_request": _parse_api_request,
        "claude_code.api_error": _parse_api_error,
        "claude_code.tool_result": _parse_tool_result,
        "claude_code.tool_decision": _parse_tool_decision,
        "claude_code.assistant_response": _parse_assistant_response,
    },
    conversation_attribute="session.id",
    get_prompt_id=lambda attributes: str(attributes.get("prompt.id", "")),
    scope_prefixes=(SCOPE_PREFIX,),
    parse_span=_parse_span,
)
