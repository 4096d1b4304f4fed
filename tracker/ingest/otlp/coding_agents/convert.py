"""Dispatches log records and spans to their program, and adds the ids, times, agent and user to each step."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import blake2b
from typing import Any

from tracker.common.timestamps import DAY_US, to_optional_us
from tracker.ingest.otlp.coding_agents import claude_code, codex, gemini_cli
from tracker.ingest.otlp.coding_agents.base import Program, StepFields, pop_milliseconds_as_us
from tracker.ingest.otlp.log_record import LogRecord
from tracker.ingest.otlp.records import Attributes, InvalidRecordError, Origin, SourcedStep
from tracker.ingest.otlp.span import Span
from tracker.runs.models import CODING_AGENT_LOG_SOURCE, CODING_AGENT_SPAN_SOURCE

PROGRAMS = (claude_code.PROGRAM, codex.PROGRAM, gemini_cli.PROGRAM)
SPAN_SCOPE_PREFIXES = tuple(prefix for program in PROGRAMS for prefix in program.scope_prefixes)

_PROGRAMS_BY_EVENT_NAME = {name: program for program in PROGRAMS for name in program.event_parsers}
# In descending priority. `user.id` is not among them, because Claude Code sets it to a hash.
_USER_ATTRIBUTES = ("user.email", "user.name", "user.full_name", "enduser.id")
# Attributes that are the same for a whole session, or that repeat the step's fields.
_UNSTORED_PREFIXES = ("user.", "auth.", "event.", "code.", "gen_ai.usage.")
_TRACE_ID_BYTES = 16
_SPAN_ID_BYTES = 8


class LogConverter:
    """Converts the log records of one request. Ids are hashes of a record's values, so a resent record is ignored."""

    def __init__(self) -> None:
        self._counts_by_step_id: Counter[str] = Counter()

    def convert_record(self, record: LogRecord) -> list[SourcedStep]:
        """Return the step of `record`, if it has one. This modifies `record`."""
        attributes = record.attributes
        event_name = _get_event_name(record)
        program = _PROGRAMS_BY_EVENT_NAME.get(event_name)
        if not program:
            return []
        time_us = record.time_ns // 1000 or _parse_timestamp(attributes) or record.observed_time_ns // 1000
        step = _convert_event(program, record.origin, event_name, attributes, time_us)
        if not step:
            return []
        # Parallel calls of one tool may have equal events, unless the events have a call id or a sequence number.
        if step["kind"] == "tool" and attributes.keys().isdisjoint(("call_id", "tool_use_id", "event.sequence")):
            self._counts_by_step_id[step["id"]] += 1
            step["id"] = _hash_values(_SPAN_ID_BYTES, step["id"], self._counts_by_step_id[step["id"]])
        session_key = step["conversation"] or (step["user"], time_us // DAY_US)
        step["trace_id"] = _hash_values(_TRACE_ID_BYTES, program.name, session_key, program.get_prompt_id(attributes))
        return [(step, CODING_AGENT_LOG_SOURCE)]


def find_span_program(origin: Origin) -> Program | None:
    """Return the program that produced the spans of `origin`, if there is one."""
    for program in PROGRAMS:
        has_resource_markers = program.resource_markers.items() <= origin.resource_attributes.items()
        if origin.source.startswith(program.scope_prefixes) and has_resource_markers:
            return program
    return None


def convert_coding_agent_span(program: Program, span: Span) -> list[SourcedStep]:
    """Return the steps of `span` and of its events. This modifies `span`."""
    steps: list[SourcedStep] = []
    if span_step := _call_parser(program.parse_span, span, span.name):
        step = _build_step(program, span.origin, span.attributes, span_step.fields)
        step["id"] = span.id
        step["parent_id"] = span.parent_id if span.parent_id.strip("0") else None
        step["start_us"] = span.start_ns // 1000
        step["end_us"] = span.end_ns // 1000
        steps.append((step, span_step.source))
    for _, attributes in span.events if program.has_span_events else ():
        event_name = str(attributes.get("event.name"))
        # A span's own attributes report the usage, so an event with counts would be a second report in one source.
        if event_name in program.event_parsers and "input_token_count" not in attributes:
            time_us = _parse_timestamp(attributes) or span.end_ns // 1000
            if event_step := _convert_event(program, span.origin, event_name, attributes, time_us):
                steps.append((event_step, CODING_AGENT_SPAN_SOURCE))
    for step, _ in steps:
        step["trace_id"] = span.trace_id
    return steps


def _convert_event(
    program: Program, origin: Origin, event_name: str, attributes: Attributes, time_us: int
) -> dict[str, Any] | None:
    """Return the step that ended at `time_us`, without a trace id, or None if the event is not a step."""
    reported_attributes = attributes.copy()
    fields = _call_parser(program.event_parsers[event_name], attributes, event_name)
    if not fields:
        return None
    duration_us = pop_milliseconds_as_us(attributes, "duration_ms")
    step = _build_step(program, origin, attributes, fields)
    step["id"] = _hash_values(_SPAN_ID_BYTES, event_name, time_us, sorted(reported_attributes.items()))
    step["start_us"] = max(0, time_us - duration_us)
    step["end_us"] = time_us
    return step


def _call_parser[Input, Output](parse: Callable[[Input], Output], value: Input, record_name: str) -> Output:
    try:
        return parse(value)
    except ValueError as error:
        raise InvalidRecordError(record_name, str(error)) from error


def _build_step(program: Program, origin: Origin, attributes: Attributes, fields: StepFields) -> dict[str, Any]:
    """Return `fields` with the agent, the user, the conversation and the remaining attributes."""
    resource = origin.resource_attributes
    is_default_service = origin.service.lower().startswith((program.name, "unknown_service")) or not origin.service
    users = (attributes.get(key) or resource.get(key) for key in _USER_ATTRIBUTES)
    conversation_key = program.conversation_attribute
    conversation = str(attributes.get(conversation_key) or resource.get(conversation_key) or "")
    if conversation and fields["kind"] == "model":
        fields["call"]["session_id"] = conversation
    return {
        "status": "ok",
        "agent": program.name if is_default_service else origin.service,
        "user": str(next(filter(None, users), "")),
        "conversation": conversation,
        "attributes": {
            key: value
            for key, value in attributes.items()
            if value != "" and key not in resource and not key.startswith(_UNSTORED_PREFIXES)
        },
        **fields,
    }


def _get_event_name(record: LogRecord) -> str:
    """Return the full name of the event. Claude Code has it in the body, and omits the prefix from `event.name`."""
    name = str(record.attributes.get("event.name") or record.event_name or record.body)
    if record.origin.source.startswith(claude_code.SCOPE_PREFIX) or record.body.startswith(claude_code.EVENT_PREFIX):
        return claude_code.EVENT_PREFIX + name.removeprefix(claude_code.EVENT_PREFIX)
    return name


def _parse_timestamp(attributes: Attributes) -> int:
    """Return `event.timestamp` in microseconds, or 0 if it is missing or invalid."""
    with suppress(ValueError, OverflowError):
        return to_optional_us(datetime.fromisoformat(str(attributes.get("event.timestamp"))), UTC) or 0
    return 0


def _hash_values(size_bytes: int, *values: object) -> str:
    return blake2b(ascii(values).encode(), digest_size=size_bytes).hexdigest()
