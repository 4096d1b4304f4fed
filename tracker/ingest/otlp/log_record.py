"""A decoded log record, independent of the encoding that it arrived in."""

from typing import NamedTuple

from tracker.ingest.otlp.records import Attributes, Origin


class LogRecord(NamedTuple):
    origin: Origin
    time_ns: int
    observed_time_ns: int
    event_name: str
    body: str  # empty unless the body is a string
    attributes: Attributes
