"""`@tool` and `@agent` on functions whose annotations cannot be evaluated at decoration."""

import inspect
from typing import TYPE_CHECKING, Annotated, get_type_hints

import pytest
from pydantic import BaseModel, Field

import runtab
from runtab.tools import collect_tools, tool

if TYPE_CHECKING:
    from decimal import Decimal

    import pydantic_ai
    from pydantic_ai import RunContext

    from runtab import ExecutionContext


@pytest.mark.parametrize("decorator", [runtab.tool, runtab.agent])
def test_function_annotated_with_type_checking_import_is_recorded(fake_tracker, decorator):
    @decorator
    def get_first(amounts: list[Decimal], default: Decimal | None = None) -> Decimal:
        return amounts[0]

    assert get_first([1, 2]) == 1
    assert fake_tracker.get_step()["input"] == {"amounts": [1, 2]}


@pytest.mark.parametrize("decorator", [runtab.tool, runtab.agent])
def test_method_annotated_with_enclosing_class_is_recorded(fake_tracker, decorator):
    class Node:
        @decorator
        def get_parent(self, default: Node | None) -> Node:
            return default or self

    node = Node()
    assert node.get_parent(None) is node
    assert fake_tracker.get_step()["input"] == {"default": None}


@pytest.mark.parametrize("decorator", [runtab.tool, runtab.agent])
def test_framework_context_imported_for_type_checking_is_not_recorded(fake_tracker, decorator):
    @decorator
    def search(first: RunContext[str], second: pydantic_ai.RunContext[Decimal] | None, query: str): ...

    search("credentials", "credentials", "tides")
    assert fake_tracker.get_step()["input"] == {"query": "tides"}


def test_execution_context_imported_for_type_checking_is_injected():
    @tool
    def get_call_id(context: ExecutionContext, order: int) -> Decimal:
        return context.call_id

    tools = collect_tools(get_call_id)
    assert list(inspect.signature(get_call_id).parameters) == ["order"]
    assert list(tools["get_call_id"].parameters["properties"]) == ["order"]
    assert tools.call("get_call_id", {"order": 7}, "call_1").text == "call_1"


def test_schema_resolves_enclosing_class():
    class Point(BaseModel):
        x: int

        @tool
        def add_points(self, points: list[Point], extra: Annotated[Point | None, Field(description="Last")]) -> Point:
            return Point(x=sum(point.x for point in [self, *points, extra]))

        @tool
        def subtract_point(self, context: ExecutionContext, other: Point) -> Point:
            return Point(x=self.x - other.x)

    point = Point(x=10)
    tools = collect_tools(point.add_points, point.subtract_point)
    assert tools["add_points"].parameters["properties"]["extra"]["description"] == "Last"
    assert tools.call("add_points", {"points": [{"x": 2}], "extra": {"x": 3}}).value == {"x": 15}
    assert tools.call("subtract_point", {"x": 4}).value == {"x": 6}
    assert get_type_hints(Point.subtract_point) == {"other": Point, "return": Point}


def test_schema_resolves_class_defined_after_tool():
    @tool
    def get_city(context: ExecutionContext, trip: Trip | None, stops: list[Trip]):
        return [trip.city, stops[0].city]

    class Trip(BaseModel):
        city: str

    arguments = {"trip": {"city": "Oslo"}, "stops": [{"city": "Bergen"}]}
    assert collect_tools(get_city).call("get_city", arguments).value == ["Oslo", "Bergen"]


def test_schema_resolves_string_annotations():
    @tool
    def get_call_id(context: "ExecutionContext", count: "Annotated[int, 'A count']"):  # noqa: UP037
        return [context.call_id, count]

    assert collect_tools(get_call_id).call("get_call_id", {"count": "2"}, "call_1").value == ["call_1", 2]


def test_schema_error_names_type_that_is_undefined_at_run_time():
    @tool
    def pay(amount: Decimal): ...

    with pytest.raises(TypeError, match="'pay' give no JSON Schema: name 'Decimal' is not defined"):
        collect_tools(pay).schemas("openai")
