"""Converts a JSON Schema to the subset that a provider enforces in strict mode, and converts arguments back."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

type Schema = dict[str, Any]

_UNIVERSAL_KEYWORDS = frozenset({"type", "enum", "const", "description", "$ref", "required"})
_SUPPORTED_FORMATS = frozenset({"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"})
_IGNORED_KEYWORDS = frozenset({"title", "discriminator", "$schema", "additionalProperties"})
_TYPE_KEYWORDS = frozenset({"type", "enum", "const", "$ref", "anyOf"})
_SCHEMA_MAP_KEYWORDS = frozenset({"$defs", "definitions", "properties"})
# Matches escapes and character classes too, since a parenthesis in those opens no group.
_REGEX_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|(?P<lookaround>\(\?<?[=!])", re.DOTALL)


class StrictDialect(NamedTuple):
    """The rules of one provider's strict mode."""

    keywords: frozenset[str] = frozenset()  # the constraints that the provider enforces
    requires_all_properties: bool = False  # if so, an optional property becomes required and nullable
    allows_recursion: bool = False


def build_strict_schema(schema: Any, dialect: StrictDialect, path: str, root: Schema | None = None) -> Schema:
    """Return the strict form of `schema`. `path` names it in error messages, and `root` resolves its references.

    A constraint that the provider cannot enforce moves to the description. Dispatch still validates it.
    """
    is_root = root is None
    root = root or schema
    remaining = _normalize_schema(schema)
    if is_root and "anyOf" in remaining:
        raise ValueError(f"Strict mode allows no oneOf or anyOf at the top level, and {path} has one.")
    if "$ref" in remaining:
        _validate_reference(remaining["$ref"], dialect, path, root)
    if "pattern" in dialect.keywords and _has_lookaround(remaining.get("pattern", "")):
        raise ValueError(f"Strict mode allows no lookaround in a pattern, and {path} has {remaining['pattern']!r}.")

    is_object = "object" in _get_types(remaining)
    allows_extra = remaining.get("additionalProperties", not is_root) is not False or "patternProperties" in remaining
    if _TYPE_KEYWORDS.isdisjoint(remaining) or (is_object and allows_extra and not remaining.get("properties")):
        raise ValueError(f"Strict mode needs a fixed type with named fields, and {path} has none.")

    result = {key: remaining.pop(key) for key in list(remaining) if key in _UNIVERSAL_KEYWORDS | dialect.keywords}
    if remaining.get("format") in _SUPPORTED_FORMATS:
        result["format"] = remaining.pop("format")
    if "array" in _get_types(result):
        result["items"] = build_strict_schema(remaining.pop("items", None), dialect, f"{path}[]", root)
    if "anyOf" in remaining:
        result["anyOf"] = [build_strict_schema(variant, dialect, path, root) for variant in remaining.pop("anyOf")]
    for key in [key for key in remaining if key in _SCHEMA_MAP_KEYWORDS]:
        result[key] = {
            name: build_strict_schema(subschema, dialect, f"{path}.{name}", root)
            for name, subschema in remaining.pop(key).items()
        }
    if is_object:
        _close_object_schema(result, dialect, root)

    constraints = [f"{key}: {json.dumps(value)}" for key, value in remaining.items() if key not in _IGNORED_KEYWORDS]
    if constraints:
        result["description"] = f"{result.get('description', '')} ({', '.join(constraints)})".lstrip()
    if "$ref" in result and len(result) > 1:  # strict mode allows no keyword next to `$ref`
        result["anyOf"] = [{"$ref": result.pop("$ref")}]
    return result


def remove_unset_nulls(value: Any, schema: Any, root: Schema) -> Any:
    """Remove each null for an optional, non-nullable property. In strict mode, a model sends one to omit a property."""
    if isinstance(value, list):
        item_schema = next((variant["items"] for variant in _get_variants(schema, root) if "items" in variant), None)
        return [remove_unset_nulls(item, item_schema, root) for item in value] if item_schema else value
    if not isinstance(value, dict):
        return value
    object_schema = next((variant for variant in _get_variants(schema, root) if _matches_variant(value, variant)), None)
    if not object_schema:
        return value
    properties = object_schema["properties"]
    required_names = object_schema.get("required", ())
    return {
        name: remove_unset_nulls(item, properties.get(name), root)
        for name, item in value.items()
        if item is not None or name in required_names or _allows_null(properties.get(name), root)
    }


def resolve_reference(schema: Schema, root: Schema) -> Schema:
    """Return the definition in `root` that the `$ref` of `schema` points to, or else `schema` itself."""
    section, _, name = schema.get("$ref", "").removeprefix("#/").partition("/")
    definition = root.get(section, {}).get(name) if name else None
    return definition if isinstance(definition, dict) else schema


def _validate_reference(reference: str, dialect: StrictDialect, path: str, root: Schema) -> None:
    """Raise ValueError if `reference` is external, or leads back to itself in a `dialect` without recursion."""
    if not reference.startswith("#"):
        raise ValueError(f"Strict mode allows no external $ref, and {path} refers to {reference!r}.")
    if dialect.allows_recursion:
        return
    pending = [reference]
    visited: set[str] = set()
    while pending:
        current = pending.pop()
        target = root if current == "#" else resolve_reference({"$ref": current}, root)
        references = set(_iter_references(target)) if target != {"$ref": current} else set()
        if reference in references:
            raise ValueError(f"This provider's strict mode allows no recursion, and {path} recurses via {reference}.")
        pending += references - visited
        visited |= references


def _iter_references(value: Any) -> Iterator[str]:
    """Yield every `$ref` in a schema, other than those in its definitions."""
    if isinstance(value, list):
        for item in value:
            yield from _iter_references(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key == "$ref" and isinstance(item, str):
                yield item
            elif key not in ("$defs", "definitions"):
                yield from _iter_references(item)


def _has_lookaround(pattern: str) -> bool:
    return any(match["lookaround"] for match in _REGEX_TOKEN.finditer(pattern))


def _normalize_schema(schema: Any) -> Schema:
    """Return a shallow copy of `schema`, with unsupported keywords rewritten to their nearest supported form."""
    result = dict(schema) if isinstance(schema, dict) else {}
    if len(result.get("allOf", ())) == 1:
        [subschema] = result.pop("allOf")
        result = {**subschema, **result}
    if "oneOf" in result:
        result["anyOf"] = result.pop("oneOf")
    if "default" in result and result["default"] is None:
        del result["default"]
    if "prefixItems" in result and "items" not in result:
        result["items"] = {"anyOf": result["prefixItems"]}
    return result


def _close_object_schema(schema: Schema, dialect: StrictDialect, root: Schema) -> None:
    """Forbid additional properties in `schema`, and require every property if `dialect` does."""
    properties = schema.setdefault("properties", {})
    required_names = schema.get("required", [])
    schema["additionalProperties"] = False
    schema["required"] = list(properties if dialect.requires_all_properties else required_names)
    if not dialect.requires_all_properties:
        return
    for name, subschema in properties.items():
        if name not in required_names and not _allows_null(subschema, root):
            description = {"description": subschema.pop("description")} if "description" in subschema else {}
            properties[name] = {"anyOf": [*subschema.get("anyOf", [subschema]), {"type": "null"}], **description}


def _get_variants(schema: Any, root: Schema) -> list[Schema]:
    """Flatten a union to its variants, with references resolved. Any other schema is its own only variant."""
    schema = resolve_reference(schema, root) if isinstance(schema, dict) else {}
    variants = schema.get("anyOf") or schema.get("oneOf")
    if not variants or "properties" in schema:
        return [schema]
    return [leaf for variant in variants for leaf in _get_variants(variant, root)]


def _matches_variant(value: dict[str, Any], variant: Schema) -> bool:
    """Return whether `variant` allows the keys of `value`, and agrees with it on every `const` discriminator."""
    properties = variant.get("properties")
    if not properties or not (variant.get("additionalProperties") or value.keys() <= properties.keys()):
        return False
    return all(
        value[name] == subschema["const"]
        for name, subschema in properties.items()
        if isinstance(subschema, dict) and "const" in subschema and value.get(name) is not None
    )


def _allows_null(schema: Any, root: Schema) -> bool:
    return any(
        "null" in (_get_types(variant) or ["null"]) and None in variant.get("enum", [variant.get("const")])
        for variant in _get_variants(schema, root)
    )


def _get_types(schema: Schema) -> list[str]:
    types = schema.get("type", [])
    return [types] if isinstance(types, str) else types
