import asyncio
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest

import runtab


def get_run_id(*_):
    run = runtab.current_run()
    return run and run.id


def test_thread_belongs_to_its_starting_run_until_that_ends(fake_tracker):
    requests, responses = queue.SimpleQueue(), queue.SimpleQueue()

    class Worker(threading.Thread):
        def run(self):
            while requests.get():
                runtab.tool(get_run_id)()
                responses.put(get_run_id())

    with runtab.run("first") as run:
        with runtab.run("starter"):
            Worker(daemon=True).start()
        requests.put(True)
        assert responses.get() == run.id
    requests.put(True)
    assert responses.get() is None
    requests.put(False)
    assert [step["trace_id"] == run.id for step in fake_tracker.get_steps("tool")] == [True, False]


def test_executor_work_belongs_to_the_submitting_run():
    with ThreadPoolExecutor(1) as pool:
        outside = runtab.run("other")
        with runtab.run("first") as first:
            assert list(pool.map(get_run_id, range(2))) == [first.id] * 2
            with runtab.run("second", traceparent=f"00-{'ab' * 16}-{'cd' * 8}-01"):
                assert pool.submit(get_run_id).result() == "ab" * 16
        assert pool.submit(get_run_id).result() is None
        with outside:
            assert pool.submit(lambda fn: (fn, get_run_id()), fn=1).result() == (1, outside.id)


def test_executor_work_keeps_its_run_after_the_run_ends():
    run_ended = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        with runtab.run("bot") as run:
            future = pool.submit(lambda: run_ended.wait() and get_run_id())
        run_ended.set()
        assert future.result() == run.id


def test_thread_pool_work_belongs_to_the_submitting_run():
    with ThreadPool(1) as pool, runtab.run("bot") as run:
        assert [*pool.map(get_run_id, [0]), *pool.imap(get_run_id, [0]), pool.apply(func=get_run_id)] == [run.id] * 3


async def test_event_loop_executor_work_belongs_to_the_submitting_run():
    async with runtab.run("bot") as run:
        assert await asyncio.get_running_loop().run_in_executor(None, get_run_id) == run.id
        assert await asyncio.to_thread(get_run_id) == run.id


def test_limit_in_code_applies_in_threads_without_a_tracker():
    step = runtab.tool(get_run_id)
    with ThreadPoolExecutor(2) as pool, runtab.run("bot", max_steps=3), pytest.raises(runtab.BudgetExceeded):
        list(pool.map(step, range(4)))
