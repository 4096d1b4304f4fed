"""The work on steps that needs no lock: normalization, fingerprinting, pricing and compression."""

from collections import defaultdict
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter
from random import getrandbits
from typing import NamedTuple
from zlib import crc32

import orjson
from msgspec import Struct

from runtab.core import protocol, redaction
from runtab.core.names import normalize_name
from runtab.core.pricing.usage import normalize_usage_totals
from runtab.core.tags import encode_tags, parse_tags
from tracker.accounts.project_lock import ProjectState
from tracker.common.timestamps import MINUTE_US
from tracker.ledger.call_matching import set_lookup_keys
from tracker.ledger.step_row import ORIGIN_NONE, ORIGIN_OWN, StepRow
from tracker.prices.price_list_cache import get_price_list
from tracker.runs.content import compress_content
from tracker.runs.enclosing_agents import encode_agents
from tracker.runs.models import CODING_AGENT_SOURCES, SDK_SOURCE
from tracker.runs.providers import get_call_provider

UNKNOWN_AGENT = "unknown"
MAX_ERROR_LENGTH = 500
MAX_CLOCK_SKEW_US = 5 * MINUTE_US
CHUNK_BYTES = 256 * 1024  # reading one step's content decompresses at most about this much

_get_start_time = attrgetter("row.started_us")


class IncomingStep(Struct, gc=False):
    """A validated step that has not been stored yet."""

    row: StepRow
    payload: protocol.Step  # the step as received, without its content
    content: bytes  # its input, output and attributes, as the members of a JSON object

    def copy(self) -> IncomingStep:
        """Return a copy to write, so that a transaction that is rolled back leaves this one unchanged."""
        return IncomingStep(copy(self.row), self.payload, self.content)


class ContentChunk(NamedTuple):
    ended_us: int  # the earliest end time of its steps
    data: bytes


@dataclass(slots=True)
class Batch:
    """The steps of one transaction, priced at the policy version of `project`."""

    project: ProjectState
    steps_by_trace_id: dict[str, list[IncomingStep]] = field(default_factory=dict)  # each sorted by start time
    chunks_by_key: dict[int, ContentChunk] = field(default_factory=dict)  # the key is `StepRow.content_key`

    def copy(self) -> Batch:
        traces = {trace_id: [step.copy() for step in steps] for trace_id, steps in self.steps_by_trace_id.items()}
        return Batch(self.project, traces, self.chunks_by_key)

    def discard_prices(self) -> None:
        """Make the ledger price every step again."""
        for steps in self.steps_by_trace_id.values():
            for step in steps:
                step.row.price = None


def parse_step(payload: protocol.Step, source: str, now_us: int) -> IncomingStep:
    """Convert a validated step from `source`, which is the SDK or an instrumentation scope. This mutates `payload`.

    The content is serialized and truncated here, so that only a few steps' full content is in memory at a time.
    """
    row = _build_row(payload, source, now_us)
    step_input = payload.pop("input", None)
    step_output = payload.pop("output", None)
    attributes = payload.pop("attributes", None)
    members = []
    if step_input is not None:
        members.append(b'"input":' + redaction.serialize_value(step_input))
    if step_output is not None:
        members.append(b'"output":' + redaction.serialize_value(step_output))
    # Loop detection compares failed tool calls by their input, and the others by their input and their result.
    if row.kind == "tool" and step_input is not None and not payload.get("fingerprint"):
        if row.status == "error":
            payload["fingerprint"] = str(crc32(members[0]))
        elif step_output is not None or row.error_message:
            payload["fingerprint"] = str(crc32(b"".join(members) + row.error_message.encode()))
    if attributes is not None:
        members.append(b'"attributes":' + redaction.serialize_value(attributes))
    return IncomingStep(row, payload, b",".join(members))


def prepare_batch(project: ProjectState, steps: Iterable[IncomingStep]) -> Batch:
    """Price the steps, group them by trace, and compress their content.

    Of several versions of one step, only the first with the highest state rank is kept.
    """
    prices = get_price_list(project)
    traces: defaultdict[str, dict[str, IncomingStep]] = defaultdict(dict)
    for step in steps:
        row = step.row
        row.project_id = project.id
        if row.call_json:
            row.price = prices.calculate_price(row.call, row.started_us)
        if (row.kind == "model" or (row.kind == "tool" and row.source in CODING_AGENT_SOURCES)) and row.is_finished:
            set_lookup_keys(row, step.payload.get("conversation"))
        steps_by_span_id = traces[step.payload["trace_id"]]
        other_version = steps_by_span_id.get(row.span_id)
        if other_version is None or other_version.row.state_rank < row.state_rank:
            steps_by_span_id[row.span_id] = step

    batch = Batch(project)
    for trace_id, steps_by_span_id in traces.items():
        trace_steps = sorted(steps_by_span_id.values(), key=_get_start_time)
        batch.steps_by_trace_id[trace_id] = trace_steps
        _add_content_chunks(batch, trace_steps)
    return batch


def normalize_call(call: protocol.Call) -> None:
    """Normalize the names in `call`, and make each usage total include its subcounts, in place."""
    for key in ("model", "request_model", "provider", "response_id", "request_id", "session_id"):
        if key in call:
            call[key] = normalize_name(call[key])
    if "context" in call:
        call["context"] = {normalize_name(key): normalize_name(value) for key, value in call["context"].items()}
    if usage := call.pop("usage", None):
        call["usage"] = normalize_usage_totals(usage)


@lru_cache(maxsize=1024)
def encode_reported_tags(tags: tuple[str, ...]) -> str:
    return encode_tags(parse_tags(tags))


def _build_row(payload: protocol.Step, source: str, now_us: int) -> StepRow:
    end_us = payload.get("end_us")
    started_us = payload["start_us"] or end_us or now_us
    agent = normalize_name(payload.get("agent"))
    user = normalize_name(payload.get("user"))
    error_type = payload.get("error_type")
    error_message = payload.get("error_message")
    row = StepRow(
        span_id=payload["id"],
        parent_id=payload.get("parent_id") or "",
        kind=payload["kind"],
        name=normalize_name(payload["name"]),
        status=payload.get("status") or ("running" if end_us is None else "ok"),
        started_us=started_us,
        ended_us=end_us if end_us and end_us > started_us else started_us,
        billed_us=started_us,
        source=source,
        error_type=normalize_name(error_type) if error_type else "",
        error_message=_normalize_error_message(error_message) if error_message else "",
        agent=agent or normalize_name(payload.get("service")) or UNKNOWN_AGENT,
        agent_origin=ORIGIN_OWN if agent else ORIGIN_NONE,
        user=user,
        user_origin=ORIGIN_OWN if user else ORIGIN_NONE,
    )
    if enclosing_agents := payload.get("enclosing_agents"):
        row.enclosing_agents = encode_agents(enclosing_agents, row.agent)
    if tags := payload.get("tags"):
        row.tags = encode_reported_tags(tuple(tags))
    if row.kind == "model" and source != SDK_SOURCE:
        row.service = normalize_name(payload.get("service"))
    if row.ended_us > now_us:
        _clamp_future_timestamps(row, now_us)
    if call := payload.get("call"):
        normalize_call(call)
        row.model = call.get("model") or call.get("request_model", "")
        if row.kind != "tool":
            row.provider = get_call_provider(call)
        if row.status != "running":
            row.parsed_call = call
            row.call_json = orjson.dumps(call).decode()
    return row


def _normalize_error_message(message: str) -> str:
    """Mask secrets, and truncate. More than the limit is masked, so that a secret across the limit is recognized."""
    return normalize_name(redaction.mask_text(message[: 4 * MAX_ERROR_LENGTH]), MAX_ERROR_LENGTH)


def _clamp_future_timestamps(row: StepRow, now_us: int) -> None:
    """Keep the step within `MAX_CLOCK_SKEW_US` of `now_us`, and never bill it in the future."""
    max_timestamp_us = now_us + MAX_CLOCK_SKEW_US
    duration_us = row.ended_us - row.started_us
    if row.started_us > max_timestamp_us:
        row.reported_start_us = row.started_us
        row.started_us = now_us
    row.ended_us = min(row.started_us + duration_us, max_timestamp_us)
    row.billed_us = min(row.started_us, now_us)


def _add_content_chunks(batch: Batch, trace_steps: list[IncomingStep]) -> None:
    """Compress one trace's content into chunks of about `CHUNK_BYTES`, and set each step's `content_key`."""
    key = getrandbits(62) + 1  # 0 means that a step has no content
    members: list[bytes] = []
    size_bytes = 0
    ended_us = 0
    for step in trace_steps:
        if not step.content:
            continue
        row = step.row
        row.content_key = key
        if not members or row.ended_us < ended_us:
            ended_us = row.ended_us
        members.append(b'"%b":{%b}' % (row.span_id.encode(), step.content))
        size_bytes += len(step.content)
        if size_bytes > CHUNK_BYTES:
            batch.chunks_by_key[key] = ContentChunk(ended_us, compress_content(members))
            key += 1
            members = []
            size_bytes = 0
    if members:
        batch.chunks_by_key[key] = ContentChunk(ended_us, compress_content(members))
