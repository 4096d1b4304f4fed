"""The definition of a dialect: how one instrumentation library's span attributes map to `SpanFields`."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

from tracker.ingest.otlp.attribute_utils import parse_json_or_keep
from tracker.ingest.otlp.span import Span

# The dialect-independent values of one span, by field name:
# - `kind`, if the span declares one;
# - the TEXT_FIELDS, converted to `str`;
# - in the type that they were sent in: the USAGE_FIELDS, `total_tokens`, `cost_usd`, `reported_cost_usd`,
#   `first_token_us`, `tool_definitions`, `tags`, `instructions`, `input` and `output`;
# - `other_usage`, the counts of any other usage key, and `unreported`, as in `protocol.Call`;
# - `context` and `request_context`, the price modifiers in the provider's response and in its request;
# - `has_zero_output`, if the provider's usage object has no output count, since its parser omits zeros;
# - `nested_calls`, as in `ReportedUsage`;
# - any field that a dialect maps only for its own `postprocess`.
type SpanFields = dict[str, Any]
type Postprocessor = Callable[[Span, SpanFields], None]

TEXT_FIELDS = frozenset(
    {
        "model",
        "request_model",
        "provider",
        "response_id",
        "service_tier",
        "request_service_tier",
        "speed",
        "agent",
        "tool",
        "user",
        "conversation",
        "error_type",
        "error_message",
    }
)
# These have the names of the price catalog's usage keys.
USAGE_FIELDS = frozenset(
    {
        "input_tokens",
        "output_tokens",
        "cache_read_tokens",
        "cache_write_tokens",
        "cache_write_5m_tokens",
        "cache_write_1h_tokens",
        "cache_text_read_tokens",
        "output_reasoning_tokens",
        "web_searches",
        *(
            key_template.format(modality)
            for key_template in ("input_{}_tokens", "cache_{}_read_tokens", "output_{}_tokens")
            for modality in ("audio", "image", "video")
        ),
    }
)


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """The attribute conventions of one instrumentation library.

    Attributes:
        kinds: For each attribute that declares a span's type, the step kind of each of its values.
        fields: For each field, the attributes that may contain it, in descending priority.
        redundant_attributes: Attributes that duplicate others, and are not stored.
        postprocess: Applies the rules that the tables cannot express. The tables apply to every span, but this
            function only to a span that `marker_attributes` or `scope_prefixes` selects.
        preprocess: Like `postprocess`, but runs before the tables remove their attributes.
        marker_attributes: Attributes whose presence identifies a span of this dialect.
        scope_prefixes: Prefixes of the instrumentation scope names that identify a span of this dialect.
    """

    kinds: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    fields: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    redundant_attributes: tuple[str, ...] = ()
    postprocess: Postprocessor | None = None
    preprocess: Postprocessor | None = None
    marker_attributes: tuple[str, ...] = ()
    scope_prefixes: tuple[str, ...] = ()

    @property
    def attribute_keys(self) -> set[str]:
        """All attribute keys that this dialect declares."""
        return set(self.kinds).union(self.redundant_attributes, self.marker_attributes, *self.fields.values())

    def matches_span(self, scope_name: str, attribute_keys: Set[str]) -> bool:
        """Return whether `postprocess` applies to a span with this scope and these attributes."""
        return scope_name.startswith(self.scope_prefixes) or not attribute_keys.isdisjoint(self.marker_attributes)


def mark_unreported(fields: SpanFields, usage_key: str) -> None:
    """Record that the source omits or miscounts `usage_key`, so that a cost that depends on it is an estimate."""
    fields.setdefault("unreported", []).append(usage_key)


def unwrap_keyword_arguments(fields: SpanFields) -> None:
    """Replace an input of the form `{"args": [], "kwargs": {...}}`, which decorators record, with its `kwargs`."""
    match parse_json_or_keep(fields.get("input")):
        case {"args": [], "kwargs": dict(keyword_arguments)}:
            fields["input"] = keyword_arguments
