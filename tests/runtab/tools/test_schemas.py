import enum
import functools
import json
import types
from datetime import date
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from anthropic import transform_schema
from anthropic.types import ToolParam
from google.genai.types import Tool as GeminiTool
from openai.lib._pydantic import _ensure_strict_json_schema
from openai.types.chat import ChatCompletionFunctionToolParam
from openai.types.responses import FunctionToolParam
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from runtab.tools import ExecutionContext, Tool, collect_tools, tool


@tool
def search(query: Annotated[str, "What to look for"], max_results: int = 10) -> str:
    """Search the web."""
    return f"{query} {max_results}"


class Seat(enum.Enum):
    AISLE = "aisle"
    WINDOW = "window"


class Cash(BaseModel):
    kind: Literal["cash"]
    change: int = 0


class Card(BaseModel):
    kind: Literal["card"]
    change: int | None = 5


class Leg(BaseModel):
    model_config = ConfigDict(strict=True)
    day: date
    seat: Seat = Field(Seat.AISLE, description="Where to select_seat")


class Trip(BaseModel):
    """A trip to book."""

    city: str = Field(description="The destination", min_length=2)
    legs: list[Leg] = Field(default_factory=list)
    people: int = Field(1, ge=1)
    pay: Annotated[Cash | Card, Field(discriminator="kind")] | None = None


def book(trip: Trip):
    return repr(trip)


def test_schema_is_built_from_name_docstring_and_type_hints():
    assert collect_tools(search).schemas("anthropic") == [
        {
            "name": "search",
            "description": "Search the web.",
            "input_schema": {
                "type": "object",
                "properties": {
                    "query": {"type": "string", "description": "What to look for"},
                    "max_results": {"type": "integer", "default": 10},
                },
                "required": ["query"],
                "additionalProperties": False,
            },
        }
    ]


def test_single_model_parameter_is_whole_schema():
    tools = collect_tools(book)
    assert tools["book"].description == "A trip to book."
    assert tools["book"].parameters["properties"]["city"]["description"] == "The destination"
    outcome = tools.call("book", {"city": "Oslo", "legs": [{"day": "2027-03-01"}]})
    assert outcome.text == repr(Trip(city="Oslo", legs=[Leg(day=date(2027, 3, 1))]))
    assert "town: no such argument" in tools.call("book", {"city": "Oslo", "town": "Oslo"}).text


def test_recursive_model_has_object_schema_at_root():
    class Node(BaseModel):
        children: list[Node] = []

    def count(node: Node):
        return 1 + sum(map(count, node.children))

    tools = collect_tools(count)
    assert tools.schemas("openai", strict=True)[0]["function"]["parameters"]["type"] == "object"
    assert tools.call("count", {"children": [{"children": None}, {}]}).value == 3


def test_every_parameter_kind_and_name_is_supported():
    sentinel = object()

    def echo_arguments(
        _id: int, /, json: str, *, model_config: int = Field(3, gt=0, description="How tools"), o=sentinel, **extra
    ):
        return [_id, json, model_config, o is sentinel, extra]

    tools = collect_tools(echo_arguments)
    assert list(tools["echo_arguments"].parameters["properties"]) == ["_id", "json", "model_config", "o"]
    assert tools["echo_arguments"].parameters["properties"]["model_config"]["description"] == "How tools"
    assert tools.call("echo_arguments", {"_id": "7", "json": "x", "z": 1}).value == [7, "x", 3, True, {"z": 1}]
    assert tools.call("echo_arguments", {"_id": 7, "json": "x", "model_config": 0}).error_type == "InvalidArguments"


def test_undefined_return_annotation_does_not_affect_schema():
    def select_seat(context: ExecutionContext, seat: Seat) -> Missing:  # noqa: F821
        return seat.name

    assert collect_tools(select_seat).call("select_seat", {"seat": "window"}).text == "WINDOW"


def test_partial_keywords_are_hidden_from_model():
    def fetch(url: str, credential: str):
        """Fetch a page."""
        return credential

    tools = collect_tools(functools.partial(fetch, credential="hunter2"))
    assert "hunter2" not in json.dumps(tools.schemas("openai"))
    assert tools["fetch"].description == "Fetch a page."
    assert tools.call("fetch", {"url": "u"}).text == "hunter2"
    assert tools.call("fetch", {"url": "u", "credential": "mine"}).failed


def test_hint_without_json_schema_raises_error_with_tool_name():
    def run(connection: types.ModuleType): ...

    with pytest.raises(TypeError, match="'run' give no JSON Schema"):
        collect_tools(run).schemas("openai")


def test_tool_with_explicit_schema_validates_arguments(fake_tracker):
    schema = {"properties": {"a-b": {"type": "integer", "minimum": 1}, "c": {"type": "string"}}, "required": ["a-b"]}
    tools = collect_tools(Tool("raw", "Return the arguments.", schema, lambda **arguments: arguments, cost_usd="0.01"))
    assert tools.schemas("anthropic")[0]["input_schema"] == {"type": "object", **schema}
    assert tools.call("raw", {"a-b": 2, "c": None}).value == {"a-b": 2}
    assert "a-b: 0 is less than the minimum of 1" in tools.call("raw", {"a-b": 0}).text
    assert "d: no such argument" in tools.call("raw", {"a-b": 1, "d": 1}).text
    assert [step.get("call") for step in fake_tracker.get_steps()] == [{"cost_usd": "0.01"}, None, None]


@pytest.mark.parametrize("schema", [{"type": "array"}, {"properties": {"a": {"type": "text"}}}])
def test_invalid_explicit_schema_is_rejected_at_construction(schema):
    with pytest.raises(ValueError, match="schema of the tool 'raw'"):
        Tool("raw", "", schema, print)


def test_remote_schema_reference_is_not_fetched(unattached_fake_tracker):
    schema = {"properties": {"a": {"$ref": f"{unattached_fake_tracker.url}/schema"}}}
    assert collect_tools(Tool("raw", "", schema, lambda a: a)).call("raw", {"a": 1}).failed
    assert unattached_fake_tracker.requests == []


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("provider", "param_type"),
    [("openai", ChatCompletionFunctionToolParam), ("openai-responses", FunctionToolParam), ("anthropic", ToolParam)],
)
def test_schemas_match_client_library_types(provider, param_type, strict):
    schemas = collect_tools(search, book).schemas(provider, strict=strict)
    assert TypeAdapter(list[param_type]).validate_python(schemas) == schemas
    assert [definition.get("function", definition).get("strict", False) for definition in schemas] == [strict, strict]


def test_gemini_schemas_match_client_library_type():
    tools = collect_tools(search, book)
    [gemini_tool] = map(GeminiTool.model_validate, tools.schemas("gemini"))
    declarations = gemini_tool.function_declarations
    assert [declaration.name for declaration in declarations] == ["search", "book"]
    assert [declaration.parameters_json_schema["required"] for declaration in declarations] == [["query"], ["city"]]
    assert collect_tools().schemas("gemini") == []


def test_strict_schemas_are_unchanged_by_client_library_transforms():
    tools = collect_tools(search, book)
    for definition in tools.schemas("openai-responses", strict=True):
        schema_copy = json.loads(json.dumps(definition["parameters"]))
        assert _ensure_strict_json_schema(schema_copy, path=(), root=schema_copy) == definition["parameters"]
    trip = tools.schemas("anthropic", strict=True)[1]["input_schema"]
    assert transform_schema(trip)["properties"] == trip["properties"]
    assert trip["required"] == ["city"]
    assert trip["properties"]["people"]["description"] == "(default: 1, minimum: 1)"


def test_strict_null_omits_property_unless_it_is_nullable():
    tools = collect_tools(book)
    schema = tools.schemas("openai-responses", strict=True)[0]["parameters"]
    for kind, payment in (("cash", Cash(kind="cash")), ("card", Card(kind="card", change=None))):
        legs = [{"day": "2027-03-01", "seat": None}]
        arguments = {"city": "Oslo", "legs": legs, "people": None, "pay": {"kind": kind, "change": None}}
        jsonschema.validate(arguments, schema)
        assert tools.call("book", arguments).text == repr(
            Trip(city="Oslo", legs=[Leg(day=date(2027, 3, 1))], pay=payment)
        )


@pytest.mark.parametrize("hint", [dict[str, int], dict, Any, list])
def test_strict_mode_error_names_free_form_argument(hint):
    def save(data: hint): ...

    with pytest.raises(ValueError, match=r"save\.data"):
        collect_tools(save).schemas("openai", strict=True)


def test_mutating_returned_schema_does_not_change_tool():
    tools = collect_tools(search)
    tools.schemas("anthropic")[0]["input_schema"]["properties"].clear()
    assert tools.call("search", {"query": "a"}).text == "a 10"
