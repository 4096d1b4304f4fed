"""Measures conversations among many runs, and the pages and endpoints of one very long run."""

import time
from collections.abc import Iterator
from functools import partial
from itertools import batched
from random import Random

from benchmarks import traffic
from benchmarks.footprint import get_resident_mib
from benchmarks.harness import BenchmarkContext, measure_median_ms, print_results
from benchmarks.http_client import RuntabClient
from benchmarks.reads import create_browser_session
from tracker.common.timestamps import DAY_US, now_us

LONG_RUN_STEP_COUNT = 100_000
LONG_RUN_ID = "1" * 32
TURNS_PER_CONVERSATION = 5
LONG_CONVERSATION_SHARE = 0.02  # of all runs
HISTORY_US = 90 * DAY_US

CONVERSATION_QUERIES = (
    "",
    "sort=cost",
    "sort=cost&period=7d",
    f"agent={traffic.AGENTS[3]}",
    "user=rare",
    "q=rare",
    "q=rare&sort=cost",
)


def run_benchmark(context: BenchmarkContext) -> None:
    """Store as many runs as `--steps` steps make at 20 a run. Conversation queries read only a few steps of each."""
    run_count = context.stored_step_count // traffic.STEPS_PER_RUN
    long_run_step_count = min(LONG_RUN_STEP_COUNT, context.stored_step_count)
    with context.start_tracker() as tracker:
        api = RuntabClient(tracker)
        for steps in batched(_generate_turns(context.seed, run_count), traffic.BATCH_SIZE, strict=False):
            api.request_json("/api/v1/steps", {"steps": steps})
        for batch in traffic.generate_batches(context.seed, long_run_step_count, days=0.1):
            api.request_json("/api/v1/steps", {"steps": [_move_to_long_run(step) for step in batch]})
        time.sleep(3)
        browser = create_browser_session(tracker)
        requests = [
            *((api, f"/api/v1/conversations?{query}") for query in CONVERSATION_QUERIES),
            (api, "/api/v1/conversations/long"),
            (api, "/api/v1/conversations/long?order=desc"),
            (browser, "/p/1/conversations"),
            (browser, "/p/1/conversation?name=long"),
            (api, f"/api/v1/runs/{LONG_RUN_ID}/steps"),
            (api, f"/api/v1/runs/{LONG_RUN_ID}/summary"),
            (browser, f"/p/1/runs/{LONG_RUN_ID}"),
        ]
        print_results({"runs in conversations": run_count, "steps of the long run": long_run_step_count})
        for client, path in requests:
            latency_ms = measure_median_ms(partial(client.send_request, path), repeat_count=3)
            print_results({f"{path.replace(LONG_RUN_ID, 'ID')} (ms)": latency_ms})

        resident_mib = get_resident_mib(*tracker.processes.values())
        latency_ms = measure_median_ms(partial(api.send_request, f"/api/v1/runs/{LONG_RUN_ID}"), repeat_count=1)
        growth_mib = get_resident_mib(*tracker.processes.values()) - resident_mib
        print_results({"/api/v1/runs/ID (ms)": latency_ms, "/api/v1/runs/ID, memory growth (MiB)": growth_mib})


def _generate_turns(seed: int, run_count: int) -> Iterator[traffic.Step]:
    """Yield an agent step and a model step for each run, oldest first."""
    rng = Random(seed)
    first_start_us = now_us() - HISTORY_US
    for index in range(run_count):
        start_us = first_start_us + HISTORY_US * index // run_count
        is_long = index == 0 or rng.random() < LONG_CONVERSATION_SHARE
        root = {
            "trace_id": rng.randbytes(16).hex(),
            "id": rng.randbytes(8).hex(),
            "kind": "agent",
            "name": "chat",
            "agent": rng.choice(traffic.AGENTS),
            "user": rng.choice(traffic.USERS),
            "conversation": "long" if is_long else f"chat-{index // TURNS_PER_CONVERSATION}",
            "start_us": start_us,
            "end_us": start_us + 10**6,
        }
        yield root
        yield root | {
            "id": rng.randbytes(8).hex(),
            "parent_id": root["id"],
            "kind": "model",
            "call": {"model": "gpt-4o", "usage": {"input_tokens": rng.randint(400, 4000), "output_tokens": 200}},
            "input": [{"role": "user", "content": rng.randbytes(100).hex()}],
            "output": [{"role": "assistant", "content": rng.randbytes(200).hex()}],
        }


def _move_to_long_run(step: traffic.Step) -> traffic.Step:
    return step | {"trace_id": LONG_RUN_ID, "user": traffic.USERS[0]}
