import asyncio
import gc
import inspect
import weakref

import pytest

import runtab
from runtab.tracing.step import Step, current_step
from runtab.tracing.wrappers import wrap_in_step


def trace_function(function):
    return wrap_in_step(function, lambda args, kwargs: Step("other", getattr(function, "__name__", "object")))


@trace_function
def note():
    pass


def get_parent_names(fake_tracker):
    steps = fake_tracker.get_steps()
    names = {step["id"]: step["name"] for step in steps}
    return [(step["name"], names.get(step.get("parent_id"))) for step in steps]


async def test_wrapper_has_the_kind_of_its_function():
    class Callable:
        async def __call__(self):
            return 1

    def generator():
        yield

    async def async_generator():
        yield

    assert inspect.isgeneratorfunction(trace_function(generator))
    assert inspect.isasyncgenfunction(trace_function(async_generator))
    assert inspect.iscoroutinefunction(trace_function(Callable()))
    assert await trace_function(Callable())() == 1


def test_generator_step_is_current_only_while_it_runs(fake_tracker):
    @trace_function
    def numbers():
        with runtab.run("inner"):
            yield 1
            note()
        yield 2

    for _ in numbers():
        note()
    assert get_parent_names(fake_tracker) == [
        ("note", None),
        ("note", "inner"),
        ("inner", "numbers"),
        ("note", None),
        ("numbers", None),
    ]
    assert fake_tracker.get_steps()[-1]["output"] == [1, 2]


def test_generator_send_throw_and_return_pass_through(fake_tracker):
    @trace_function
    def echo():
        try:
            yield (yield "first")
        except KeyError:
            yield "caught"
        return "done"

    generator = echo()
    assert [next(generator), generator.send("sent"), generator.throw(KeyError())] == ["first", "sent", "caught"]
    with pytest.raises(StopIteration, match="done"):
        next(generator)
    assert fake_tracker.get_step()["status"] == "ok"


def test_closing_a_generator_restores_the_current_step(fake_tracker):
    @trace_function
    def numbers():
        with runtab.run("inner"):
            yield 1

    generator = numbers()
    next(generator)
    generator.close()
    assert current_step.get() is None
    assert [step["status"] for step in fake_tracker.get_steps()] == ["cancelled", "cancelled"]


def test_long_generator_retains_no_items_and_truncates_its_output(fake_tracker):
    class Item:
        pass

    references = [weakref.ref(item) for item in trace_function(lambda: (yield from (Item() for _ in range(5000))))()]
    assert not any(reference() for reference in references)
    assert fake_tracker.get_step()["output"][-1] == "… [cut: later items]"


async def test_async_generator_closed_from_another_task_keeps_parents_correct(fake_tracker):
    @trace_function
    async def numbers():
        yield 1
        yield 2

    generator = numbers()
    assert await anext(generator) == 1
    note()
    await asyncio.ensure_future(generator.aclose())
    assert get_parent_names(fake_tracker) == [("note", None), ("numbers", None)]
    assert fake_tracker.get_steps()[1]["status"] == "cancelled"


def test_open_async_generator_is_closed_once_at_loop_shutdown(fake_tracker, caplog):
    generators, cleaned = [], []

    @trace_function
    async def numbers():
        try:
            yield 1
        finally:
            await asyncio.sleep(0)
            cleaned.append(current_step.get().name)

    async def main():
        generators.extend(numbers() for _ in range(10))
        for generator in generators:
            await anext(generator)

    asyncio.run(main())
    assert cleaned == ["numbers"] * 10
    assert not caplog.records


def test_collecting_a_suspended_coroutine_keeps_the_current_step(fake_tracker):
    @trace_function
    async def wait():
        await asyncio.Event().wait()

    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    task = loop.create_task(wait())
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()
    with runtab.run("bystander"):
        del task
        gc.collect()
        note()
    assert get_parent_names(fake_tracker) == [("wait", None), ("note", "bystander"), ("bystander", None)]
