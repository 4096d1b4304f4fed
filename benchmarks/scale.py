"""Measures a large database with 100 budgets: ingest compared with an empty one, every read, and long-running jobs."""

import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import psutil

from benchmarks import traffic
from benchmarks.enforcement import send_background_traffic
from benchmarks.footprint import get_resident_mib
from benchmarks.harness import (
    BenchmarkContext,
    create_temporary_directory,
    get_percentile_ms,
    measure_seconds,
    print_results,
)
from benchmarks.http_client import RuntabClient
from benchmarks.ingest import ROUND_COUNT, measure_throughput
from benchmarks.reads import create_browser_session, measure_reads, wait_for_workers
from tracker.common.timestamps import DAY_US, HOUR_US, now_us, to_datetime

HISTORY_DAYS = 90
JOB_TIMEOUT_S = 3600

type CompletionCheck = Callable[[], bool]
type JobStarter = Callable[[], CompletionCheck]


def run_benchmark(context: BenchmarkContext) -> None:
    with context.start_tracker() as tracker:
        create_budgets(tracker)
        client = RuntabClient(tracker)
        elapsed_s = measure_seconds(
            partial(client.ingest_traffic, context.seed, context.stored_step_count, HISTORY_DAYS)
        )
        print_results({f"filling with {context.stored_step_count:,} steps (s)": elapsed_s})
        print_results({"analyzing savings (s)": measure_seconds(partial(tracker.run_command, "analyze-savings"))})
        wait_for_workers(client)
        print_results(measure_reads(tracker, create_browser_session(tracker)))
        _compare_ingest(context, client)
        _measure_jobs(context, tracker)


def create_budgets(tracker: Any) -> None:
    for agent in traffic.AGENTS:
        for period in ("hour", "day", "week", "month", "run"):
            tracker.post("/budgets", {"agent": agent, "period": period, "limit_usd": "100000", "action": "stop"})


def _compare_ingest(context: BenchmarkContext, full_client: RuntabClient) -> None:
    empty_samples = []
    full_samples = []
    with context.start_tracker() as empty_tracker:
        empty_client = RuntabClient(empty_tracker)
        for seed in range(context.seed + 1, context.seed + 1 + ROUND_COUNT):
            empty_samples.append(measure_throughput(empty_client, traffic.OTLP, seed, 30_000))
            full_samples.append(measure_throughput(full_client, traffic.OTLP, seed, 30_000))
    empty_throughput = statistics.median(empty_samples)
    full_throughput = statistics.median(full_samples)
    print_results({"ingest, empty (spans/s)": empty_throughput, "ingest, full (spans/s)": full_throughput})
    print_results({"ingest, full as a percentage of empty": 100 * full_throughput / empty_throughput})


def _measure_jobs(context: BenchmarkContext, tracker: Any) -> None:
    """Measure each long-running job during steady ingest, then the import of the export into a stopped tracker."""
    with create_temporary_directory() as directory:
        export_path = directory / "export.jsonl"
        jobs: dict[str, JobStarter] = {
            "repricing a third of the calls": partial(_start_repricing, tracker),
            "verify": partial(_start_command, tracker, "verify"),
            "export": partial(_start_command, tracker, "export", export_path),
            "retention of half the content": partial(_start_retention, tracker),
        }
        for seed, (label, start_job) in enumerate(jobs.items(), start=context.seed + 100):
            with send_background_traffic(RuntabClient(tracker), seed, JOB_TIMEOUT_S) as durations_s:
                _measure_job(label, tracker, start_job)
            print_results({f"{label}: ingest meanwhile, p99 of a request (ms)": get_percentile_ms(durations_s, 99)})
        with context.start_tracker() as target:
            for process_name in list(target.processes):
                target.kill(process_name)
            _measure_job("import", target, partial(_start_command, target, "import", "--replace", export_path))


def _measure_job(label: str, tracker: Any, start_job: JobStarter) -> None:
    """Print a job's duration and peak memory: of its own process if it is a command, or else of the whole tracker."""
    started_s = time.perf_counter()
    is_complete = start_job()
    peak_mib = 0.0
    while not is_complete():
        if time.perf_counter() - started_s > JOB_TIMEOUT_S:
            raise TimeoutError(f"The job {label!r} did not finish within {JOB_TIMEOUT_S} s.")
        processes = [tracker.processes["job"]] if "job" in tracker.processes else tracker.processes.values()
        with suppress(psutil.NoSuchProcess):
            peak_mib = max(peak_mib, get_resident_mib(*processes))
        time.sleep(0.5)
    print_results({f"{label} (s)": time.perf_counter() - started_s, f"{label}: peak memory (MiB)": peak_mib})


def _start_repricing(tracker: Any) -> CompletionCheck:
    tracker.post("/prices", {"model": "gpt-4o", "input_usd_per_million": 2, "output_usd_per_million": 8})
    return lambda: tracker.get("/prices")["repricing_percent"] is None


def _start_retention(tracker: Any) -> CompletionCheck:
    retention_days = HISTORY_DAYS // 2
    tracker.api.patch("/project", json={"retention_days": retention_days}).raise_for_status()
    cutoff = to_datetime(now_us() - retention_days * DAY_US - HOUR_US).isoformat()
    return lambda: tracker.get("/project")["oldest_content_at"] > cutoff


def _start_command(tracker: Any, *arguments: object) -> CompletionCheck:
    tracker.spawn("job", "runtab", *arguments)
    return partial(_poll_command, tracker)


def _poll_command(tracker: Any) -> bool:
    """Return whether the command has exited, and assert that it succeeded if so."""
    exit_code = tracker.processes["job"].poll()
    if exit_code is None:
        return False
    tracker.kill("job")
    assert exit_code == 0, tracker.read_log("job")
    return True
