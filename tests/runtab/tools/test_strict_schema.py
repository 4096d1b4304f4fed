"""A strict schema that the provider would reject raises an error with the tool's name and the cause."""

import pytest

from runtab.tools import Tool, collect_tools


def build_object(**properties):
    return {"type": "object", "properties": properties}


def build_reference(name):
    return {"$ref": f"#/$defs/{name}"}


def build_pattern_schema(pattern):
    return build_object(codes={"type": "array", "items": {"type": "string", "pattern": pattern}})


TEXT = {"type": "string"}
SELF_RECURSIVE = build_object(child={"$ref": "#"})
MUTUALLY_RECURSIVE = build_object(a=build_reference("A")) | {
    "$defs": {"A": build_object(b={"type": "array", "items": build_reference("B")}), "B": build_reference("A")}
}
SHARED_DEFINITION = build_object(a=build_reference("A"), b=build_reference("B")) | {
    "$defs": {"A": build_object(b=build_reference("B")), "B": build_object(text=TEXT)}
}
VARIANTS = [{"required": ["a"]}, {"required": ["b"]}]


def build_strict_schemas(provider, schema):
    return collect_tools(Tool("find_order", "", schema, lambda **arguments: None)).schemas(provider, strict=True)


@pytest.mark.parametrize(
    ("provider", "schema", "cause"),
    [
        ("anthropic", SELF_RECURSIVE, "recursion"),
        ("anthropic", MUTUALLY_RECURSIVE, "recursion"),
        ("anthropic", build_object(a=TEXT, b=TEXT) | {"oneOf": VARIANTS}, "oneOf"),
        ("anthropic", build_object(a={"$ref": "other.json"}), "external"),
        ("openai", build_object(a=TEXT, b=TEXT) | {"anyOf": VARIANTS}, "anyOf"),
        ("openai", build_pattern_schema(r"^(?!admin)\w+$"), "lookaround"),
        ("openai", build_pattern_schema(r"\\(?=a)"), "lookaround"),
        ("openai-responses", build_pattern_schema(r"[a-z](?<!x)"), "lookaround"),
    ],
)
def test_unsupported_schema_raises_error_with_tool_name_and_cause(provider, schema, cause):
    with pytest.raises(ValueError, match=f"{cause}.*find_order"):
        build_strict_schemas(provider, schema)


@pytest.mark.parametrize(
    ("provider", "schema"),
    [
        ("openai", SELF_RECURSIVE),
        ("openai", build_pattern_schema(r"\(?=[(?!](?:a)")),
        ("anthropic", SHARED_DEFINITION),
        ("anthropic", build_object(a={"oneOf": [TEXT, {"type": "integer"}]})),
        ("anthropic", build_pattern_schema(r"^(?!admin)\w+$")),  # its pattern moves to the description
    ],
)
def test_supported_schema_is_emitted(provider, schema):
    [declaration] = build_strict_schemas(provider, schema)
    assert declaration.get("function", declaration)["strict"] is True
