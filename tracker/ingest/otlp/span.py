"""A decoded span, independent of the encoding that it arrived in."""

from typing import NamedTuple

from msgspec import Struct

from tracker.ingest.otlp.records import Attributes, Origin

STATUS_CODE_ERROR = 2


class SpanEvent(NamedTuple):
    name: str
    attributes: Attributes


class Span(Struct, gc=False):
    """One OTLP span, with its ids in hex.

    Conversion removes the attributes that it recognizes. Those that remain are stored with the step.
    """

    origin: Origin
    trace_id: str
    id: str
    parent_id: str
    name: str
    start_ns: int
    end_ns: int
    failed: bool
    status_message: str
    attributes: Attributes
    events: list[SpanEvent]
