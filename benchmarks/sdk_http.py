"""Measures the CPU time that interception adds to an HTTP request that is not a model call.

Each library posts to a fake tracker in another process, with a new path each time. Requests are made in pairs, one
through the patched method and one through the original, in alternating order. The result is the median difference of
a pair in the calling thread's CPU time, with the half-width of its 95% confidence interval.
"""

import asyncio
import json
import os
import sys
import time
from collections.abc import Awaitable, Callable
from math import isqrt
from secrets import token_hex
from statistics import median
from typing import Any

from benchmarks.sdk_harness import start_fake_tracker

PAIR_COUNT = 2000

_BODY = b'{"quantity": 1}'


def measure_overhead() -> dict[str, float]:
    with start_fake_tracker() as tracker:
        results: dict[str, float] = tracker.run_python("-m", "benchmarks.sdk_http", "--in-process")
    return results


async def _measure_library(
    name: str, client: object, method_name: str, post: Callable[[str], Awaitable[object]]
) -> dict[str, float]:
    patched_method = getattr(type(client), method_name)

    async def measure_request(method: Any) -> float:
        setattr(client, method_name, method.__get__(client))  # a change of the class would deoptimize its code
        path = f"/shop/v2/customers/{token_hex(16)}/orders?expand=items"
        started_s = time.thread_time()
        await post(path)
        return (time.thread_time() - started_s) * 1e6

    methods = [patched_method.__wrapped__, patched_method]
    original_times_us = []
    differences_us = []
    for _ in range(PAIR_COUNT):
        methods.reverse()
        time_us_by_method = {method: await measure_request(method) for method in methods}
        original_times_us.append(time_us_by_method[patched_method.__wrapped__])
        differences_us.append(time_us_by_method[patched_method] - original_times_us[-1])
    differences_us.sort()
    rank_margin = isqrt(PAIR_COUNT)  # two standard deviations of the median's rank
    interval_us = differences_us[PAIR_COUNT // 2 + rank_margin] - differences_us[PAIR_COUNT // 2 - rank_margin]
    return {
        f"unrelated request, {name} alone (µs)": median(original_times_us),
        f"unrelated request, {name}: runtab adds (µs)": median(differences_us),
        f"unrelated request, {name}: uncertainty (± µs)": interval_us / 2,
    }


async def _measure_in_process() -> dict[str, float]:
    """Measure each library in this process, whose environment must point at a fake tracker."""
    import aiohttp
    import httpx2
    import urllib3

    import runtab

    runtab.init()
    url = os.environ["RUNTAB_URL"]
    httpx_client = httpx2.Client()
    pool = urllib3.connection_from_url(url)

    async def post_with_httpx(path: str) -> None:
        httpx_client.post(url + path, content=_BODY)

    async def post_with_urllib3(path: str) -> None:
        pool.request("POST", path, body=_BODY)

    async def post_with_aiohttp(path: str) -> None:
        async with session.post(url + path, data=_BODY) as response:
            await response.read()

    async with aiohttp.ClientSession() as session:
        results = await _measure_library("httpx2", httpx_client, "_send_single_request", post_with_httpx)
        results |= await _measure_library("urllib3", pool, "_make_request", post_with_urllib3)
        results |= await _measure_library("aiohttp", session, "_request", post_with_aiohttp)
    return results


if __name__ == "__main__":
    results = asyncio.run(_measure_in_process()) if "--in-process" in sys.argv else measure_overhead()
    print(json.dumps(results, indent=2, ensure_ascii=False))
