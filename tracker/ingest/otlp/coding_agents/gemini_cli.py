"""Gemini CLI. A run is one prompt.

Its spans are discarded. They lack the counts that determine the price, and it never exports them without the logs.
"""

import re

from runtab.core.providers import gemini_usage
from tracker.ingest.otlp.coding_agents.base import (
    Program,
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

_ATTRIBUTES_BY_USAGE_METADATA_FIELD = {
    "promptTokenCount": "input_token_count",
    "toolUsePromptTokenCount": "tool_token_count",
    "cachedContentTokenCount": "cached_content_token_count",
    "candidatesTokenCount": "output_token_count",
    "thoughtsTokenCount": "thoughts_token_count",
}
_PROMPT_NUMBER = re.compile(r"(?:########\d+)?")


def _build_call_step(attributes: Attributes, usage: dict[str, int] | None = None) -> StepFields:
    provider = "vertex_ai" if attributes.get("auth_type") == "vertex-ai" else "google"
    return build_model_step(pop_text(attributes, "model", "model_name"), provider, usage)


def _parse_api_response(attributes: Attributes) -> StepFields:
    metadata = {field: pop_count(attributes, key) for field, key in _ATTRIBUTES_BY_USAGE_METADATA_FIELD.items()}
    step = _build_call_step(attributes, gemini_usage.parse_usage(metadata).counts)
    if attributes.get("role") == "utility_tool":  # a web search has this role, and no other attribute identifies it
        step["call"]["unreported"] = ["web_searches"]
    if output := pop_text(attributes, "response_text"):
        step["output"] = output
    return step


def _parse_api_error(attributes: Attributes) -> StepFields:
    return mark_model_failure(
        _build_call_step(attributes),
        status_code=pop_text(attributes, "status_code", "http.status_code"),
        error_type=pop_text(attributes, "error_type", "error.type"),
        message=pop_text(attributes, "error", "error.message"),
    )


def _parse_tool_call(attributes: Attributes) -> StepFields:
    step = build_tool_step(pop_text(attributes, "function_name"), arguments=pop_text(attributes, "function_args"))
    if attributes.get("decision") == "reject":
        step["status"] = "cancelled"
    elif is_failure(attributes):
        error_type = pop_text(attributes, "error_type", "error.type")
        step.update(status="error", error_type=error_type, error_message=pop_text(attributes, "error", "error.message"))
    return step


def _get_prompt_id(attributes: Attributes) -> str:
    """Return the id of the user's prompt that caused an event, or "" if the event does not identify one.

    An interactive prompt's id is `SESSION########NUMBER`, and a non-interactive one's is `SESSION`. A sub-agent's ends
    with `#TURN`, and starts with its parent's in some versions. Utility calls may have unrelated ids.
    """
    prompt_id = str(attributes.get("prompt_id", ""))
    session_id = str(attributes.get("session.id", ""))
    if session_id and prompt_id.startswith(session_id):
        match = _PROMPT_NUMBER.match(prompt_id, len(session_id))
        return match[0] if match else ""
    return prompt_id if attributes.get("role", "main") == "main" and "#" not in prompt_id else ""


PROGRAM = Program(
    name="gemini-cli",
    event_parsers={
        "gemini_cli.user_prompt": build_prompt_step,
        "gemini_cli.api_response": _parse_api_response,
        "gemini_cli.api_error": _parse_api_error,
        "gemini_cli.tool_call": _parse_tool_call,
    },
    conversation_attribute="session.id",
    get_prompt_id=_get_prompt_id,
    scope_prefixes=("gemini-cli",),
)
