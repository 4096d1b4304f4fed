"""Which tool calls are replayed, and what their callers receive."""

import asyncio
import enum
import itertools
import threading
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID

import mcp
import openai
import pydantic_ai
import pytest
from mcp.server import MCPServer
from pydantic import BaseModel, Field, SecretStr

import agents
import runtab
from runtab.testing import Reply, ToolCall
from tests.support.checkpoints import run_two_attempts, run_unfinished_attempt


class Color(enum.StrEnum):
    RED = "red"


class Point(NamedTuple):
    x: int
    y: Any


@dataclass(frozen=True, slots=True)
class Order:
    total: Decimal
    note: Any = None


class Page[Item](BaseModel):
    items: list[Item] = Field(alias="Items")
    cursor: Any = None


def test_result_comes_back_with_its_type():
    class Local(BaseModel):
        value: int

    values = [
        None,
        "lone \ud800 surrogate",
        [2**70, 1.0, float("inf"), True, b"\xff"],
        {"dict": {1: (2, {3}), (4,): frozenset()}, "tuple": []},
        [Color.RED, UUID(int=1), Path("a"), datetime(2027, 1, 1, tzinfo=UTC), OrderedDict(b=1, a=2)],
        [OrderedDict(a=Color.RED), deque([(1, Color.RED)], maxlen=3), defaultdict(set, a={1})],
        Point(1, Order(Decimal("1.50"), note=Point(2, ()))),
        Page[Order](Items=[Order(Decimal(1))], cursor=Local(value=1)),
        Page(Items=[]),
    ]
    calls = []

    @runtab.tool
    def get_value(index):
        calls.append(index)
        return values[index]

    _, replayed_values = run_two_attempts(lambda: [get_value(index) for index in range(len(values))])
    assert len(calls) == len(values)
    assert replayed_values == values
    assert repr(replayed_values) == repr(values)
    assert replayed_values[-1].model_fields_set == {"items"}


@pytest.mark.parametrize(
    ("argument", "result"), [(1, threading.Lock()), (1, SecretStr("s")), (1, iter([1])), (threading.Lock(), 1)]
)
def test_call_that_cannot_be_stored_runs_again_with_one_warning_and_the_same_key(argument, result, caplog):
    keys = []

    @runtab.tool
    def get_value(value, context: runtab.ExecutionContext):
        keys.append(context.idempotency_key)
        return result

    for _ in range(2):
        caplog.clear()
        with run_unfinished_attempt():
            assert [get_value(argument), get_value(argument)] == [result, result]
        assert caplog.text.count("of the tool get_value") == 1
    assert keys[:2] == keys[2:]
    assert keys[0] != keys[1]


def test_idempotency_key_depends_on_the_arguments_beside_an_unsupported_one():
    @runtab.tool
    def pay(connection, invoice, context: runtab.ExecutionContext):
        return context.idempotency_key

    with run_unfinished_attempt():
        keys = [pay(threading.Lock(), invoice) for invoice in "ab"]
    with run_unfinished_attempt():
        assert [pay(threading.Lock(), invoice) for invoice in "ba"] == keys[::-1]


def test_tool_that_handled_a_rejection_runs_again():
    search = runtab.tool(lambda: "found", name="search", cost_usd=1)

    @runtab.tool
    def research():
        try:
            return search()
        except runtab.BudgetExceeded:
            return "unavailable"

    for budget_usd, expected_result in (("0.5", "unavailable"), (2, "found")):
        with runtab.run("bot", checkpoint="job-42", budget_usd=budget_usd):
            assert research() == expected_result


def test_replayed_generator_has_its_return_value():
    counter = itertools.count()

    @runtab.tool
    def generate_items():
        yield next(counter)
        return next(counter)

    def delegate_to_tool():
        yield (yield from generate_items())

    assert run_two_attempts(lambda: list(delegate_to_tool())) == [[0, 1]] * 2


def test_every_kind_of_function_is_replayed():
    counter = itertools.count()

    async def get_next():
        return next(counter)

    @runtab.tool
    def generate_items():
        item = [next(counter)]
        yield item
        item.append(1)
        yield item

    @runtab.tool
    async def generate_items_async():
        yield next(counter)

    get_async = runtab.tool(get_next)
    get_coroutine = runtab.tool(lambda: get_next(), name="get_coroutine")

    async def call_tools():
        items = [list(item) for item in generate_items()] + [item async for item in generate_items_async()]
        return [*items, await get_async(), await get_coroutine()]

    assert run_two_attempts(lambda: asyncio.run(call_tools())) == [[[0], [0, 1], 1, 2, 3]] * 2


def test_interrupted_tool_runs_again_with_its_key_and_replays_its_inner_calls():
    counter = itertools.count()
    keys = []
    get_next = runtab.tool(lambda: next(counter), name="get_next")

    @runtab.tool(cost_usd="0.01")
    def refund(context: runtab.ExecutionContext):
        keys.append(context.idempotency_key)
        inner_result = get_next()
        if len(keys) == 2:
            raise KeyboardInterrupt
        return inner_result

    def run_agent():
        with runtab.run("bot", checkpoint="job-42"):
            return [refund(), get_next(), refund()]

    with pytest.raises(KeyboardInterrupt):
        run_agent()
    assert run_agent() == [0, 1, 2]
    assert keys[0] != keys[1] == keys[2]
    assert run_agent() == [3, 4, 5]  # success deleted the checkpoint
    assert len(set(keys)) == 4


def test_retried_call_is_replayed_and_a_failure_that_a_model_saw_is_repeated():
    results = [runtab.failed("Busy."), "first", runtab.failed("Busy."), "second", runtab.failed("Still busy.")]
    search = runtab.tool(lambda query: results.pop(0), name="search")
    think = runtab.tool(lambda: None, name="think")

    with run_unfinished_attempt():
        assert [search("a"), search("a")] == ["Busy.", "first"]
        assert [search("b"), think(), search("b")] == ["Busy.", None, "second"]
    with run_unfinished_attempt():
        assert search("a") == "first"
        assert [search("b"), think(), search("b")] == ["Still busy.", None, "second"]


def run_openai_agent(function):
    agent = agents.Agent(
        name="bot",
        model=agents.OpenAIResponsesModel("gpt-4o", openai.AsyncOpenAI()),
        tools=[agents.function_tool(function)],
    )
    return asyncio.run(agents.Runner.run(agent, "Go", run_config=agents.RunConfig(tracing_disabled=True))).final_output


def run_pydantic_agent(function):
    return asyncio.run(pydantic_ai.Agent("openai:gpt-4o", tools=[function]).run("Go")).output


def call_mcp_tool(function):
    async def call_tool():
        server = MCPServer("tools")
        server.add_tool(function)
        async with mcp.Client(server) as client:
            return (await client.call_tool("get_number", {})).content[0].text

    return asyncio.run(call_tool())


@pytest.mark.parametrize("run_framework", [run_openai_agent, run_pydantic_agent, call_mcp_tool])
def test_tool_of_a_framework_is_replayed_without_a_decorator(run_framework, provider, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    provider.script = lambda request: "".join(request.tool_results) or Reply(tool_calls=[ToolCall("get_number")])
    counter = itertools.count(7)

    def get_number() -> str:
        """Return a number."""
        return str(next(counter))

    assert run_two_attempts(lambda: run_framework(get_number)) == ["7", "7"]
    assert len(provider.calls) <= 2
