"""Parses LangChain's serialized objects, which appear in the spans of several dialects."""

import re
from typing import Any

from tracker.ingest.otlp.attribute_utils import get_path
from tracker.ingest.otlp.traces.dialects.base import SpanFields
from tracker.ingest.otlp.traces.dialects.provider_usage import add_response_fields

# Instrumentors classify every span with "agent" in its name as an agent, including these components of one.
_AGENT_COMPONENT_NAME = re.compile(r"agent$|RunnableAgent|.*(\.(before|after)_agent|AgentOutputParser)$")


def extract_agent_fields(span_name: str, agent_name: Any, fields: SpanFields) -> None:
    """Set the span's agent, and give the kind `agent` only to the agent's own span.

    `agent_name` is `lc_agent_name`, which a named agent adds to the metadata of its span and of all descendants.
    """
    if agent_name and isinstance(agent_name, str):
        fields.setdefault("agent", agent_name)
    if fields.get("kind") in ("agent", "other") and (agent_name or _AGENT_COMPONENT_NAME.match(span_name)):
        fields["kind"] = "agent" if span_name == agent_name else "other"


def extract_llm_result_fields(result: Any, fields: SpanFields) -> None:
    """Read the response id and the price modifiers from an `LLMResult`. Their location varies by API and streaming."""
    message = get_path(result, "generations", 0, 0, "message", "kwargs")
    for response in (get_path(result, "llm_output"), get_path(message, "response_metadata")):
        add_response_fields(response, fields)
    token_count = get_path(message, "usage_metadata", "input_token_details", "ephemeral_1h_input_tokens")
    if isinstance(token_count, int):
        fields.setdefault("cache_write_1h_tokens", token_count)


def unwrap_tool_message(value: Any) -> Any:
    """Return the content of a `ToolMessage` without its ids, which differ between otherwise identical calls."""
    match value:
        case {"type": "tool", "data": {"content": content}} | {"kwargs": {"type": "tool", "content": content}}:
            return content
    return value
