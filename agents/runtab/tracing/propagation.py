"""W3C Trace Context: finds the trace that a run joins, when it began elsewhere."""

import re
import sys
from typing import NamedTuple

from runtab.internal_errors import suppress_internal_errors

# Ends the id of a step that is under limits in code, so that a process which continues its run knows to wait for them
# during an outage. Any other id that ends so by chance causes only that wait.
LIMITED_ID_SUFFIX = "b9d"
_SAMPLED_FLAG = 0x01
_UNPUBLISHED_FLAG = 0x80  # unassigned by the standard, so it is set only during an outage

_TRACEPARENT_PATTERN = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(?:-|\Z)"
)


class SpanContext(NamedTuple):
    trace_id: str
    span_id: str
    is_unpublished: bool = False  # the step has limits in code, which the tracker had not yet received

    @property
    def traceparent(self) -> str:
        flags = _SAMPLED_FLAG | (_UNPUBLISHED_FLAG if self.is_unpublished else 0)
        return f"00-{self.trace_id}-{self.span_id}-{flags:02x}"

    @property
    def may_have_limits(self) -> bool:
        return self.span_id.endswith(LIMITED_ID_SUFFIX)


def mark_limited_id(span_id: str) -> str:
    return span_id[: -len(LIMITED_ID_SUFFIX)] + LIMITED_ID_SUFFIX


def parse_traceparent(traceparent: str | bytes | None) -> SpanContext | None:
    """Parse a `traceparent` header. A malformed one gives None, which starts a new trace, as the standard requires."""
    if isinstance(traceparent, bytes):
        traceparent = traceparent.decode("latin-1")
    if not isinstance(traceparent, str | None):
        raise TypeError(f"traceparent must be a string or None, not {type(traceparent).__name__}.")
    match = _TRACEPARENT_PATTERN.match((traceparent or "").strip().lower())
    return SpanContext(match[1], match[2], bool(int(match[3], 16) & _UNPUBLISHED_FLAG)) if match else None


def get_opentelemetry_context() -> SpanContext | None:
    """Return the context of the active OpenTelemetry span, without importing OpenTelemetry."""
    if trace := sys.modules.get("opentelemetry.trace"):
        with suppress_internal_errors:
            span_context = trace.get_current_span().get_span_context()
            if span_context.is_valid:
                return SpanContext(f"{span_context.trace_id:032x}", f"{span_context.span_id:016x}")
    return None
