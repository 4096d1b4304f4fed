"""Google's Agent Development Kit. The ledger deduplicates `call_llm` against its child model span."""

import re

from tracker.ingest.otlp.attribute_utils import get_path, parse_json_or_keep
from tracker.ingest.otlp.span import Span
from tracker.ingest.otlp.traces.dialects.base import Dialect, SpanFields, mark_unreported

_PREFIX = "gcp.vertex.agent."
_NATIVE_MODEL = re.compile(r"((projects/.*/)?models/)?gem[^/]*$")


def _postprocess(span: Span, fields: SpanFields) -> None:
    """Correct the kind and the provider, and read the content from the serialized request and response."""
    if fields.get("tool") == "(merged tools)":  # a summary of parallel calls, each of which has its own span
        fields["kind"] = "other"
    if "gemini" in fields.get("provider", "") and "gem" not in fields.get("request_model", "gemini"):
        del fields["provider"]  # another vendor's model, which the Gemini API did not bill
    if fields.get("output_reasoning_tokens") and not _NATIVE_MODEL.match(fields.get("request_model", "gemini")):
        mark_unreported(fields, "output_tokens")  # through LiteLLM, reasoning may be counted twice
    request = parse_json_or_keep(fields.get("llm_request"))
    content_by_field = {
        "instructions": get_path(request, "config", "system_instruction"),
        "input": get_path(request, "contents"),
        "output": get_path(parse_json_or_keep(fields.get("llm_response")), "content"),
    }
    for field, content in content_by_field.items():
        if content:
            fields.setdefault(field, content)


DIALECT = Dialect(
    fields={
        "llm_request": (f"{_PREFIX}llm_request",),
        "llm_response": (f"{_PREFIX}llm_response",),
        "conversation": (f"{_PREFIX}session_id",),
        "input": (f"{_PREFIX}tool_call_args",),
        "output": (f"{_PREFIX}tool_response",),
    },
    postprocess=_postprocess,
    scope_prefixes=("gcp.vertex.agent",),
)
