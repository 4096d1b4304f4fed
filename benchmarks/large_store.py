"""Fills a store of a large company once, in a directory that is kept, and times every page and read endpoint on it."""

import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import traffic
from benchmarks.harness import BenchmarkContext, measure_seconds, print_results
from benchmarks.http_client import HttpClient, RuntabClient
from benchmarks.ingest import measure_throughput
from benchmarks.reads import AGENT, create_session_cookie, measure_reads, wait_for_workers
from benchmarks.scale import HISTORY_DAYS, create_budgets
from tests.support.services import Postgres, Redis
from tests.support.steps import make_agent_step
from tests.support.tracker import Tracker

TAG_PAIR_COUNT = 15


def fill_store(context: BenchmarkContext) -> None:
    directory = _get_store_directory(context)
    if directory.exists():
        raise SystemExit(f"{directory} already has a store. Delete it, or pass another --store.")
    with _start_stored_tracker(context) as tracker:
        (directory / "cookie").write_text(create_session_cookie(tracker))
        create_budgets(tracker)
        client = RuntabClient(tracker)
        tracker.post("/steps", {"steps": [make_agent_step(AGENT)]})  # a small store may have no other run of it
        batches = traffic.generate_batches(
            context.seed, context.stored_step_count, days=HISTORY_DAYS, population=traffic.LARGE_COMPANY
        )
        bodies = map(traffic.NATIVE.encode_batch, batches)
        elapsed_s = measure_seconds(partial(client.post_batches, traffic.NATIVE, bodies))
        print_results({f"filling with {context.stored_step_count:,} steps (s)": elapsed_s})
        elapsed_s = measure_seconds(partial(wait_for_workers, client))
        print_results({"merging the remaining deltas and building segments (s)": elapsed_s})


def measure_stored_reads(context: BenchmarkContext) -> None:
    directory = _get_store_directory(context)
    if not directory.exists():
        raise SystemExit(f"{directory} has no store. Run the benchmark `fill` first.")
    with _start_stored_tracker(context) as tracker:
        client = RuntabClient(tracker)
        wait_for_workers(client)
        print_results({"analyzing savings (s)": measure_seconds(partial(tracker.run_command, "analyze-savings"))})
        browser = HttpClient(tracker.port, {"Cookie": (directory / "cookie").read_text()})
        print_results(measure_reads(tracker, browser))


def measure_tag_cost(context: BenchmarkContext) -> None:
    """Compare the throughput of the same traffic with three tags a run and with none, each on its own tracker.

    The rounds are short and paired, in alternating order, so that a change in the machine's speed affects both sides.
    """
    samples: dict[bool, list[float]] = {False: [], True: []}
    with ExitStack() as stack:
        clients = {has_tags: RuntabClient(stack.enter_context(context.start_tracker())) for has_tags in samples}
        for index in range(1 + TAG_PAIR_COUNT):
            for has_tags in sorted(samples, reverse=index % 2 == 0):
                population = traffic.SMALL_COMPANY._replace(has_tags=has_tags)
                seed = context.seed + index
                throughput = measure_throughput(clients[has_tags], traffic.NATIVE, seed, 10_000, population=population)
                if index:  # the first pair is a warm-up
                    samples[has_tags].append(throughput)
    print_results({"ingest, no tags (spans/s)": statistics.median(samples[False])})
    print_results({"ingest, three tags (spans/s)": statistics.median(samples[True])})
    costs = [100 * (1 - tagged / untagged) for untagged, tagged in zip(samples[False], samples[True], strict=True)]
    for label, cost in zip(("first quartile", "median", "third quartile"), statistics.quantiles(costs), strict=True):
        print_results({f"cost of the tags, {label} (%)": cost})


def _get_store_directory(context: BenchmarkContext) -> Path:
    if context.store_directory is None:
        raise SystemExit("This benchmark needs --store DIRECTORY.")
    return context.store_directory.resolve() / ("postgres" if context.use_postgres else "sqlite")


@contextmanager
def _start_stored_tracker(context: BenchmarkContext) -> Iterator[Any]:
    directory = _get_store_directory(context)
    with ExitStack() as stack:
        service_urls = {}
        if context.use_postgres:
            postgres = Postgres(directory / "cluster")
            stack.callback(postgres.stop)
            service_urls["database_url"] = postgres.get_url("postgres")
            service_urls["redis_url"] = stack.enter_context(closing(Redis())).url
        tracker = stack.enter_context(Tracker(directory, **service_urls))
        time.sleep(5 if context.use_postgres else 1)  # lets the workers finish starting
        yield tracker
