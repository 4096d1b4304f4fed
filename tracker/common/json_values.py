"""Reads stored or reported JSON, whose shape depends on its sender."""

from typing import Any


def wrap_in_list(value: Any) -> list[Any]:
    """Return a list as it is, None as an empty list, and any other value as a list of one."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
