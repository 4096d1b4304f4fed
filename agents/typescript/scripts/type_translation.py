"""Translates the JSON Schema of the native protocol to TypeScript types."""

import json
from collections.abc import Iterable
from typing import Any

from pydantic import TypeAdapter

_PRIMITIVES = {"boolean": "boolean", "integer": "number", "null": "null", "number": "number", "string": "string"}


def translate_types(root_types: Iterable[type]) -> str:
    """Return an interface for each of the TypedDicts in `root_types`, and for each that they refer to."""
    _, schema = TypeAdapter.json_schemas([(root, "validation", TypeAdapter(root)) for root in root_types])
    return "\n".join(_translate_interface(name, definition) for name, definition in sorted(schema["$defs"].items()))


def _translate_interface(name: str, definition: dict[str, Any]) -> str:
    required_names = definition.get("required", ())
    fields = "".join(
        f"  {field}{'' if field in required_names else '?'}: {_translate_schema(schema)};\n"
        for field, schema in definition["properties"].items()
    )
    return f"export interface {name} {{\n{fields}}}\n"


def _translate_schema(schema: Any) -> str:
    match schema:
        case {"$ref": str(reference)}:
            return reference.rpartition("/")[2]
        case {"enum": list(values)}:
            return " | ".join(map(json.dumps, values))
        case {"anyOf": list(alternatives)}:
            return " | ".join(dict.fromkeys(map(_translate_schema, alternatives)))
        case {"type": "array", "items": items}:
            return f"Array<{_translate_schema(items)}>"
        case {"type": "object"}:
            return f"Record<string, {_translate_schema(schema.get('additionalProperties'))}>"
        case {"type": str(name)}:
            return _PRIMITIVES[name]
    return "unknown"
