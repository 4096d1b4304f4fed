"""Measures each tool definition of a request, in any provider's format."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from runtab.core.names import normalize_name
from runtab.core.providers.json_utils import JsonObject, dump_json, parse_json
from runtab.core.providers.request import BYTES_PER_TOKEN

TOOL_SIZES_ATTRIBUTE = "tool_sizes"  # the step attribute that holds a result of `measure_tool_definitions`

_WRAPPER_KEYS = ("function", "custom", "toolSpec", "functionDeclarations", "function_declarations")


@lru_cache(maxsize=32)
def measure_tool_definitions(tools_json: bytes) -> list[JsonObject]:
    """Return the `name` and estimated `tokens` of each tool in the JSON array `tools_json`. Do not mutate the result.

    Tools that the provider runs, or loads only on demand, are omitted. The names are not used as keys, because
    masking would replace the count of a tool such as `reset_password`.
    """
    tools = _find_tools(parse_json(tools_json))
    return [{"name": normalize_name(tool["name"]), "tokens": len(dump_json(tool)) // BYTES_PER_TOKEN} for tool in tools]


def _find_tools(value: Any) -> Iterator[JsonObject]:
    if isinstance(value, list):
        for item in value:
            yield from _find_tools(parse_json(item) if isinstance(item, str) else item)
    elif isinstance(value, dict) and value.get("type") in (None, "function", "custom"):
        if not isinstance(value.get("name"), str):
            yield from _find_tools([value[key] for key in _WRAPPER_KEYS if key in value])
        elif not value.get("defer_loading"):
            yield value
