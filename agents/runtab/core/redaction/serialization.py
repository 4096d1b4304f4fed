"""Serializes any value to size-bounded JSON, without raising, consuming an iterator or mutating the value."""

import dataclasses
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from itertools import islice
from numbers import Number
from os import PathLike
from typing import Any, NamedTuple

import orjson

from runtab.core.redaction.masking import mask_text

MAX_CONTENT_BYTES = 64 * 1024

# Every result of `orjson.dumps` keeps a 4 KB allocation. Slicing off an appended newline makes an exact-size copy.
_STRING_KEY_OPTIONS = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_APPEND_NEWLINE
_ORJSON_OPTIONS = _STRING_KEY_OPTIONS | orjson.OPT_NON_STR_KEYS  # which slows every dict
# Every kind of secret is recognizable from a prefix of this length.
_SECRET_LOOKAHEAD_CHARS = 1024
_MAX_KEY_CHARS = 200
_MIN_VALUE_BYTES = 2  # one character and a separator


class _Limits(NamedTuple):
    max_chars: int  # per string
    max_items: int  # per list or dict
    max_depth: int = 32


_DEFAULT_LIMITS = _Limits(max_chars=MAX_CONTENT_BYTES, max_items=MAX_CONTENT_BYTES)
# Tried in order. Truncating each element, instead of the whole document, keeps every message of a conversation.
_TRUNCATING_LIMITS = (
    _Limits(max_chars=48_000, max_items=1000),
    _Limits(max_chars=12_000, max_items=500),
    _Limits(max_chars=3000, max_items=200),
    _Limits(max_chars=800, max_items=100),
    _Limits(max_chars=200, max_items=40),
    _Limits(max_chars=100, max_items=10, max_depth=4),
    _Limits(max_chars=100, max_items=4, max_depth=2),
)


def serialize_value(value: Any) -> bytes:
    """Return `value` as JSON of at most `MAX_CONTENT_BYTES`, with a `[cut: ...]` marker at each truncation."""
    try:
        line = orjson.dumps(value, _convert_unsupported_value, _STRING_KEY_OPTIONS)
    except Exception:
        try:
            line = orjson.dumps(value, _convert_unsupported_value, _ORJSON_OPTIONS)
        except Exception:
            return serialize_with_limits(value)
    if len(line) <= MAX_CONTENT_BYTES:
        return line[:-1]
    return serialize_with_limits(value, _TRUNCATING_LIMITS)


def serialize_with_limits(
    value: Any, candidate_limits: tuple[_Limits, ...] = (_DEFAULT_LIMITS, *_TRUNCATING_LIMITS)
) -> bytes:
    """Serialize a copy of `value`, under the first of `candidate_limits` whose result fits `MAX_CONTENT_BYTES`.

    This is the slow path, for a value that is too large, nested too deeply or not valid JSON.
    """
    for limits in candidate_limits:
        with suppress(Exception):  # the copy is too large, or another thread mutated the value
            line = orjson.dumps(_BoundedCopier(limits).copy_value(value), option=_ORJSON_OPTIONS)
            if len(line) <= MAX_CONTENT_BYTES:
                return line[:-1]
    return serialize_value(_format_placeholder(value))


def mask_and_truncate(text: str, max_chars: int) -> str:
    """Mask `text`, then truncate it to `max_chars` plus a marker. In that order, no partial secret remains."""
    masked = mask_text(text[: max_chars + _SECRET_LOOKAHEAD_CHARS])
    if len(text) > max_chars + _SECRET_LOOKAHEAD_CHARS:
        # Masking can shorten the text, which moves the lookahead, and a partial secret at its end, below the limit.
        max_chars = max(0, min(max_chars, len(masked) - _SECRET_LOOKAHEAD_CHARS))
    elif len(masked) <= max_chars:
        return masked
    return f"{masked[:max_chars]}… [cut: {len(text):,} characters in all]"


def convert_to_text(value: object) -> str:
    """Return `str(value)`, or a placeholder if that raises. An enum member is converted by its value."""
    try:
        return str(value.value if isinstance(value, Enum) else value)
    except Exception:
        return _format_placeholder(value)


def _format_placeholder(value: object) -> str:
    return f"<{type(value).__name__}>"


def _convert_unsupported_value(value: Any) -> Any:
    """Convert the top level of a value that orjson cannot serialize. Fields excluded from its repr are omitted."""
    value_type = type(value)
    try:
        # A pydantic model. `model_dump` would consume a field that contains an iterator.
        if hasattr(value_type, "model_fields_set"):
            set_fields = value.model_fields_set
            return {name: item for name, item in value.__repr_args__() if item is not None or name in set_fields}
        if dataclasses.is_dataclass(value_type):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value_type) if field.repr}
        if issubclass(value_type, tuple | set | frozenset | deque):
            return value._asdict() if hasattr(value_type, "_asdict") else list(value)
        if issubclass(value_type, Mapping):
            return dict(islice(value.items(), _DEFAULT_LIMITS.max_items))
        if issubclass(value_type, bytes | bytearray | memoryview):
            return f"<{len(value):,} bytes>"
        if issubclass(value_type, float):
            return float(value)
        return str(value) if issubclass(value_type, Number | PathLike) else repr(value)
    except Exception:
        return _format_placeholder(value)


def _convert_top_level(value: Any) -> Any:
    """Convert a value that is not a dict or a list, with the same result as the fast path."""
    if not isinstance(value, tuple):
        with suppress(orjson.JSONEncodeError):  # orjson has native formats for dates, enums and UUIDs
            return orjson.loads(orjson.dumps(value, option=_ORJSON_OPTIONS))
    return _convert_unsupported_value(value)


class _BoundedCopier:
    """Copies a value to JSON types within `limits`. Raises `OverflowError` once it exceeds `MAX_CONTENT_BYTES`."""

    def __init__(self, limits: _Limits) -> None:
        self._limits = limits
        self._remaining_bytes = MAX_CONTENT_BYTES

    def copy_value(self, value: Any, ancestor_ids: tuple[int, ...] = ()) -> Any:
        """Return a truncated copy of `value`. `ancestor_ids` has the `id` of each enclosing container."""
        self._consume_bytes(_MIN_VALUE_BYTES)
        if isinstance(value, str):
            return self._copy_text(value, self._limits.max_chars)
        if isinstance(value, int) and not -(2**63) <= value < 2**64:  # orjson supports only 64-bit integers
            return self._copy_text(convert_to_text(value), self._limits.max_chars)
        if value is None or isinstance(value, int) or type(value) is float:
            return value
        if id(value) in ancestor_ids:
            return "… [cut: it contains itself]"
        if len(ancestor_ids) >= self._limits.max_depth:
            return "… [cut: nested too deeply]"
        converted = value if isinstance(value, dict | list) else _convert_top_level(value)
        if isinstance(converted, dict):
            return self._copy_dict(converted, (*ancestor_ids, id(value)))
        if isinstance(converted, list):
            return self._copy_list(converted, (*ancestor_ids, id(value)))
        return self.copy_value(converted)

    def _copy_text(self, text: str, max_chars: int) -> str:
        if len(text) > max_chars:
            text = mask_and_truncate(text, max_chars)
        else:
            text = str.encode(text, errors="replace").decode()
        self._consume_bytes(len(text))
        return text

    def _copy_dict(self, value: dict[Any, Any], ancestor_ids: tuple[int, ...]) -> dict[str, Any]:
        items = list(islice(value.items(), self._limits.max_items))
        result = {
            self._copy_text(convert_to_text(key), _MAX_KEY_CHARS): self.copy_value(item, ancestor_ids)
            for key, item in items
        }
        if len(items) < len(value):
            result["…"] = f"[cut: {len(value) - len(items):,} more keys]"
        return result

    def _copy_list(self, value: list[Any], ancestor_ids: tuple[int, ...]) -> list[Any]:
        omitted_count = len(value) - self._limits.max_items
        if omitted_count > 0:
            half_count = self._limits.max_items // 2
            value = [*value[:half_count], f"… [cut: {omitted_count:,} items]", *value[-half_count:]]
        return [self.copy_value(item, ancestor_ids) for item in value]

    def _consume_bytes(self, byte_count: int) -> None:
        self._remaining_bytes -= byte_count
        if self._remaining_bytes < 0:
            raise OverflowError
