"""The Vercel AI SDK up to version 6. Version 7 uses the GenAI conventions."""

from tracker.ingest.otlp.attribute_utils import get_path, parse_json_or_keep, scale_duration
from tracker.ingest.otlp.span import Span
from tracker.ingest.otlp.traces.dialects.base import Dialect, SpanFields
from tracker.ingest.otlp.traces.dialects.provider_usage import add_response_fields
from tracker.ingest.otlp.traces.messages import Message

_OPERATION_ATTRIBUTE = "ai.operationId"
_METADATA_PREFIX = "ai.telemetry.metadata."
_KINDS_BY_OPERATION = {
    "ai.toolCall": "tool",
    **dict.fromkeys(("ai.embed", "ai.embedMany", "ai.rerank"), "other"),
    **dict.fromkeys(("ai.embed.doEmbed", "ai.embedMany.doEmbed"), "model"),
    **{f"ai.{verb}{noun}": "agent" for verb in ("generate", "stream") for noun in ("Text", "Object")},
    **{f"ai.{verb}{noun}.do{verb.title()}": "model" for verb in ("generate", "stream") for noun in ("Text", "Object")},
}


def _postprocess(span: Span, fields: SpanFields) -> None:
    """Normalize the provider name, and read the latency, the price modifiers and the content."""
    if "provider" in fields:  # such as "openai.responses"
        fields["provider"] = fields["provider"].replace("google.vertex", "google-vertex").partition(".")[0]
    if "first_token_ms" in fields:
        fields["first_token_us"] = scale_duration(fields["first_token_ms"], 1000)
    metadata_by_provider = parse_json_or_keep(span.attributes.get("ai.response.providerMetadata"))
    if isinstance(metadata_by_provider, dict) and fields.get("kind") == "model":
        for metadata in metadata_by_provider.values():
            usage = get_path(metadata, "usage") or get_path(metadata, "usageMetadata")
            candidates = [{"groundingMetadata": get_path(metadata, "groundingMetadata")}]
            response = {"usage": usage, "candidates": candidates, "service_tier": get_path(metadata, "serviceTier")}
            add_response_fields(response, fields)
    match parse_json_or_keep(fields.get("input")):
        case {"prompt": prompt} | {"messages": prompt} as request if fields.get("kind") != "tool":
            fields["input"] = prompt
            if system := request.get("system"):
                fields["instructions"] = system
    if fields.get("kind") == "model":
        if "ai.prompt.tools" in span.attributes:
            fields["tool_definitions"] = span.attributes["ai.prompt.tools"]
        if "output" in fields or "tool_calls" in fields:
            fields["output"] = [_build_output_message(fields)]


def _build_output_message(fields: SpanFields) -> Message:
    """Combine the reasoning, the text and the tool calls of a response into one message."""
    parts = [{"type": "reasoning", "text": fields.get("reasoning")}, fields.get("output")]
    tool_calls = parse_json_or_keep(fields.get("tool_calls"))
    if isinstance(tool_calls, list):
        parts += [call | {"type": "tool-call"} for call in tool_calls if isinstance(call, dict)]
    return {"role": "assistant", "parts": parts}


DIALECT = Dialect(
    kinds={_OPERATION_ATTRIBUTE: _KINDS_BY_OPERATION},
    fields={
        "model": ("ai.response.model",),
        "request_model": ("ai.model.id",),
        "provider": ("ai.model.provider",),
        "response_id": ("ai.response.id",),
        "input_tokens": ("ai.usage.inputTokens", "ai.usage.promptTokens", "ai.usage.tokens"),
        "output_tokens": ("ai.usage.outputTokens", "ai.usage.completionTokens"),
        "total_tokens": ("ai.usage.totalTokens",),
        "cache_read_tokens": ("ai.usage.inputTokenDetails.cacheReadTokens", "ai.usage.cachedInputTokens"),
        "cache_write_tokens": ("ai.usage.inputTokenDetails.cacheWriteTokens",),
        "output_reasoning_tokens": ("ai.usage.outputTokenDetails.reasoningTokens", "ai.usage.reasoningTokens"),
        "first_token_ms": ("ai.response.msToFirstChunk",),
        "agent": ("ai.telemetry.functionId",),
        "tool": ("ai.toolCall.name",),
        "user": (f"{_METADATA_PREFIX}userId",),
        "conversation": (
            f"{_METADATA_PREFIX}sessionId",
            f"{_METADATA_PREFIX}conversationId",
            f"{_METADATA_PREFIX}threadId",
        ),
        "tags": (f"{_METADATA_PREFIX}tags",),
        "input": ("ai.toolCall.args", "ai.toolCall.input", "ai.prompt.messages", "ai.prompt"),
        "output": ("ai.toolCall.result", "ai.toolCall.output", "ai.response.object", "ai.response.text"),
        "reasoning": ("ai.response.reasoning",),
        "tool_calls": ("ai.response.toolCalls",),
    },
    redundant_attributes=("ai.usage.inputTokenDetails.noCacheTokens", "ai.usage.outputTokenDetails.textTokens"),
    postprocess=_postprocess,
    marker_attributes=(_OPERATION_ATTRIBUTE,),
)
