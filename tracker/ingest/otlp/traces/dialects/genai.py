"""OpenTelemetry's GenAI conventions, with current and deprecated attribute names. Most dialects extend them."""

from tracker.ingest.otlp.attribute_utils import scale_duration
from tracker.ingest.otlp.span import Span
from tracker.ingest.otlp.traces.dialects.base import Dialect, SpanFields

_OPERATION_ATTRIBUTE = "gen_ai.operation.name"
_TOOL_DEFINITIONS_ATTRIBUTE = "gen_ai.tool.definitions"
_LITELLM_OPERATIONS = (
    "completion",
    "acompletion",
    "atext_completion",
    "embedding",
    "aembedding",
    "responses",
    "aresponses",
    "anthropic_messages",
)
_ATTRIBUTE_SUFFIXES_BY_MODALITY_FIELD = {
    "input_{}_tokens": "input_tokens",
    "cache_{}_read_tokens": "cache_read.input_tokens",
    "output_{}_tokens": "output_tokens",
}


def _postprocess(span: Span, fields: SpanFields) -> None:
    """Read a model call's tool definitions and latency, and take a missing tool or agent name from the span name."""
    kind = fields.get("kind")
    if kind == "model":
        if _TOOL_DEFINITIONS_ATTRIBUTE in span.attributes:
            fields["tool_definitions"] = span.attributes[_TOOL_DEFINITIONS_ATTRIBUTE]
        if "first_token_s" in fields:
            fields["first_token_us"] = scale_duration(fields["first_token_s"], 10**6)
    elif kind == "tool":
        fields.setdefault("tool", span.name.removeprefix("execute_tool "))
    elif kind == "agent":
        operation, _, name = span.name.partition(" ")
        # The Vercel AI SDK puts the model name in the position of the agent name.
        if operation == "invoke_agent" and name not in ("", fields.get("request_model")):
            fields.setdefault("agent", name)
    elif span.attributes.get(_OPERATION_ATTRIBUTE) == "create_agent" and "agent" in fields:
        # This names the agent that is being created, not the one that is running.
        span.attributes["gen_ai.agent.name"] = fields.pop("agent")


DIALECT = Dialect(
    kinds={
        _OPERATION_ATTRIBUTE: {
            **dict.fromkeys(("chat", "generate_content", "text_completion", "embeddings"), "model"),
            **dict.fromkeys(_LITELLM_OPERATIONS, "model"),
            "execute_tool": "tool",
            "invoke_agent": "agent",
            **dict.fromkeys(("create_agent", "invoke_workflow", "retrieval", "plan"), "other"),
        }
    },
    fields={
        "model": ("gen_ai.response.model",),
        "request_model": ("gen_ai.request.model",),
        "provider": ("gen_ai.provider.name", "gen_ai.system"),
        "response_id": ("gen_ai.response.id",),
        "service_tier": (
            "gen_ai.response.service_tier",
            "openai.response.service_tier",
            "gen_ai.openai.response.service_tier",
        ),
        "request_service_tier": (
            "gen_ai.request.service_tier",
            "openai.request.service_tier",
            "gen_ai.openai.request.service_tier",
        ),
        "input_tokens": ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens"),
        "output_tokens": ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"),
        "total_tokens": ("gen_ai.usage.total_tokens",),
        "cache_read_tokens": (
            "gen_ai.usage.cache_read.input_tokens",
            "gen_ai.usage.cache_read_input_tokens",
            "gen_ai.usage.input_tokens.cached",
        ),
        "cache_write_tokens": (
            "gen_ai.usage.cache_write.input_tokens",
            "gen_ai.usage.cache_creation.input_tokens",
            "gen_ai.usage.cache_write_input_tokens",
            "gen_ai.usage.cache_creation_input_tokens",
        ),
        "output_reasoning_tokens": ("gen_ai.usage.reasoning.output_tokens", "gen_ai.usage.reasoning_tokens"),
        **{
            field.format(modality): (f"gen_ai.usage.{modality}.{attribute_suffix}",)
            for field, attribute_suffix in _ATTRIBUTE_SUFFIXES_BY_MODALITY_FIELD.items()
            for modality in ("audio", "image", "video")
        },
        "cache_text_read_tokens": ("gen_ai.usage.text.cache_read.input_tokens",),
        "reported_cost_usd": ("gen_ai.usage.cost",),
        "first_token_s": ("gen_ai.response.time_to_first_chunk", "gen_ai.client.operation.time_to_first_chunk"),
        "agent": ("gen_ai.agent.name",),
        "tool": ("gen_ai.tool.name",),
        "user": ("user.id", "enduser.id"),
        "conversation": ("gen_ai.conversation.id", "session.id"),
        "error_type": ("error.type",),
        "instructions": ("gen_ai.system_instructions",),
        "input": ("gen_ai.tool.call.arguments", "gen_ai.input.messages", "gen_ai.prompt"),
        "output": ("gen_ai.tool.call.result", "gen_ai.output.messages", "gen_ai.completion"),
    },
    redundant_attributes=("gen_ai.usage.text.input_tokens", "gen_ai.usage.text.output_tokens"),
    postprocess=_postprocess,
    marker_attributes=(_OPERATION_ATTRIBUTE,),
)
