"""Measures the latency that a blocking budget adds to a call, and the throughput of holds."""

import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from secrets import token_hex
from typing import Any

import orjson

from benchmarks.harness import BenchmarkContext, get_percentile_ms, print_results
from benchmarks.http_client import RuntabClient, post_concurrently
from benchmarks.traffic import BATCH_SIZE, NATIVE, generate_batches

CALL_COUNT = 1000
WARM_UP_CALL_COUNT = 10
CONNECTION_COUNT = 64
HOLD_COUNT = 10_000
BACKGROUND_SPANS_PER_S = 2000

# Prints how long each call waits for its hold. Half have no output cap. The sleep simulates the provider's latency.
AGENT_PROGRAM = f"""
import time, runtab
runtab.init()
with runtab.run("held"):
    for index in range({CALL_COUNT}):
        started_s = time.perf_counter()
        with runtab.model_call("gpt-4o", input_tokens=900, max_output_tokens=300 if index % 2 else None) as call:
            print(time.perf_counter() - started_s)
            time.sleep(0.01)
            call.record(input_tokens=850, output_tokens=120)
"""


def run_benchmark(context: BenchmarkContext) -> None:
    with context.start_tracker() as tracker:
        tracker.post("/budgets", {"agent": "held", "period": "day", "limit_usd": "1000", "action": "stop"})
        client = RuntabClient(tracker)
        print_results({"delay added to a call, median (ms)": get_percentile_ms(_measure_call_delays(tracker), 50)})

        with send_background_traffic(client, context.seed, max_duration_s=30):
            delays_s = _measure_call_delays(tracker)
        for percentile in (50, 99):
            label = f"the same while {BACKGROUND_SPANS_PER_S:,} spans/s arrive, p{percentile} (ms)"
            print_results({label: get_percentile_ms(delays_s, percentile)})

        bodies = [orjson.dumps(build_hold_request()) for _ in range(HOLD_COUNT)]
        started_s = time.perf_counter()
        responses = post_concurrently(tracker, "/api/v1/holds", bodies, CONNECTION_COUNT)
        elapsed_s = time.perf_counter() - started_s
        assert [orjson.loads(response)["status"] for response in responses] == ["granted"] * HOLD_COUNT
        label = f"holds/s on one budget, {CONNECTION_COUNT} connections, none of {HOLD_COUNT:,} released"
        print_results({label: HOLD_COUNT / elapsed_s})


def build_hold_request() -> dict[str, object]:
    call = {"model": "gpt-4o", "usage": {"input_tokens": 900, "output_tokens": 300}}
    return {"trace_id": token_hex(16), "id": token_hex(8), "agent": "held", "call": call}


def request_hold(client: RuntabClient) -> None:
    assert client.request_json("/api/v1/holds", build_hold_request())["status"] == "granted"


def _measure_call_delays(tracker: Any) -> list[float]:
    command = [sys.executable, "-c", AGENT_PROGRAM]
    result = subprocess.run(command, env=tracker.agent_env, capture_output=True, check=True)
    return [float(line) for line in result.stdout.split()[WARM_UP_CALL_COUNT:]]


@contextmanager
def send_background_traffic(client: RuntabClient, seed: int, max_duration_s: int) -> Iterator[list[float]]:
    """Post steps at a constant rate while the block runs. Yield a list that receives each request's duration."""
    stop_event = threading.Event()
    durations_s: list[float] = []

    def send_batches() -> None:
        due_s = time.monotonic()
        for batch in generate_batches(seed, BACKGROUND_SPANS_PER_S * max_duration_s, days=0.01):
            body = NATIVE.encode_batch(batch)
            due_s += BATCH_SIZE / BACKGROUND_SPANS_PER_S
            if stop_event.wait(max(0, due_s - time.monotonic())):
                return
            started_s = time.perf_counter()
            client.send_request(NATIVE.path, body)
            durations_s.append(time.perf_counter() - started_s)

    with ThreadPoolExecutor(1) as executor:
        sender = executor.submit(send_batches)
        try:
            yield durations_s
        finally:
            stop_event.set()
            sender.result()
