"""OpenInference, with its instrumentors for OpenAI Agents, LangChain and smolagents."""

import re
from typing import Any

from runtab.core.providers import anthropic_usage, openai_chat
from tracker.ingest.otlp.attribute_utils import get_path, parse_json_or_keep, pop_indexed_attributes
from tracker.ingest.otlp.records import Attributes
from tracker.ingest.otlp.span import Span
from tracker.ingest.otlp.traces.dialects.base import Dialect, SpanFields, mark_unreported, unwrap_keyword_arguments
from tracker.ingest.otlp.traces.dialects.langchain_common import (
    extract_agent_fields,
    extract_llm_result_fields,
    unwrap_tool_message,
)
from tracker.ingest.otlp.traces.dialects.provider_usage import add_response_fields
from tracker.ingest.otlp.traces.messages import Message

_KIND_ATTRIBUTE = "openinference.span.kind"
_SCOPE_PREFIX = "openinference.instrumentation."
# OpenAI Agents has cache counts for the Responses API only.
_SCOPES_WITHOUT_CACHE_COUNTS = (f"{_SCOPE_PREFIX}smolagents", f"{_SCOPE_PREFIX}openai_agents")
# Keys that distinguish a provider's response object from model output that is itself JSON.
_RESPONSE_KEYS = frozenset({"usage", "object", "choices", "candidates", "usage_metadata", "usageMetadata"})
_MODIFIER_PARAMETERS = frozenset({"service_tier", "speed", "inference_geo", "web_search_options"})
_METHOD_SUFFIX = re.compile(r"\.(a?run|a?call|run_stream|_execute_core)$")


def _postprocess(span: Span, fields: SpanFields) -> None:
    """Read the details of a model call, and apply each instrumentor's conventions for tools and agent names."""
    source = span.origin.source
    if source == f"{_SCOPE_PREFIX}langchain":
        _postprocess_langchain(span, fields)
    kind = fields.get("kind")
    if kind == "model":
        _extract_model_fields(span.attributes, fields)
        if source in _SCOPES_WITHOUT_CACHE_COUNTS and "cache_read_tokens" not in fields:
            mark_unreported(fields, "cache_read_tokens")
    elif kind == "tool":
        if source == f"{_SCOPE_PREFIX}smolagents":
            unwrap_keyword_arguments(fields)
    elif kind == "agent" and source == f"{_SCOPE_PREFIX}openai_agents":
        # The root span also has the kind AGENT, but it is the workflow and has no node id.
        if name := span.attributes.get("graph.node.id"):
            fields.setdefault("agent", str(name))
    elif kind == "agent" and not span.name.startswith(("invoke_agent", "ai.")):
        fields.setdefault("agent", _METHOD_SUFFIX.sub("", span.name))


def _postprocess_langchain(span: Span, fields: SpanFields) -> None:
    """Correct the span's kind and agent, and unwrap LangChain's serialized output."""
    if metadata := parse_json_or_keep(span.attributes.get("metadata")):
        span.attributes["metadata"] = metadata
    if fields.get("kind") == "agent" and ("tool" in fields or "model" in fields):  # its name contains "agent"
        fields["kind"] = "tool" if "tool" in fields else "model"
    extract_agent_fields(span.name, get_path(metadata, "lc_agent_name"), fields)
    if "output" in fields:
        fields["output"] = unwrap_tool_message(parse_json_or_keep(fields["output"]))
    if fields.get("kind") == "model":
        extract_llm_result_fields(fields.get("output"), fields)
    else:
        pop_indexed_attributes(span.attributes, "llm.input_messages.")  # these duplicate part of `input.value`


def _extract_model_fields(attributes: Attributes, fields: SpanFields) -> None:
    """Read the response object, request parameters, tool definitions and messages of a model call."""
    if "output" in fields:
        output = parse_json_or_keep(fields["output"])
        fields["output"] = output
        if isinstance(output, dict) and not _RESPONSE_KEYS.isdisjoint(output):
            add_response_fields(output, fields)
    if not attributes:
        return
    parameters = parse_json_or_keep(attributes.get("llm.invocation_parameters"))
    if isinstance(parameters, dict):
        attributes["llm.invocation_parameters"] = parameters
        parameters.pop("tools", None)
        if isinstance(parameters.get("model"), str):
            fields.setdefault("request_model", parameters["model"])
        if not _MODIFIER_PARAMETERS.isdisjoint(parameters):
            context = anthropic_usage.parse_context(parameters)
            fields["request_context"] = context | openai_chat.parse_request_context(parameters)
    if tools := pop_indexed_attributes(attributes, "llm.tools."):
        schemas = [tool.get("tool.json_schema") for tool in tools]
        attributes["llm.tools"] = [parse_json_or_keep(schema) for schema in schemas]
        fields["tool_definitions"] = schemas
    for field in ("input", "output"):
        if messages := pop_indexed_attributes(attributes, f"llm.{field}_messages."):
            fields[field] = [_build_message(message) for message in messages]


def _build_message(attributes: Attributes) -> Message:
    """Build a message from its flattened attributes."""
    parts: list[Any] = [
        _remove_key_prefix(part, "message_content.") for part in pop_indexed_attributes(attributes, "message.contents.")
    ]
    tool_calls = [
        {"id": call.get("tool_call.id"), "function": _remove_key_prefix(call, "tool_call.function.")}
        for call in pop_indexed_attributes(attributes, "message.tool_calls.")
    ]
    if tool_calls:  # the parts may duplicate the tool calls
        parts = [part for part in parts if part.get("type") != "tool_use"]
    return {
        "role": attributes.get("message.role"),
        "content": parts or attributes.get("message.content"),
        "tool_calls": tool_calls,
        "tool_call_id": attributes.get("message.tool_call_id"),
    }


def _remove_key_prefix(attributes: Attributes, prefix: str) -> Attributes:
    return {key.removeprefix(prefix): value for key, value in attributes.items()}


DIALECT = Dialect(
    kinds={
        _KIND_ATTRIBUTE: {
            "LLM": "model",
            "EMBEDDING": "model",
            "TOOL": "tool",
            "AGENT": "agent",
            **dict.fromkeys(("CHAIN", "RETRIEVER", "RERANKER", "GUARDRAIL", "EVALUATOR", "PROMPT"), "other"),
        }
    },
    fields={
        "model": ("llm.response.model_name", "llm.model_name", "embedding.model_name"),
        "request_model": ("llm.request.model_name",),
        "provider": ("llm.provider", "llm.system"),
        "input_tokens": ("llm.token_count.prompt",),
        "output_tokens": ("llm.token_count.completion",),
        "total_tokens": ("llm.token_count.total",),
        "cache_read_tokens": ("llm.token_count.prompt_details.cache_read",),
        "cache_write_tokens": ("llm.token_count.prompt_details.cache_write",),
        "output_reasoning_tokens": ("llm.token_count.completion_details.reasoning",),
        **{
            f"{direction}_{modality}_tokens": (f"llm.token_count.{details_name}.{modality}",)
            for direction, details_name in (("input", "prompt_details"), ("output", "completion_details"))
            for modality in ("audio", "image", "video")
        },
        "reported_cost_usd": ("llm.cost.total",),
        "agent": ("agent.name",),
        "tool": ("tool.name",),
        "tags": ("tag.tags",),
        "input": ("input.value",),
        "output": ("output.value",),
    },
    redundant_attributes=(
        "input.mime_type",
        "output.mime_type",
        *(
            f"llm.token_count.{name}"
            for name in ("prompt_details.cache_input", "prompt_details.text", "completion_details.text")
        ),
    ),
    postprocess=_postprocess,
    marker_attributes=(_KIND_ATTRIBUTE,),
)
