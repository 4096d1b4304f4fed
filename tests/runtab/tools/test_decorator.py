import asyncio
import functools
import inspect
import pickle
from decimal import Decimal

import pytest
from mcp.types import CallToolResult, TextContent

import runtab
from runtab.tools import failed, tool


@tool
def search(query: str, max_results: int = 10) -> str:
    """Search the web."""
    return query.upper()


@tool
def echo(value):
    return value


def test_call_is_recorded_with_named_arguments_and_result(fake_tracker):
    with runtab.run("bot"):
        assert search("tabs", max_results=3) == "TABS"
    step = fake_tracker.get_step("tool")
    assert step["name"] == "search"
    assert step["status"] == "ok"
    assert step["parent_id"] == fake_tracker.get_step("agent")["id"]
    assert step["input"] == {"query": "tabs", "max_results": 3}
    assert step["output"] == "TABS"


def test_wrapper_preserves_function_metadata():
    assert inspect.isfunction(search)
    assert search.__name__ == "search"
    assert search.__doc__ == "Search the web."
    assert str(inspect.signature(search)) == "(query: str, max_results: int = 10) -> str"
    assert pickle.loads(pickle.dumps(search)) is search
    assert search("no tracker") == "NO TRACKER"


def test_variadic_arguments_are_recorded(fake_tracker):
    tool(lambda first, *rest, **extra_kwargs: None, name="any")(1, 2, 3, extra=4)
    assert fake_tracker.get_step()["input"] == {"first": 1, "rest": [2, 3], "extra": 4}


def test_exception_propagates_and_is_recorded_by_class(fake_tracker):
    error = KeyError("city")

    @tool("lookup")
    def raise_error():
        raise error

    with pytest.raises(KeyError) as exc_info:
        raise_error()
    assert exc_info.value is error
    step = fake_tracker.get_step()
    assert step["name"] == "lookup"
    assert step["status"] == "error"
    assert step["error_type"] == "KeyError"


def test_self_and_cls_are_not_recorded(fake_tracker):
    class Shop:
        @tool
        def get_price(self, item):
            return self

        @classmethod
        @tool
        def inner(cls, item):
            return cls

        @tool
        @classmethod
        def outer(cls, item):
            return cls

        @tool
        @staticmethod
        def static(item):
            return item

    shop = Shop()
    assert shop.get_price("a") == shop
    assert Shop.inner("a") == Shop
    assert shop.outer("a") == Shop
    assert shop.static("a") == "a"
    assert [step["input"] for step in fake_tracker.get_steps()] == [{"item": "a"}] * 4


def test_cls_parameter_of_plain_function_is_recorded(fake_tracker):
    tool(lambda cls: cls, name="classify")("mammal")
    assert fake_tracker.get_step()["input"] == {"cls": "mammal"}


def test_decorating_again_replaces_options_and_records_one_step(fake_tracker):
    class Shop:
        @tool(cost_usd="0.5")
        def get_price(self, item):
            return item

    assert tool(search, name="find")("a") == "A"
    assert tool(Shop().get_price, name="quote")("a") == "a"
    steps = fake_tracker.get_steps()
    assert [step["name"] for step in steps] == ["find", "quote"]
    assert [step.get("call") for step in steps] == [None, {"cost_usd": "0.5"}]


async def test_async_tool_is_parent_of_nested_calls(fake_tracker):
    @tool
    async def outer(query):
        await asyncio.sleep(0)
        return search(query)

    assert inspect.iscoroutinefunction(outer)
    assert await asyncio.gather(outer("a"), outer("b")) == ["A", "B"]
    steps = fake_tracker.get_steps()
    parents = {step["id"]: step["input"] for step in steps if step["name"] == "outer"}
    parent_inputs = {step["output"]: parents[step["parent_id"]] for step in steps if step["name"] == "search"}
    assert parent_inputs == {"A": {"query": "a"}, "B": {"query": "b"}}


async def test_coroutine_returned_by_sync_decorator_is_recorded_on_completion(fake_tracker):
    async def fetch(url):
        raise ConnectionError(url)

    wrapped = tool(functools.wraps(fetch)(lambda url: fetch(url)))
    with pytest.raises(ConnectionError):
        await wrapped("here")
    assert fake_tracker.get_step()["error_type"] == "ConnectionError"


async def test_object_with_async_call_method_becomes_async_tool(fake_tracker):
    class Fetch:
        async def __call__(self, url):
            return url

    fetch = tool(Fetch())
    assert inspect.iscoroutinefunction(fetch)
    assert await fetch("here") == "here"
    assert fake_tracker.get_step()["name"] == "Fetch"
    assert fake_tracker.get_step()["input"] == {"url": "here"}


def test_generator_returned_by_sync_function_is_passed_through(fake_tracker):
    generator = (number for number in range(2))
    assert tool(lambda: generator, name="get_numbers")() is generator
    step = fake_tracker.get_step()
    assert step["status"] == "ok"
    assert "output" not in step


def test_generator_step_is_current_only_while_generator_runs(fake_tracker):
    @tool
    def generate_pages(count):
        for page in range(count):
            yield echo(page)

    assert inspect.isgeneratorfunction(generate_pages)
    for _ in generate_pages(2):
        search("between")
    steps = fake_tracker.get_steps()
    [step] = [step for step in steps if step["name"] == "generate_pages"]
    assert step["status"] == "ok"
    assert step["input"] == {"count": 2}
    assert step["output"] == [0, 1]
    assert [other_step["name"] for other_step in steps if other_step.get("parent_id") == step["id"]] == ["echo", "echo"]


async def test_async_generator_closed_from_another_task_is_cancelled(fake_tracker):
    @tool
    async def generate_items():
        yield 1
        yield 2

    with runtab.run("bot"):
        items = generate_items()
        assert await anext(items) == 1
        search("other")
        await asyncio.create_task(items.aclose())
    steps = {step["name"]: step for step in fake_tracker.get_steps()}
    assert steps["search"]["parent_id"] == steps["generate_items"]["parent_id"] == steps["bot"]["id"]
    assert steps["generate_items"]["status"] == "cancelled"
    assert steps["generate_items"]["output"] == [1]


@pytest.mark.parametrize(
    ("result", "error_type", "message"),
    [
        (failed("No such city."), "ToolFailed", "No such city."),
        ({"isError": True, "content": [{"type": "text", "text": "Denied."}]}, "FlaggedResult", "Denied."),
        (CallToolResult(content=[TextContent(text="Denied.")], is_error=True), "FlaggedResult", "Denied."),
        ({"is_error": True}, "FlaggedResult", "The result is flagged as an error."),
        ({"error": "Not parent_inputs."}, "FlaggedResult", "Not parent_inputs."),
        ({"error": {"code": 7, "message": "Not parent_inputs."}}, "FlaggedResult", "Not parent_inputs."),
        ({"error": None, "rows": 3}, None, None),
        ({"error": ""}, None, None),
        ({"error": 0.03}, None, None),
        ({"isError": False, "content": []}, None, None),
        (CallToolResult(content=[TextContent(text="Fine.")]), None, None),
        ("Error: only a word", None, None),
    ],
)
def test_flagged_result_is_recorded_as_failure_and_returned_unchanged(fake_tracker, result, error_type, message):
    assert echo(result) is result
    step = fake_tracker.get_step()
    assert step["status"] == ("error" if error_type else "ok")
    assert step.get("error_type") == error_type
    assert step.get("error_message") == message


def test_result_that_raises_on_inspection_is_returned_unchanged(fake_tracker):
    class Uninspectable:
        def __bool__(self):
            raise AssertionError

        @property
        def is_error(self):
            raise AssertionError

    result = Uninspectable()
    assert echo(result) is result
    assert fake_tracker.get_step()["status"] == "ok"


def test_fingerprint_distinguishes_calls_without_content_capture(unattached_fake_tracker):
    unattached_fake_tracker.init(capture_content=False)
    results = iter(["pending", "pending", "pending", "finished", failed("private words")])
    poll = tool(lambda job: next(results), name="poll")
    for job in ("classified", "classified", "other", "classified", "classified"):
        poll(job)
    first, *others = [step["fingerprint"] for step in unattached_fake_tracker.get_steps()]
    assert [other == first for other in others] == [True, False, False, False]
    request_bodies = b"".join(request.body for request in unattached_fake_tracker.requests)
    assert not [word for word in (b"classified", b"pending", b"private") if word in request_bodies]


@pytest.mark.parametrize("body", [b"", "x" * 100_000], ids=["bytes", "long"])
def test_fingerprint_covers_content_omitted_from_output(fake_tracker, body):
    suffixes = iter("aab" if isinstance(body, str) else [b"a", b"a", b"b"])
    read = tool(lambda: body + next(suffixes), name="read")
    for _ in range(3):
        read()
    first, same, other = fake_tracker.get_steps()
    assert first["output"] == other["output"]
    assert first["fingerprint"] == same["fingerprint"] != other["fingerprint"]


@pytest.mark.parametrize("capture_content", [True, False])
def test_generator_fingerprint_covers_all_items(unattached_fake_tracker, capture_content):
    unattached_fake_tracker.init(capture_content=capture_content)
    suffixes = iter("aab")

    @tool
    def poll():
        yield from ["exceeds the captured output" * 1000] * 3
        yield next(suffixes)

    assert [[*poll()][-1] for _ in range(3)] == ["a", "a", "b"]
    first, same, other = [step["fingerprint"] for step in unattached_fake_tracker.get_steps()]
    assert first == same != other


async def test_priced_tool_is_charged_on_start_and_rejected_over_budget(fake_tracker):
    started = []

    @tool(cost_usd=0.1)
    async def call_paid_api(fail=False):
        started.append(fail)
        if fail:
            raise OSError

    with runtab.run("bot", budget_usd="0.25") as run:
        await call_paid_api()
        with pytest.raises(OSError):  # noqa: PT011
            await call_paid_api(fail=True)
        with pytest.raises(runtab.BudgetExceeded):
            await call_paid_api()
        assert run.remaining.usd == Decimal("0.05")
    assert started == [False, True]
    steps = fake_tracker.get_steps("tool")
    assert [step["status"] for step in steps] == ["ok", "error", "stopped"]
    assert [step.get("call") for step in steps] == [{"cost_usd": "0.1"}, {"cost_usd": "0.1"}, None]


@pytest.mark.parametrize("cost_usd", [-1, float("nan"), float("inf"), "cheap", 10**6, True])
def test_invalid_cost_usd_is_rejected_at_decoration(cost_usd):
    with pytest.raises(ValueError, match="cost_usd must be"):
        tool(cost_usd=cost_usd)


@pytest.mark.parametrize("timeout_s", [0, -1, float("nan"), "5"])
def test_invalid_timeout_is_rejected_at_decoration(timeout_s):
    with pytest.raises(ValueError, match="timeout_s must be"):
        tool(timeout_s=timeout_s)


def test_decorating_and_calling_do_not_import_heavy_modules(unattached_fake_tracker):
    process = unattached_fake_tracker.run_script("""
        import sys, runtab
        from runtab.tools import ExecutionContext, collect_tools

        @runtab.tool(timeout_s=5)
        def add(a: int, context: ExecutionContext) -> int:
            return a + 1

        @runtab.tool
        async def run_later(): ...

        collect_tools(add, run_later)
        print(add(1), {"pydantic", "pydantic_core", "asyncio", "jsonschema"} & set(sys.modules))
    """)
    assert process.stdout == "2 set()\n", process.stderr


@pytest.mark.parametrize(("capture_content", "padding"), [(False, ""), (True, "x" * 300_000)], ids=["off", "truncated"])
def test_failure_fingerprint_covers_only_arguments(unattached_fake_tracker, capture_content, padding):
    unattached_fake_tracker.init(capture_content=capture_content)
    request_ids = iter(range(3))

    @runtab.tool
    def fetch(query: str) -> str:
        raise ConnectionError(f"request {next(request_ids)} failed")

    for query in ("a", "a", "b"):
        with pytest.raises(ConnectionError):
            fetch(padding + query + padding)
    first, same, other = [step["fingerprint"] for step in unattached_fake_tracker.get_steps()]
    assert first == same != other
