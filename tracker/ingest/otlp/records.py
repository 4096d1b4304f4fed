"""Types and limits that are common to both OTLP encodings and to every type of record: spans and log records."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ninja.errors import HttpError

from runtab.core.names import normalize_name
from tracker.ingest.otlp.resource_tags import build_resource_tags
from tracker.runs.models import SDK_SOURCE

MAX_RECORDS = 50_000
MAX_ATTRIBUTES = 100_000
MAX_ARRAY_ITEMS = 1000
MAX_NESTING_DEPTH = 16
NESTING_LIMIT_MARKER = f"[cut: nested more than {MAX_NESTING_DEPTH} deep]"
DEFAULT_SOURCE = "otlp"

type Attributes = dict[str, Any]
type SourcedStep = tuple[dict[str, Any], str]  # an unvalidated `protocol.Step`, and its source


class Origin(NamedTuple):
    """The resource and the instrumentation scope that produced a record."""

    service: str
    source: str  # the name of the instrumentation scope
    resource_attributes: Attributes
    tags: list[str]  # shared by all records, so it must not be modified


class RecordGroup(NamedTuple):
    """The records of one instrumentation scope, not yet decoded."""

    origin: Origin
    encoded_records: Sequence[Any]


class InvalidRecord(NamedTuple):
    """The placeholder that a decoder yields for a record that it could not decode."""

    reason: str
    origin: Origin


class InvalidRecordError(Exception):
    """Raised for a decoded record that cannot be converted to a step."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name = name
        self.reason = reason


def build_resource_origin(attributes: Attributes) -> Origin:
    """Return the origin of a resource's records that have no scope."""
    return Origin(
        service=str(attributes.get("service.name", "")),
        source=DEFAULT_SOURCE,
        resource_attributes=attributes,
        tags=build_resource_tags(attributes),
    )


def build_scope_origin(resource: Origin, scope_name: str) -> Origin:
    """Return the origin of a scope's records.

    A scope cannot use the source name of the runtab SDK, because the ledger trusts that source's calls as enforced.
    """
    source = normalize_name(scope_name)
    if source in ("", SDK_SOURCE):
        source = DEFAULT_SOURCE
    return resource._replace(source=source)


def check_record_count(count: int) -> None:
    """Reject a request with too many records. The limit also applies to its resources and its scopes."""
    if count > MAX_RECORDS:
        raise HttpError(413, f"A request may contain at most {MAX_RECORDS:,} records. Send smaller batches.")


def to_bounded_list(entries: Sequence[Any]) -> Sequence[Any]:
    """Return attributes or events as a list, which is faster to iterate than a protobuf container.

    Too many entries raise `HttpError`. They are not truncated, because any attribute may contain the usage.
    """
    if len(entries) > MAX_ATTRIBUTES:
        raise HttpError(
            413, f"A record may have at most {MAX_ATTRIBUTES:,} attributes, and as many events; got {len(entries):,}."
        )
    return entries[:]


def decode_array(items: Sequence[Any], decode_item: Callable[[Any], Any]) -> list[Any]:
    """Decode the first `MAX_ARRAY_ITEMS` items, and replace the remainder with a truncation marker."""
    values = [decode_item(item) for item in items[:MAX_ARRAY_ITEMS]]
    if len(items) > MAX_ARRAY_ITEMS:
        values.append(f"… [cut: {len(items) - MAX_ARRAY_ITEMS:,} items]")
    return values
