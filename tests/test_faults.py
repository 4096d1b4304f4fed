"""Faults under load. After each, every acknowledged step is there once, no budget was exceeded, and `verify` is clean.

Run with -s to see the measurements.
"""

import itertools
import resource
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from decimal import Decimal

import httpx2
import psutil
import pytest

from tests.support.services import Postgres, Redis, find_free_port, wait_until
from tests.support.steps import make_agent_step, make_model_step, make_step_with_cost, make_tool_step
from tests.support.tracker import Tracker

CALLER_COUNT = 4
CALL_USD = Decimal("0.25")
CALLS_PER_USER = 4
MAX_REQUESTS = 50_000
TIMEOUT_S = 90


class LoadGenerator:
    """Concurrent callers that retry as the protocol requires, and exhaust one end user's `stop` budget at a time."""

    def __init__(self, tracker, ports):
        self.tracker = tracker
        self.urls = itertools.cycle(f"http://127.0.0.1:{port}/api/v1" for port in ports)
        self.acknowledged = []  # steps
        self.granted = []  # the end user of each granted hold
        self.response_times = []
        self.retried_statuses = []  # None for a request that got no response
        self.user_index = 0
        self.stopping = threading.Event()
        limit = str(CALL_USD * CALLS_PER_USER)
        tracker.post("/budgets", {"user": "*", "period": "total", "limit_usd": limit, "action": "stop"})
        tracker.post("/budgets", {"agent": "canary", "period": "run", "limit_usd": "1"})

    @contextmanager
    def run_callers(self):
        with ThreadPoolExecutor(CALLER_COUNT) as pool:
            self.callers = [pool.submit(self._run_caller) for _ in range(CALLER_COUNT)]
            try:
                self.wait_for_progress()
                yield
            finally:
                self.stopping.set()
            for caller in self.callers:
                caller.result()

    def wait_for_progress(self):
        """Wait until the callers have exhausted at least two more end users' budgets."""
        target = self.user_index + 3
        wait_until(lambda: self.user_index >= target or any(caller.done() for caller in self.callers), TIMEOUT_S)
        assert not [caller.result() for caller in self.callers if caller.done()]

    def wait_for_workers(self):
        """Wait until the workers have flagged a new overrun."""
        step = make_step_with_cost(2, agent="canary")
        self._post(self.tracker.api, "/steps", {"steps": [step]})
        self.acknowledged.append(step)
        wait_until(lambda: self.tracker.get(f"/runs/{step['trace_id']}")["overrun"], TIMEOUT_S)

    @contextmanager
    def measure_fault(self, name):
        """Run a block that injects a fault, wait for recovery, and print the effect on the callers."""
        started_at = time.monotonic()
        step_count = len(self.acknowledged)
        retry_count = len(self.retried_statuses)
        yield
        self.wait_for_progress()
        timestamps = [started_at, *sorted(at for at in self.response_times if at > started_at)]
        pause_s = max(later - earlier for earlier, later in itertools.pairwise(timestamps))
        print(
            f"{name}: {len(self.acknowledged) - step_count:,} steps acknowledged, "
            f"{len(self.retried_statuses) - retry_count:,} requests retried, longest pause {pause_s:.2f} s"
        )

    def assert_consistent(self):
        pages = [self.tracker.get("/runs", limit=200)]
        while cursor := pages[-1]["next"]:
            pages.append(self.tracker.get("/runs", limit=200, cursor=cursor))
        stored = sorted((run["id"], run["step_count"]) for page in pages for run in page["results"])
        assert stored == sorted(Counter(step["trace_id"] for step in self.acknowledged).items())

        spent = {user: CALL_USD * calls for user, calls in Counter(self.granted).items()}
        groups = self.tracker.get("/usage", group_by="user")["groups"]
        assert {group["key"]: Decimal(group["cost_usd"]) for group in groups if group["key"]} == spent
        assert max(spent.values()) == CALL_USD * CALLS_PER_USER
        self.tracker.verify()
        print(f"Total: {len(self.acknowledged):,} steps, none duplicated; {self.user_index} budgets, none exceeded")

    def _run_caller(self):
        with httpx2.Client(headers=self.tracker.api.headers, timeout=30, trust_env=False) as client:
            while not self.stopping.wait(0.02):
                user_index = self.user_index
                paid = make_step_with_cost(CALL_USD, agent="bot", user=f"user-{user_index}")
                hold_request = {name: paid[name] for name in ("trace_id", "id", "agent", "user", "call")}
                status = self._post(client, "/holds", hold_request)["status"]
                run = make_agent_step("other", input="hello")
                steps = [run, make_model_step(run), make_tool_step(run)]
                if status == "granted":
                    self.granted.append(paid["user"])
                    steps.append(paid)
                elif status == "refused":
                    self.user_index = max(self.user_index, user_index + 1)
                assert self._post(client, "/steps", {"steps": steps})["accepted"] == len(steps)
                self.acknowledged += steps

    def _post(self, client, path, body):
        deadline = time.monotonic() + TIMEOUT_S
        while time.monotonic() < deadline and len(self.response_times) < MAX_REQUESTS:
            response = None
            with suppress(httpx2.TransportError):
                response = client.post(next(self.urls) + path, json=body)
            if response and response.status_code != 503:
                self.response_times.append(time.monotonic())
                return response.raise_for_status().json()
            self.retried_statuses.append(response and response.status_code)
            time.sleep(0.05)
        raise TimeoutError(path)


def kill_children(tracker):
    """Kill the child processes of `runtab serve`, which must restart them."""
    for child in psutil.Process(tracker.processes["web"].pid).children():
        if "spawn_main" in " ".join(child.cmdline()):
            child.kill()


@pytest.mark.usefixtures("postgres")  # skips the test if PostgreSQL is not installed
def test_cluster_loses_no_step_under_faults(tmp_path):
    with (
        closing(Postgres()) as database,
        closing(Redis()) as redis,
        Tracker(tmp_path, database.create_database(), redis.url) as tracker,
    ):
        second_port = find_free_port()
        tracker.start_worker("worker-2")
        tracker.start_web("web-2", second_port)
        load = LoadGenerator(tracker, [tracker.port, second_port])
        with load.run_callers():
            with load.measure_fault("kill -9 of a web process"):
                tracker.kill("web-2")
                load.wait_for_progress()
                tracker.start_web("web-2", second_port)
            with load.measure_fault("kill -9 of a worker"):
                load.wait_for_workers()
                tracker.kill("worker")
                load.wait_for_workers()
                tracker.start_worker()
            with load.measure_fault("Redis flushed"):
                redis.client.flushall()
                load.wait_for_workers()
            retry_count = len(load.retried_statuses)
            with load.measure_fault("Redis stopped"):
                redis.stop()
            assert len(load.retried_statuses) == retry_count
            redis.start()
            with load.measure_fault("PostgreSQL crashed and restarted"):
                database.stop(signal.SIGQUIT)
                database.start()
            load.wait_for_workers()
        load.assert_consistent()


def test_embedded_tracker_loses_no_step_under_faults(tmp_path):
    with Tracker(tmp_path) as tracker:
        load = LoadGenerator(tracker, [tracker.port])
        with load.run_callers():
            with load.measure_fault("kill -9 of every process"):
                tracker.kill()
                tracker.start_web()
            with load.measure_fault("kill -9 of the web process and the worker"):
                kill_children(tracker)
            with load.measure_fault("full disk"), simulate_full_disk(tracker):
                rejected_count = load.retried_statuses.count(503)
                wait_until(lambda: load.retried_statuses.count(503) > rejected_count + 20, TIMEOUT_S)
                assert tracker.get("/usage")["totals"]["model_calls"]
            load.wait_for_workers()
        load.assert_consistent()


@contextmanager
def simulate_full_disk(tracker):
    """Limit the file size of the tracker's processes, so that a commit's write to the WAL is truncated."""
    processes = psutil.Process(tracker.processes["web"].pid).children()
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    for process in processes:
        process.rlimit(resource.RLIMIT_FSIZE, (100_000, hard))
    try:
        yield
    finally:
        for process in processes:
            process.rlimit(resource.RLIMIT_FSIZE, (soft, hard))
