"""Equal calls from concurrent branches, which reach them in another order when they are replayed."""

import asyncio
import contextvars
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.pool import ThreadPool

import openai
import pytest

import runtab
from runtab.testing import Reply
from tests.support.checkpoints import run_unfinished_attempt

TIMEOUT_S = 60


def run_in_pool(jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(lambda job: job(), jobs))


def run_in_pool_with_copied_context(jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        for job in jobs:
            pool.submit(contextvars.copy_context().run, job)


def run_with_map(jobs):
    with ThreadPool(len(jobs)) as pool:
        pool.map(lambda job: job(), jobs)


def run_with_starmap(jobs):
    with ThreadPool(len(jobs)) as pool:
        pool.starmap_async(lambda index, job: job(), enumerate(jobs), chunksize=1).get(TIMEOUT_S)


def run_with_imap(jobs):
    with ThreadPool(len(jobs)) as pool:
        list(pool.imap_unordered(func=lambda job: job(), iterable=iter(jobs)))


def run_in_threads(jobs):
    threads = [threading.Thread(target=job) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def run_in_tasks(jobs):
    async def gather_jobs():
        await asyncio.gather(*map(asyncio.to_thread, jobs))

    asyncio.run(gather_jobs())


def run_in_order(run_jobs, order, function):
    """Call `function` once in each branch, in the given `order` of branch indexes. Return the results by branch."""
    results = [None] * len(order)
    events = [threading.Event() for _ in range(len(order) + 1)]
    events[0].set()

    def create_job(index):
        def run_job():
            assert events[order.index(index)].wait(TIMEOUT_S)
            try:
                results[index] = function()
            finally:
                events[order.index(index) + 1].set()

        return run_job

    run_jobs([create_job(index) for index in range(len(order))])
    return results


@pytest.mark.parametrize(
    "run_jobs",
    [
        run_in_pool,
        run_in_pool_with_copied_context,
        run_with_map,
        run_with_starmap,
        run_with_imap,
        run_in_threads,
        run_in_tasks,
    ],
)
def test_each_branch_gets_its_own_result_of_an_equal_call(run_jobs):
    counter = itertools.count()
    get_next = runtab.tool(lambda: next(counter), name="get_next")

    @runtab.tool
    def start_other_branches():  # only in the first attempt
        run_jobs([lambda: None])

    for order in ([2, 0, 1], [0, 1, 2]):
        with run_unfinished_attempt():
            start_other_branches()
            assert run_in_order(run_jobs, order, get_next) == [1, 2, 0]


async def test_each_task_gets_its_own_result_whenever_it_reaches_an_equal_call():
    counter = itertools.count()
    get_next = runtab.tool(lambda: next(counter), name="get_next")

    async def call_after(iteration_count):
        for _ in range(iteration_count):
            await asyncio.sleep(0)
        return get_next()

    for iteration_counts in ([2, 1, 0], [0, 1, 2]):
        with run_unfinished_attempt():
            assert await asyncio.gather(*map(call_after, iteration_counts)) == [2, 1, 0]


def test_sibling_does_not_take_the_occurrence_of_a_failed_call(provider):
    replies = [Reply(status=429), Reply("Second branch."), Reply("First branch.")]
    provider.script = lambda request: replies.pop(0)

    def ask():
        with suppress(openai.RateLimitError):
            return client.responses.create(model="gpt-4o", input="Equal").output_text

    with openai.OpenAI(max_retries=0) as client:
        for expected_answers in ([None, "Second branch."], ["First branch.", "Second branch."]):
            with run_unfinished_attempt():
                assert run_in_order(run_in_pool, [0, 1], ask) == expected_answers
