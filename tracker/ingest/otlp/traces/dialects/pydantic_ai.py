"""Pydantic AI. An agent span's `gen_ai.aggregated_usage.*` is ignored: its model spans have the same counts."""

from runtab.core.providers.gemini_usage import count_billed_searches
from tracker.ingest.otlp.span import Span
from tracker.ingest.otlp.traces.dialects.base import Dialect, SpanFields

# These names are too generic for `Dialect.fields`, which applies to the spans of every scope.
_FIELDS_BY_UNPREFIXED_ATTRIBUTE = {"final_result": "output", "tool_arguments": "input", "tool_response": "output"}
_DETAILS_PREFIX = "gen_ai.usage.details."
_MODALITIES = ("audio", "image", "video")
# Pydantic AI copies each provider's own counts under that provider's names.
_DETAIL_NAMES_BY_FIELD = {
    "cache_read_tokens": (
        "cache_read_tokens",
        "cache_read_input_tokens",
        "cached_content_tokens",
        "prompt_cache_hit_tokens",
    ),
    "cache_write_tokens": ("cache_write_tokens", "cache_creation_input_tokens"),
    "cache_write_1h_tokens": ("ephemeral_1h_input_tokens",),
    "cache_text_read_tokens": ("text_cache_tokens", "cached_text_tokens"),
    "output_reasoning_tokens": ("reasoning_tokens", "thinking_tokens", "thoughts_tokens"),
    "web_searches": ("web_search_requests", "google_search_count"),
    **{f"input_{name}_tokens": (f"input_{name}_tokens", f"{name}_prompt_tokens") for name in _MODALITIES},
    **{f"cache_{name}_read_tokens": (f"cache_{name}_read_tokens", f"{name}_cache_tokens") for name in _MODALITIES},
    **{
        f"output_{name}_tokens": (f"output_{name}_tokens", f"{name}_candidates_tokens", f"{name}_tokens")
        for name in _MODALITIES
    },
}
# These are parts of the totals, and have no rates of their own.
_REDUNDANT_DETAIL_NAMES = (
    *("input_tokens", "output_tokens", "total_tokens", "prompt_cache_miss_tokens"),
    *("accepted_prediction_tokens", "rejected_prediction_tokens", "tool_use_prompt_tokens", "tool_use_tokens"),
    *("text_tokens", "input_text_tokens", "output_text_tokens", "tool_use_text_tokens"),
    *("text_prompt_tokens", "text_candidates_tokens", "text_tool_use_prompt_tokens", "document_prompt_tokens"),
    *("message_iterations", "compaction_iterations", "compaction_input_tokens", "compaction_output_tokens"),
    *("compaction_cache_creation_input_tokens", "compaction_cache_read_input_tokens"),
)


def _postprocess(span: Span, fields: SpanFields) -> None:
    """Read the agent name and the content from Pydantic AI's unprefixed attributes, and count search fees."""
    if isinstance(query_count := fields.get("web_searches"), int):
        fields["web_searches"] = count_billed_searches(fields.get("request_model", ""), query_count)
    if "agent_name" in span.attributes:
        fields["kind"] = "agent"
        fields.setdefault("agent", str(span.attributes.pop("agent_name")))
    for key, field in _FIELDS_BY_UNPREFIXED_ATTRIBUTE.items():
        if key in span.attributes:
            fields.setdefault(field, span.attributes.pop(key))
    if history := span.attributes.pop("pydantic_ai.all_messages", None):
        fields.setdefault("input", history)


DIALECT = Dialect(
    fields={
        # A sub-agent starts a conversation of its own; this attribute identifies the user's.
        "conversation": ("pydantic_ai.root_conversation_id",),
        **{field: tuple(_DETAILS_PREFIX + name for name in names) for field, names in _DETAIL_NAMES_BY_FIELD.items()},
    },
    redundant_attributes=("model_request_parameters", *(_DETAILS_PREFIX + name for name in _REDUNDANT_DETAIL_NAMES)),
    postprocess=_postprocess,
    scope_prefixes=("pydantic-ai",),
)
