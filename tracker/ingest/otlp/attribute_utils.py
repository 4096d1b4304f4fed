"""Helpers for the structured data that instrumentors encode in flat attributes, as JSON strings or indexed keys."""

from collections import defaultdict
from typing import Any

import pydantic_core

from tracker.ingest.otlp.records import Attributes

_JSON_PREFIXES = ("{", "[", '"')
_MAX_DURATION = 10**9


def parse_json_or_keep(value: Any) -> Any:
    """Parse a JSON object, array or string. Return any other value unchanged, including truncated JSON."""
    if not isinstance(value, str) or not value.startswith(_JSON_PREFIXES):
        return value
    try:
        # orjson would round long integer ids, and it parses JSON that is too deeply nested for it to serialize.
        return pydantic_core.from_json(value)
    except ValueError:
        return value


def get_path(value: Any, *path: str | int) -> Any:
    """Return the nested value at a path of keys and indexes, or None if the path does not exist."""
    try:
        for key in path:
            value = value[key]
    except LookupError, TypeError:
        return None
    return value


def pop_indexed_attributes(attributes: Attributes, prefix: str) -> list[Attributes]:
    """Remove keys such as `prefix.0.role`, and return them in index order as a list such as `[{"role": ...}]`."""
    items: defaultdict[str, Attributes] = defaultdict(dict)
    for key in [key for key in attributes if key.startswith(prefix)]:
        index, _, subkey = key[len(prefix) :].partition(".")
        if index.isdigit():
            items[index][subkey] = attributes.pop(key)
    return [items[index] for index in sorted(items, key=lambda index: (len(index), index))]


def scale_duration(duration: Any, factor: int) -> int:
    """Convert a duration to a unit that is `factor` times smaller. Return 0 if it is not a plausible duration."""
    if isinstance(duration, int | float) and 0 < duration < _MAX_DURATION:
        return round(duration * factor)
    return 0
