"""Limits written in code, with no tracker."""

import asyncio
import multiprocessing
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal

import pytest

import runtab
from runtab.budgets import admission
from runtab.errors import find_budget_exceeded


def make_model_call(input_tokens=1000, output_tokens=100, model="gpt-4o", cap=100):
    """With the defaults, the call costs $0.0035."""
    with runtab.model_call(model, input_tokens=input_tokens, max_output_tokens=cap) as call:
        call.record(input_tokens=input_tokens, output_tokens=output_tokens)


def catch_budget_exceeded(function, *args, **kwargs):
    with pytest.raises(runtab.BudgetExceeded) as raised:
        function(*args, **kwargs)
    return raised.value


@runtab.tool
def free_tool():
    return "done"


@runtab.tool(cost_usd="0.6")
def paid_tool(function=lambda: None):
    return function()


def test_budget_exceeded_names_the_limit_and_survives_pickling():
    with runtab.run("bot", budget_usd=0.01):
        make_model_call()
        error = pickle.loads(pickle.dumps(catch_budget_exceeded(make_model_call, cap=1000)))
    assert error.limit == Decimal("0.01")
    assert error.spent == Decimal("0.0035")
    assert error.needed == Decimal("0.0125")
    assert str(error) == (
        "The budget of $0.01 (budget_usd) for bot cannot cover this call: $0.0035 of $0.01 is spent, and it needs "
        "$0.0125. That includes its cap of 1,000 output tokens, which could cost $0.01. "
        "Lower the cap, or pass hold_output_tokens to runtab.init, to hold less."
    )


def test_budget_exceeded_is_found_in_a_cause_or_an_exception_group():
    wrapper, error = ConnectionError(), runtab.BudgetExceeded()
    wrapper.__cause__ = error
    assert find_budget_exceeded(ExceptionGroup("", [ValueError(), wrapper])) is error
    wrapper.__cause__ = wrapper
    assert find_budget_exceeded(wrapper) is None


def test_sub_agent_calls_count_against_every_enclosing_limit():
    with runtab.run("boss", budget_tokens=3000, max_steps=4) as boss:
        with runtab.run("helper", budget_usd="0.005", max_steps=10) as helper:
            make_model_call()
            assert helper.remaining == (Decimal("0.0015"), 1900, 3)
            assert "helper" in catch_budget_exceeded(make_model_call).budget
        make_model_call()
        assert catch_budget_exceeded(make_model_call).unit == "tokens"
        assert boss.remaining == (None, 800, 2)
        assert [free_tool(), free_tool()] == ["done", "done"]
        assert catch_budget_exceeded(free_tool).unit == "steps"


def test_concurrent_threads_never_exceed_the_limit():
    billed_tokens = []

    def call_until_refused():
        with suppress(runtab.BudgetExceeded):
            while True:
                with runtab.model_call("any", input_tokens=10, max_output_tokens=990) as call:
                    time.sleep(0.001)
                    billed_tokens.append(100)
                    call.record(input_tokens=10, output_tokens=90)

    with runtab.run("bot", budget_tokens=10_000), ThreadPoolExecutor(16) as pool:
        for future in [pool.submit(call_until_refused) for _ in range(16)]:
            future.result()
    assert sum(billed_tokens) == 9100


async def test_tasks_with_large_holds_and_small_costs_all_succeed():
    in_flight, peak = set(), 0

    async def make_cheap_call(number):
        nonlocal peak
        async with runtab.model_call("any", max_cost_usd=3) as call:
            in_flight.add(number)
            peak = max(peak, len(in_flight))
            await asyncio.sleep(0.3)
            in_flight.remove(number)
            call.record(cost_usd="0.05")

    with runtab.run("bot", budget_usd=25) as run:
        await asyncio.gather(*map(make_cheap_call, range(20)))
    assert run.remaining.usd == 24
    assert peak == 8


async def test_task_cancelled_while_waiting_holds_nothing():
    async def wait_for_hold():
        async with runtab.model_call("any", input_tokens=800, max_output_tokens=0):
            pytest.fail("The hold must not be granted.")

    with runtab.run("bot", budget_tokens=1000, max_steps=5) as run:
        call = runtab.model_call("any", input_tokens=800, max_output_tokens=0)
        task = asyncio.create_task(wait_for_hold())
        with call:
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            call.record(input_tokens=100)
    assert task.cancelled() is True
    assert run.remaining == (None, 900, 4)


def test_wait_for_other_holds_times_out_as_busy(monkeypatch):
    monkeypatch.setattr(admission, "MAX_WAIT_S", 0.02)
    with runtab.run("bot", budget_tokens=1500):
        blocker, second = (runtab.model_call("any", input_tokens=1000, max_output_tokens=0) for _ in range(2))
        with blocker:
            assert catch_budget_exceeded(second.__enter__).reason == "busy"


async def test_sync_call_on_an_event_loop_has_a_short_timeout(monkeypatch):
    monkeypatch.setattr(admission, "MAX_BLOCKING_WAIT_S", 0.02)

    async def make_slow_call():
        async with runtab.model_call("any", input_tokens=1000, max_output_tokens=0) as call:
            await asyncio.sleep(0.1)
            call.record(input_tokens=1)

    with runtab.run("bot", budget_tokens=1500):
        tasks = [asyncio.create_task(make_slow_call()) for _ in range(2)]
        await asyncio.sleep(0)
        assert catch_budget_exceeded(make_model_call).reason == "busy"
        await asyncio.gather(*tasks)  # the second waits as long as it needs


def test_call_inside_a_priced_tool_does_not_wait_for_that_tool():
    with runtab.run("bot", budget_usd=1) as run:
        assert paid_tool(lambda: catch_budget_exceeded(paid_tool)).reason == "limit"
        assert run.remaining.usd == Decimal("0.4")


def test_calls_inside_two_priced_tools_do_not_deadlock():
    barrier = threading.Barrier(2)

    @runtab.tool(cost_usd="0.499")
    def delegate(_):
        barrier.wait()
        reason = catch_budget_exceeded(make_model_call).reason
        barrier.wait()
        return reason

    with runtab.run("bot", budget_usd=1), ThreadPoolExecutor(2) as pool:
        assert list(pool.map(delegate, range(2))) == ["limit", "limit"]


async def test_limit_covers_a_generator_returned_by_an_agent():
    async def generate_results():
        for _ in range(3):
            yield free_tool()

    limited = runtab.agent("bot", max_steps=2)
    assert catch_budget_exceeded(list, limited(lambda: (free_tool() for _ in range(3)))()).unit == "steps"
    with pytest.raises(runtab.BudgetExceeded):
        _ = [item async for item in limited(lambda: generate_results())()]


def test_unpriced_model_is_rejected_under_a_dollar_limit():
    with runtab.run("bot", budget_usd=1):
        assert catch_budget_exceeded(make_model_call, model="made-up").reason == "unpriced"


def test_uncapped_block_is_told_the_cap_that_its_hold_requires():
    def get_cap(budget_tokens):
        with runtab.run("bot", budget_tokens=budget_tokens), runtab.model_call("gpt-4o") as call:
            call.record(output_tokens=10)
            return call.max_output_tokens

    assert [get_cap(50_000), get_cap(20_000), get_cap(900)] == [None, 10_000, 600]
    assert catch_budget_exceeded(get_cap, 15).needed == 16


def test_hold_output_tokens_holds_the_recent_maximum_of_an_uncapped_call():
    def get_held_tokens(budget_tokens):
        with runtab.run("verbose", budget_tokens=budget_tokens) as run, runtab.model_call("any") as call:
            call.record(input_tokens=0, output_tokens=20_000)
            return budget_tokens - run.remaining.tokens

    runtab.init(hold_output_tokens=8000)
    assert [get_held_tokens(50_000), get_held_tokens(50_000), get_held_tokens(9000)] == [8000, 20_000, 9000]
    assert catch_budget_exceeded(get_held_tokens, 7000).needed == 8000


async def test_waiting_calls_are_admitted_in_arrival_order():
    admitted = []

    async def make_call(index):
        async with runtab.model_call("any", input_tokens=600 + index % 2 * 300, max_output_tokens=0) as call:
            admitted.append(index)
            await asyncio.sleep(0.001)
            call.record(input_tokens=1)

    with runtab.run("bot", budget_tokens=1600):
        await asyncio.gather(*map(make_call, range(100)))
    assert admitted == list(range(100))


def test_hold_output_tokens_reduces_the_hold():
    runtab.init(hold_output_tokens=200)
    with runtab.run("bot", budget_tokens=1300) as run:
        make_model_call(cap=64_000)
    assert run.remaining.tokens == 200


def test_internal_error_in_admission_rejects_the_call_unless_on_outage_is_continue(monkeypatch, internal_errors):
    monkeypatch.setattr(admission, "find_model_limits", lambda model: 1 / 0)
    with runtab.run("bot", budget_tokens=5000):
        error = catch_budget_exceeded(make_model_call)
        runtab.init(on_outage="continue")
        make_model_call()
    assert error.reason == "outage"
    assert "ZeroDivisionError" in str(error)
    assert "ZeroDivisionError" in internal_errors.pop()


def test_forked_child_counts_the_hold_and_the_spend_of_its_parent():
    def run_child():
        assert catch_budget_exceeded(make_model_call).reason == "limit"

    begun, finish = threading.Event(), threading.Event()

    def hold_until_finished():
        with runtab.model_call("any", input_tokens=1000, max_output_tokens=0):
            begun.set()
            finish.wait()

    with runtab.run("bot", budget_tokens=1500):
        (thread := threading.Thread(target=hold_until_finished)).start()
        begun.wait()
        (process := multiprocessing.get_context("fork").Process(target=run_child, daemon=True)).start()
        finish.set()
        process.join(30)
        thread.join()
    assert process.exitcode == 0
