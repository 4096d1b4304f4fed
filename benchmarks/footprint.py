"""Measures startup time, idle memory, and disk usage per span."""

import statistics
import time
from typing import Any

import psutil
import psycopg

from benchmarks.harness import BenchmarkContext, measure_seconds, print_results
from benchmarks.http_client import RuntabClient
from benchmarks.traffic import OTLP

RESTART_COUNT = 5
STEP_COUNT = 200_000
WARM_UP_STEP_COUNT = 60_000


def run_benchmark(context: BenchmarkContext) -> None:
    with context.start_tracker() as tracker:
        startup_times_s = []
        for _ in range(RESTART_COUNT):
            tracker.kill()
            startup_times_s.append(measure_seconds(tracker.start_web))
        print_results({"start to ready, after the first start (s)": statistics.median(startup_times_s)})

        client = RuntabClient(tracker)
        client.ingest_traffic(context.seed + 1, 20, days=0)  # loads the price catalog
        time.sleep(5)
        idle_mib = get_resident_mib(*tracker.processes.values())
        print_results({"idle memory, resident in all of runtab's processes (MiB)": idle_mib})

        client.ingest_traffic(context.seed + 2, WARM_UP_STEP_COUNT, days=3)  # grows SQLite's WAL to its steady size
        time.sleep(3)
        initial_bytes = _get_database_bytes(tracker)
        client.ingest_traffic(context.seed, STEP_COUNT, days=7, protocol=OTLP)
        time.sleep(5)
        print_results({"disk for each span (bytes)": (_get_database_bytes(tracker) - initial_bytes) / STEP_COUNT})


def get_resident_mib(*processes: Any) -> float:
    """Return the total resident memory of `processes` and their descendants."""
    parents = [psutil.Process(process.pid) for process in processes]
    descendants = [child for parent in parents for child in parent.children(recursive=True)]
    return float(sum(process.memory_info().rss for process in (*parents, *descendants)) / 2**20)


def _get_database_bytes(tracker: Any) -> int:
    if url := tracker.env["RUNTAB_DATABASE_URL"]:
        with psycopg.connect(url) as connection:
            return int(connection.execute("SELECT pg_database_size(current_database())").fetchall()[0][0])
    return sum(file.stat().st_size for file in (tracker.directory / "data").iterdir())
