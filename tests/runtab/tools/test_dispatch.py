import asyncio
import functools
import itertools
import json
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcp.types import CallToolResult, TextContent

import runtab
from runtab.tools import ExecutionContext, Tool, collect_tools, failed, tool
from runtab.tracing.step import Step
from tests.support.services import wait_until

BARRIER_TIMEOUT_S = 30


def build_reply(*calls):
    return [
        {"id": f"call_{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]


@pytest.fixture(params=["sync", "async"])
def dispatch(request):
    """A function that dispatches (name, arguments) pairs, and returns the text of outcome result."""

    def dispatch_calls(tools, *calls):
        reply = build_reply(*calls)
        results = tools.dispatch(reply) if request.param == "sync" else asyncio.run(tools.dispatch_async(reply))
        assert [result["tool_call_id"] for result in results] == [call["id"] for call in reply]
        return [result["content"] for result in results]

    return dispatch_calls


@tool
def divide(a: int, b: int = 1):
    return a / b


@tool
def return_failure():
    return failed("No such city.")


@tool
async def return_mcp_error():
    return CallToolResult(content=[TextContent(text="Denied.")], is_error=True)


@pytest.mark.parametrize(
    ("name", "arguments", "error_type", "expected_text"),
    [
        (
            "multiply",
            "{}",
            "UnknownTool",
            "no tool named 'multiply'.\nUse one of: divide, return_failure, return_mcp_error.",
        ),
        ("divide", '{"a": ', "InvalidJSON", "Call divide again"),
        ("divide", '{"a": NaN}', "InvalidJSON", "not valid JSON"),
        ("divide", "[" * 5000, "InvalidJSON", "not valid JSON"),
        ("divide", "[1]", "InvalidArguments", "must be a JSON object"),
        ("divide", "", "InvalidArguments", "a: Field required"),
        ("divide", '{"a": "one"}', "InvalidArguments", "a: Input should be a valid integer"),
        ("divide", '{"a": 1, "c": 2}', "InvalidArguments", "c: no such argument"),
        ("divide", '{"a": 1, "b": 0}', "ZeroDivisionError", "division by zero\nTry different arguments"),
        ("return_failure", "{}", "ToolFailed", "No such city."),
        ("return_mcp_error", "{}", "FlaggedResult", "Denied."),
    ],
    ids=lambda value: value[:20],
)
def test_failure_is_reported_to_model_and_recorded_once(
    fake_tracker, dispatch, name, arguments, error_type, expected_text
):
    [text] = dispatch(collect_tools(divide, return_failure, return_mcp_error), (name, arguments))
    assert text.startswith("Error: ")
    assert expected_text in text
    step = fake_tracker.get_step()
    assert step["status"] == "error"
    assert step["error_type"] == error_type


def test_unknown_tool_names_are_recorded_under_one_name(fake_tracker):
    collect_tools(divide).dispatch(build_reply(*((f"unknown_{number}", "{}") for number in range(30))))
    assert {step["name"] for step in fake_tracker.get_steps()} == {"(unknown)"}
    assert fake_tracker.get_steps()[7]["input"]["name"] == "unknown_7"


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(exclude_categories=())),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["a", "b", "\ud800", "\0"]), inner),
    max_leaves=8,
)


@given(name=st.sampled_from(["divide", "\ud800\0", ""]), arguments=JSON_VALUES | JSON_VALUES.map(json.dumps))
def test_arbitrary_request_gets_encodable_result(name, arguments):
    [result] = collect_tools(divide).dispatch(build_reply((name, arguments)))
    assert result["content"].encode()


def test_every_function_kind_is_recorded_as_child_of_run(fake_tracker, dispatch):
    async def echo_async(n: int):
        return n

    def generate_range(n: int):
        yield from range(n)

    async def generate_async(n: int):
        yield n

    tools = collect_tools(
        divide, echo_async, generate_range, generate_async, Tool("relay", "", {}, lambda **kwargs: echo_async(**kwargs))
    )
    with runtab.run("bot"):
        texts = dispatch(
            tools,
            ("divide", '{"a": 2}'),
            *((name, '{"n": 2}') for name in ("echo_async", "generate_range", "generate_async", "relay")),
        )
    assert texts == ["2.0", "2", "[0, 1]", "[2]", "2"]
    steps = fake_tracker.get_steps("tool")
    assert [step["status"] for step in steps] == ["ok"] * 5
    assert {step["parent_id"] for step in steps} == {fake_tracker.get_step("agent")["id"]}


async def test_async_dispatch_runs_async_tools_on_caller_event_loop():
    loops = []

    async def record_loop():
        loops.append(asyncio.get_running_loop())

    tools = collect_tools(record_loop, Tool("relay", "", {}, lambda: record_loop()))
    await tools.dispatch_async(build_reply(("record_loop", ""), ("relay", "")))
    assert loops == [asyncio.get_running_loop()] * 2


async def test_sync_dispatch_runs_async_tool_while_event_loop_is_running():
    async def get_one():
        return 1

    outcome = collect_tools(get_one).call("get_one")
    assert not outcome.failed
    assert outcome.value == 1


def test_parallel_calls_respect_max_parallel_and_keep_request_order(dispatch):
    barrier = threading.Barrier(3, timeout=BARRIER_TIMEOUT_S)
    running = set()
    running_counts = []

    def wait_at_barrier(n: int):
        running.add(n)
        barrier.wait()
        running_counts.append(len(running))
        running.remove(n)
        return n

    texts = dispatch(
        collect_tools(wait_at_barrier, max_parallel=3), *(("wait_at_barrier", f'{{"n": {n}}}') for n in range(9))
    )
    assert texts == list("012345678")
    assert max(running_counts) == 3


def test_serial_calls_run_on_caller_thread():
    tools = collect_tools(tool(lambda: threading.get_ident(), name="thread"), max_parallel=1)
    results = tools.dispatch(build_reply(("thread", ""), ("thread", "")))
    assert [int(result["content"]) for result in results] == [threading.get_ident()] * 2


def test_timed_out_call_is_recorded_once_and_does_not_block_next_call(fake_tracker, dispatch):
    @tool(timeout_s=0.05)
    def wait_for_cancellation(context: ExecutionContext):
        wait_until(context.is_cancelled)

    timed_out_text, next_text = dispatch(
        collect_tools(wait_for_cancellation, divide, max_parallel=1),
        ("wait_for_cancellation", ""),
        ("divide", '{"a": 1}'),
    )
    assert "did not finish within 0.05 s" in timed_out_text
    assert next_text == "1.0"
    wait_until(lambda: "runtab-tool" not in {thread.name for thread in threading.enumerate()})
    assert [step.get("error_type") for step in fake_tracker.get_steps()] == ["ToolTimeout", None]


def test_timeout_stops_coroutines_and_infinite_generators(fake_tracker, dispatch):
    ended = []

    async def wait_forever():
        try:
            await asyncio.Event().wait()
        finally:
            ended.append("wait_forever")

    def yield_forever():
        try:
            yield from itertools.repeat(None)
        finally:
            ended.append("yield_forever")

    async def yield_forever_async():
        try:
            while True:
                yield
        finally:
            ended.append("yield_forever_async")

    dispatch(
        collect_tools(wait_forever, yield_forever, yield_forever_async, timeout_s=0.5),
        ("wait_forever", ""),
        ("yield_forever", ""),
        ("yield_forever_async", ""),
    )
    wait_until(lambda: len(ended) == 3)
    assert [step["error_type"] for step in fake_tracker.get_steps()] == ["ToolTimeout"] * 3


def test_budget_wait_does_not_count_toward_timeout(monkeypatch, dispatch):
    admit = Step.admit

    def admit_after_delay(*args):
        time.sleep(1)
        return admit(*args)

    monkeypatch.setattr(Step, "admit", admit_after_delay)
    assert dispatch(collect_tools(tool(divide, cost_usd=1, timeout_s=0.7)), ("divide", '{"a": 1}')) == ["1.0"]


def test_hung_tool_does_not_block_process_exit(unattached_fake_tracker):
    process = unattached_fake_tracker.run_script("""
        import threading
        from runtab.tools import collect_tools

        def wait_forever():
            threading.Event().wait()

        print(collect_tools(wait_forever, timeout_s=0.05).call("wait_forever").error_type)
    """)
    assert process.stdout == "ToolTimeout\n"
    assert process.stderr == ""


def test_budget_exceeded_is_raised_after_running_calls_finish(fake_tracker, dispatch):
    tools = collect_tools(tool(divide, cost_usd="0.1"))
    with pytest.raises(runtab.BudgetExceeded), runtab.run("bot", budget_usd="0.2"):
        dispatch(tools, *[("divide", '{"a": 1}')] * 3)
    assert sorted(step["status"] for step in fake_tracker.get_steps("tool")) == ["ok", "ok", "stopped"]


def test_budget_exceeded_is_unwrapped_from_exception_group(dispatch):
    async def exceed_budget():
        raise runtab.BudgetExceeded("Over.")

    async def fan_out():
        async with asyncio.TaskGroup() as group:
            group.create_task(exceed_budget())

    with pytest.raises(runtab.BudgetExceeded, match="Over"):
        dispatch(collect_tools(fan_out), ("fan_out", ""))


def test_invalid_calls_count_toward_max_steps(dispatch):
    with runtab.run("bot", max_steps=2):
        dispatch(collect_tools(divide), ("nothing", ""), ("divide", "{"))
        with pytest.raises(runtab.BudgetExceeded):
            dispatch(collect_tools(divide), ("nothing", ""))


async def test_cancelling_dispatch_cancels_running_calls(fake_tracker):
    started = []
    cancelled = []

    async def wait_forever():
        started.append("wait_forever")
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append("wait_forever")

    def block_until_cancelled(context: ExecutionContext):
        started.append("block_until_cancelled")
        wait_until(context.is_cancelled)
        cancelled.append("block_until_cancelled")

    task = asyncio.create_task(
        collect_tools(wait_forever, block_until_cancelled).dispatch_async(
            build_reply(("wait_forever", ""), ("block_until_cancelled", ""))
        )
    )
    await asyncio.to_thread(wait_until, lambda: len(started) == 2)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert "wait_forever" in cancelled
    wait_until(lambda: len(cancelled) == 2)
    assert [step["status"] for step in fake_tracker.get_steps()] == ["cancelled", "cancelled"]


def test_dispatch_calls_decorators_around_tool(fake_tracker, dispatch):
    attempts = iter([OSError("flaky"), None])

    def authorize_and_retry(function):
        @functools.wraps(function)
        def call(user):
            if user != "owner":
                raise PermissionError(user)
            try:
                return function(user)
            except OSError:
                return function(user)

        return call

    @authorize_and_retry
    @tool
    def delete_data(user: str):
        if error := next(attempts):
            raise error
        return "deleted"

    texts = dispatch(
        collect_tools(delete_data, max_parallel=1),
        ("delete_data", '{"user": "guest"}'),
        ("delete_data", '{"user": "owner"}'),
    )
    assert "PermissionError: guest" in texts[0]
    assert texts[1] == "deleted"
    assert [step.get("error_type") for step in fake_tracker.get_steps()] == ["PermissionError", "OSError", None]


def test_recursive_tool_records_every_call(fake_tracker, dispatch):
    @tool
    def count_down(n: int):
        return n and count_down(n - 1)

    assert dispatch(collect_tools(count_down), ("count_down", '{"n": 2}')) == ["0"]
    assert [step["input"]["n"] for step in fake_tracker.get_steps()] == [0, 1, 2]
