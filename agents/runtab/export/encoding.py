"""Encodes a step as the JSON of `core.protocol.Step`, and reads it back from a line of the spool.

An unusual name or field is coerced to what the tracker accepts, so that it cannot cause a paid step to be rejected.
"""

from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

import orjson

from runtab import hashing
from runtab.core import redaction
from runtab.core.money import MAX_COUNT
from runtab.core.names import MAX_NAME_LENGTH
from runtab.core.tags import MAX_TAGS
from runtab.step_data import StepData

_SAFE_DEPTH = 150  # the tracker rejects JSON that is nested 200 levels deep
_CONTENT_FIELDS = ("input", "output", "attributes")
_TEXT_FIELDS = ("conversation", "error_type", "fingerprint")
_CALL_TEXT_FIELDS = frozenset(("model", "request_model", "provider", "response_id"))
_CALL_COUNT_FIELDS = ("definition_tokens", "first_token_us")

# Takes content as parsed JSON, and returns it masked, or None if it must be dropped.
type ContentMasker = Callable[[dict[str, Any]], dict[str, Any] | None]


class EncodedStep:
    """A step's JSON, with the properties that decide what is dropped first when space is short."""

    __slots__ = ("has_content", "is_ended", "is_paid", "json")

    def __init__(self, json: bytes, is_ended: bool, is_paid: bool, has_content: bool) -> None:
        self.json = json
        self.is_ended = is_ended
        self.is_paid = is_paid
        self.has_content = has_content

    def strip_content(self) -> EncodedStep:
        """Return this step without its input, output and attributes."""
        if not self.has_content:
            return self
        fields = {name: value for name, value in orjson.loads(self.json).items() if name not in _CONTENT_FIELDS}
        return EncodedStep(orjson.dumps(fields), self.is_ended, self.is_paid, has_content=False)


def decode_line(line: bytes) -> EncodedStep | None:
    """Return the step in a line of the spool, or None if the line is corrupt."""
    try:
        fields = orjson.loads(line)
    except orjson.JSONDecodeError:
        return None
    if not isinstance(fields, dict):
        return None
    return EncodedStep(
        json=line,
        is_ended=fields.get("status") != "running",
        is_paid=fields.get("call") is not None,
        has_content=any(name in fields for name in _CONTENT_FIELDS),
    )


def count_ended_steps(steps: Iterable[EncodedStep]) -> int:
    return sum(step.is_ended for step in steps)


def get_total_bytes(steps: Iterable[EncodedStep]) -> int:
    """Return the size of `steps` when joined, with one separator byte for each."""
    return sum(len(step.json) + 1 for step in steps)


def encode_step(
    step: StepData, is_ended: bool, capture_content: bool, masker: ContentMasker | None = None
) -> EncodedStep:
    """Encode `step` with its secrets masked: in its final state if `is_ended`, otherwise as running."""
    fields = _build_fields(step, is_ended, capture_content)
    if "call" in fields:
        fields["call"] = _normalize_call(fields["call"])
    content = b""
    # A model call's prompt is large and the call ends soon, so the prompt is sent only with the ended step.
    if capture_content and (is_ended or step.kind != "model"):
        content = _encode_content(step, fields)
    if masker and capture_content:
        content = _apply_masker(masker, step, content, fields)
    json = redaction.serialize_value(fields)
    if content:
        json = b"%b,%b" % (json[:-1], content[1:])
    return EncodedStep(json, is_ended, "call" in fields, content != b"")


def encode_journal_line(step: StepData, is_ended: bool) -> bytes:
    """Encode `step` without content. This runs on the host's thread, so `decode_journal_line` normalizes the call."""
    return redaction.serialize_value(_build_fields(step, is_ended, False))


def decode_journal_line(line: bytes) -> EncodedStep | None:
    """Return the step in a line of a journal, ready to send, or None if the line is corrupt."""
    step = decode_line(line)
    if step and step.is_paid:
        fields = orjson.loads(line)
        step.json = orjson.dumps(fields | {"call": _normalize_call(fields["call"])})
    return step


def _build_fields(step: StepData, is_ended: bool, capture_content: bool) -> dict[str, Any]:
    """Return the fields of `step` other than its input, output and attributes."""
    scope = step.scope
    name = step.name
    agent = scope.agent
    fields: dict[str, Any] = {
        "status": step.status if is_ended else "running",
        "trace_id": scope.trace_id,
        "id": step.id,
        "parent_id": step.parent and step.parent.id,
        "kind": step.kind,
        "name": name if type(name) is str and len(name) <= MAX_NAME_LENGTH else _coerce_text(name),
        "start_us": step.start_us,
        "end_us": step.end_us if is_ended else None,
        "agent": agent if type(agent) is str and len(agent) <= MAX_NAME_LENGTH else _coerce_text(agent),
        "user": scope.user and _coerce_text(scope.user),
    }
    if step.fields:
        fields |= step.fields
        _normalize_optional_fields(fields, capture_content)
    if scope.tag_list:
        # A run's own list may have several values for a key, and each of them finds the run.
        own_tags = [tag for tag in fields["tags"] if tag not in scope.tag_list] if "tags" in fields else None
        fields["tags"] = [*own_tags, *scope.tag_list] if own_tags else scope.tag_list
    call = step.call
    if call is not None:
        fields["call"] = call
        if scope.enclosing_agents:
            fields["enclosing_agents"] = scope.enclosing_agents
    return fields


def _encode_content(step: StepData, fields: dict[str, Any]) -> bytes:
    """Return the content as a masked JSON object, or b"" if there is none. May add a fingerprint to `fields`."""
    members = []
    if step.input:
        members.append(b'"input":' + _limit_depth(step.input))
    if step.output and fields["end_us"]:
        members.append(b'"output":' + _limit_depth(step.output))
    if step.fields and (attributes := step.fields.get("attributes")) is not None:
        members.append(b'"attributes":' + _limit_depth(redaction.serialize_value(attributes)))
    if not members:
        return b""
    unmasked = b"{%b}" % b",".join(members)
    masked = redaction.mask_json(unmasked)
    if masked != unmasked:
        _add_fingerprint(step, fields)
    return masked


def _apply_masker(masker: ContentMasker, step: StepData, content_json: bytes, fields: dict[str, Any]) -> bytes:
    """Return `content_json` as `masker` leaves it, and likewise replace the error message in `fields`."""
    _add_fingerprint(step, fields)
    content = orjson.loads(content_json or b"{}")
    if "error_message" in fields:
        content["error_message"] = fields.pop("error_message")
    masked = (masker(content) if content else None) or {}
    if "error_message" in masked:
        fields["error_message"] = masked.pop("error_message")
    members = [b'"%b":%b' % (name.encode(), redaction.serialize_value(value)) for name, value in masked.items()]
    return b"{%b}" % b",".join(members) if members else b""


def _add_fingerprint(step: StepData, fields: dict[str, Any]) -> None:
    """Tool calls that differ only in a masked value must not look like a loop."""
    if step.kind == "tool":
        result = b"" if step.status == "error" else step.output
        fields.setdefault("fingerprint", hashing.compute_fingerprint(step.input, result))


def _limit_depth(json: bytes) -> bytes:
    """Truncate JSON that is nested too deeply for the tracker's parser."""
    if len(json) > 2 * _SAFE_DEPTH and json.count(b"[") + json.count(b"{") > _SAFE_DEPTH:
        from pydantic_core import from_json

        try:
            from_json(b"[" * 10 + json + b"]" * 10)  # the extra levels stand for the request body around it
        except ValueError:
            return redaction.serialize_with_limits(orjson.loads(json))
    return json


def _normalize_optional_fields(fields: dict[str, Any], capture_content: bool) -> None:
    fields.pop("attributes", None)
    for name in _TEXT_FIELDS:
        if fields.get(name) is not None:
            fields[name] = _coerce_text(fields[name])
    if tags := fields.get("tags"):
        fields["tags"] = [_coerce_text(tag) for tag in tags[:MAX_TAGS]]
    if not capture_content and fields["status"] != "stopped":  # an error message often quotes the input
        fields.pop("error_message", None)


def _normalize_call(call: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `call` without None values, and with each other value coerced to a valid one."""
    normalized = {**call}
    # Each loop is over a copy, because the host's thread may still be changing a running step.
    for name, value in normalized.copy().items():
        if value is None:
            del normalized[name]
        elif name in _CALL_TEXT_FIELDS:
            if type(value) is not str or len(value) > MAX_NAME_LENGTH:
                normalized[name] = _coerce_text(value)
        elif name == "usage":
            normalized[name] = {
                key: count if type(count) is int and 0 <= count <= MAX_COUNT else _coerce_count(count)
                for key, count in value.copy().items()
                if count is not None
            }
        elif name == "context":
            normalized[name] = {key: _coerce_text(item) for key, item in value.copy().items() if item is not None}
        elif name in _CALL_COUNT_FIELDS and not (isinstance(value, int) and value >= 0):
            del normalized[name]
    return normalized


def _coerce_text(value: object) -> str:
    return (value if type(value) is str else redaction.convert_to_text(value))[:MAX_NAME_LENGTH]


def _coerce_count(count: Any) -> Any:
    """Round a number. Any other value becomes text, which the tracker rejects with a reason."""
    is_number = isinstance(count, Real)
    return round(count) if is_number and abs(count) < 2**63 else redaction.convert_to_text(count)
