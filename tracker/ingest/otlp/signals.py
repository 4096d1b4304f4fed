"""Ingests the body of a trace or log export request, and counts the records that are rejected."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tracker.accounts.api_keys import Caller
from tracker.ingest.drops import DropKey, add_drop_counts
from tracker.ingest.otlp import decode_json, decode_protobuf
from tracker.ingest.otlp.coding_agents.convert import (
    SPAN_SCOPE_PREFIXES,
    LogConverter,
    convert_coding_agent_span,
    find_span_program,
)
from tracker.ingest.otlp.log_record import LogRecord
from tracker.ingest.otlp.records import InvalidRecord, InvalidRecordError, Origin, SourcedStep
from tracker.ingest.otlp.span import Span
from tracker.ingest.otlp.traces.convert import convert_span, get_id_error
from tracker.ingest.pipeline import MAX_QUOTED_NAME_LENGTH, ingest_steps, prefetch_items
from tracker.ledger.preprocessing import UNKNOWN_AGENT

PROTOBUF = "application/x-protobuf"
JSON = "application/json"
MAX_DROP_SERVICES = 20  # for each request; the drops of any further services are counted under UNKNOWN_AGENT

_SPAN_DECODERS = {PROTOBUF: decode_protobuf.decode_spans, JSON: decode_json.decode_spans}
_LOG_DECODERS = {PROTOBUF: decode_protobuf.decode_logs, JSON: decode_json.decode_logs}


class _RejectedRecord(NamedTuple):
    message: str
    service: str
    may_be_paid: bool


def ingest_spans(caller: Caller, content_type: str, body: bytes) -> list[str]:
    """Store the valid spans of a request, and return an error message for each of the others."""
    return _ingest_records(caller, "span", _SPAN_DECODERS[content_type](body), _convert_span)


def ingest_logs(caller: Caller, content_type: str, body: bytes) -> list[str]:
    """Store the events of coding agents, and return an error message for each invalid one. Ignore other records."""
    return _ingest_records(caller, "log record", _LOG_DECODERS[content_type](body), LogConverter().convert_record)


def convert_valid_spans(content_type: str, body: bytes) -> list[SourcedStep]:
    """Return the unvalidated steps of a request. Raise `InvalidRecordError` if one of its spans cannot be converted."""
    steps = []
    for span in _SPAN_DECODERS[content_type](body):
        if isinstance(span, InvalidRecord):
            raise InvalidRecordError("", span.reason)
        steps += _add_resource_tags(_convert_span(span), span.origin)
    return steps


def _add_resource_tags(steps: list[SourcedStep], origin: Origin) -> list[SourcedStep]:
    """Add the tags of `origin` to `steps`, in place, and return them."""
    if origin.tags:
        for step, _ in steps:
            step["tags"] = origin.tags + step["tags"] if "tags" in step else origin.tags
    return steps


def _convert_span(span: Span) -> list[SourcedStep]:
    if id_error := get_id_error(span):
        raise InvalidRecordError(span.name, id_error)
    if span.origin.source.startswith(SPAN_SCOPE_PREFIXES) and (program := find_span_program(span.origin)):
        return convert_coding_agent_span(program, span)
    return [(step, span.origin.source) for step in convert_span(span)]


def _ingest_records[Record: (Span, LogRecord)](
    caller: Caller,
    record_type: str,
    records: Iterable[Record | InvalidRecord],
    convert_record: Callable[[Record], list[SourcedStep]],
) -> list[str]:
    """Convert and store `records`. Return an error message for each rejected one, which names it a `record_type`."""
    rejected: list[_RejectedRecord] = []
    step_summaries: list[tuple[str, bool]] = []  # by step index: the service, and whether the step may be paid

    def convert_records() -> Iterator[SourcedStep]:
        for record in prefetch_items(records):
            origin = record.origin
            if isinstance(record, InvalidRecord):
                rejected.append(_RejectedRecord(f"a {record_type}: {record.reason}", origin.service, may_be_paid=True))
                continue
            try:
                steps = convert_record(record)
            except InvalidRecordError as error:
                message = f"{record_type} {error.name[:MAX_QUOTED_NAME_LENGTH]!r}: {error.reason}"
                rejected.append(_RejectedRecord(message, origin.service, may_be_paid=True))
                continue
            for step, source in _add_resource_tags(steps, origin):
                step_summaries.append((origin.service, "call" in step))
                yield step, source

    for rejection in ingest_steps(caller.project, prefetch_items(convert_records()), caller.binding):
        message = f"{record_type} {rejection.step_name!r}: {rejection.reason}"
        rejected.append(_RejectedRecord(message, *step_summaries[rejection.step_index]))
    if rejected:
        add_drop_counts(caller.project.id, _count_drops(rejected))
    return [record.message for record in rejected]


def _count_drops(rejected: list[_RejectedRecord]) -> Counter[DropKey]:
    services = sorted({record.service for record in rejected if record.service})[:MAX_DROP_SERVICES]
    counts: Counter[DropKey] = Counter()
    for record in rejected:
        service = record.service if record.service in services else UNKNOWN_AGENT
        counts[service, "paid_steps" if record.may_be_paid else "steps", "rejected"] += 1
    return counts
