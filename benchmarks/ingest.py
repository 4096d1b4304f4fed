"""Measures ingest throughput: spans per second that are stored, priced and visible in usage, compared with MLflow."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import psutil

from benchmarks.harness import BenchmarkContext, measure_seconds, print_results
from benchmarks.http_client import RuntabClient
from benchmarks.mlflow_server import MlflowClient, start_mlflow
from benchmarks.traffic import (
    BATCH_SIZE,
    NATIVE,
    OTLP,
    SMALL_COMPANY,
    STEPS_PER_RUN,
    IngestProtocol,
    Population,
    generate_batches,
)
from tests.support.services import find_free_port

ROUND_COUNT = 5
VISIBILITY_TIMEOUT_S = 600
TAGGED_COMPANY = SMALL_COMPANY._replace(has_tags=True)
IDLE_CORE_FRACTION = 0.3  # an idle tracker's jobs use less, and those with a backlog more
MAX_IDLE_WAIT_S = 20
SMALL_BATCH_SIZE = 40  # a web process keeps a body of this size, and so uses one core

COLD_LABEL = "runtab, the first 20,000 spans after a start"
WARM_LABEL = "runtab, the next 30,000"
UNBATCHED_LABEL = "runtab, one span a request"
MLFLOW_LABEL = "MLflow"
MLFLOW_UNBATCHED_LABEL = "MLflow, one span a request"

type Case = Callable[[int], float]  # takes a seed, and returns spans per second


def run_benchmark(context: BenchmarkContext) -> None:
    """Measure OTLP with three tags on every span: cold, warm and with one span a request."""
    seeds = itertools.count(context.seed)
    with ExitStack() as stack:
        tracker = stack.enter_context(context.start_tracker())
        cases: dict[str, Case] = {
            COLD_LABEL: partial(_measure_after_restart, tracker, step_count=20_000),
            WARM_LABEL: partial(_measure_tracker, tracker, step_count=30_000),
            UNBATCHED_LABEL: partial(_measure_tracker, tracker, step_count=1000, batch_size=1),
        }
        if not context.mlflow_executable:
            _compare_cases(cases, seeds)
            return
        mlflow_client = stack.enter_context(start_mlflow(context.mlflow_executable))
        measure_mlflow = partial(measure_throughput, mlflow_client, OTLP, population=TAGGED_COMPANY)
        cases[MLFLOW_LABEL] = partial(measure_mlflow, step_count=4000)
        cases[MLFLOW_UNBATCHED_LABEL] = partial(measure_mlflow, step_count=200, batch_size=1)
        cases[MLFLOW_LABEL](next(seeds))  # MLflow is always measured warm
        samples = _compare_cases(cases, seeds)
    _print_ratios(COLD_LABEL, samples[COLD_LABEL], samples[MLFLOW_LABEL])
    _print_ratios(WARM_LABEL, samples[WARM_LABEL], samples[MLFLOW_LABEL])
    _print_ratios(UNBATCHED_LABEL, samples[UNBATCHED_LABEL], samples[MLFLOW_UNBATCHED_LABEL])


def measure_variants(context: BenchmarkContext) -> None:
    """Compare OTLP with the native protocol, with deduplication, and with a load that outlasts all deferred work."""
    seeds = itertools.count(context.seed)
    with context.start_tracker() as tracker:
        measure = partial(_measure_tracker, tracker, step_count=30_000)
        measure_mixed = partial(measure, api_key=_create_project_key(tracker, "mixed"))
        measure_mixed(next(seeds), protocol=NATIVE)  # a warm-up, and a second source, which activates deduplication
        cases: dict[str, Case] = {
            "OTLP": measure,
            "native": partial(measure, protocol=NATIVE, api_key=_create_project_key(tracker, "native")),
            "OTLP in a project that the SDK reports to": measure_mixed,
        }
        _compare_cases(cases, seeds)
        print_results({"OTLP, 200,000 spans without a pause (spans/s)": measure(next(seeds), step_count=200_000)})


def measure_scaling(context: BenchmarkContext) -> None:
    """Compare one web process with two, and one project with two, which share no lock. Each has four connections."""
    seeds = itertools.count(context.seed)
    with context.start_tracker() as tracker:
        second_port = find_free_port()
        tracker.start_web("second-web", second_port)
        first_client = RuntabClient(tracker)
        second_clients = {
            "one web process, one project": first_client,
            "two web processes, one project": RuntabClient(tracker, port=second_port),
            "two web processes, two projects": RuntabClient(tracker, _create_project_key(tracker, "two"), second_port),
        }
        cases: dict[str, Case] = {
            label: partial(_measure_concurrent_clients, tracker, [first_client, second_client])
            for label, second_client in second_clients.items()
        }
        for measure_case in cases.values():  # warm-up
            measure_case(next(seeds))
        _compare_cases(cases, seeds)


def measure_throughput(
    client: RuntabClient | MlflowClient,
    protocol: IngestProtocol,
    seed: int,
    step_count: int,
    batch_size: int = BATCH_SIZE,
    population: Population = SMALL_COMPANY,
) -> float:
    """Return spans per second, timed until a query returns every call."""
    bodies = [
        protocol.encode_batch(batch) for batch in generate_batches(seed, step_count, batch_size, population=population)
    ]
    expected_call_count = client.count_calls() + step_count - step_count // STEPS_PER_RUN
    started_s = time.perf_counter()
    client.post_batches(protocol, bodies)
    while client.count_calls() < expected_call_count:
        if time.perf_counter() - started_s > VISIBILITY_TIMEOUT_S:
            raise TimeoutError(f"Fewer than {expected_call_count:,} calls were visible after {VISIBILITY_TIMEOUT_S} s.")
        time.sleep(0.02)
    elapsed_s = time.perf_counter() - started_s
    time.sleep(1.5)  # lets background work finish, so that it does not slow the next measurement
    return step_count / elapsed_s


def _measure_tracker(
    tracker: Any,
    seed: int,
    step_count: int,
    batch_size: int = BATCH_SIZE,
    protocol: IngestProtocol = OTLP,
    api_key: str = "",
) -> float:
    client = RuntabClient(tracker, api_key)
    throughput = measure_throughput(client, protocol, seed, step_count, batch_size, TAGGED_COMPANY)
    _wait_until_idle(tracker)
    return throughput


def _measure_after_restart(tracker: Any, seed: int, step_count: int) -> float:
    tracker.kill()
    tracker.start_web()
    return _measure_tracker(tracker, seed, step_count)


def _measure_concurrent_clients(tracker: Any, clients: list[RuntabClient], seed: int, step_count: int = 8000) -> float:
    """Return the spans per second that are committed while each of `clients` posts an equal share of them."""
    batches = generate_batches(seed, step_count, SMALL_BATCH_SIZE, population=TAGGED_COMPANY)
    bodies = list(map(OTLP.encode_batch, batches))

    def post_share(index: int) -> None:
        clients[index].post_batches(OTLP, bodies[index :: len(clients)])

    with ThreadPoolExecutor(len(clients)) as executor:
        elapsed_s = measure_seconds(lambda: list(executor.map(post_share, range(len(clients)))))
    time.sleep(1.5)
    _wait_until_idle(tracker)
    return step_count / elapsed_s


def _wait_until_idle(tracker: Any, interval_s: float = 0.4) -> None:
    """Wait for the work that the tracker has deferred, which would slow down the next measurement, such as MLflow's."""
    parents = [psutil.Process(process.pid) for process in tracker.processes.values()]
    processes = [*parents, *(child for parent in parents for child in parent.children(recursive=True))]
    for _ in range(int(MAX_IDLE_WAIT_S / interval_s)):
        earlier_cpu_s = _sum_cpu_seconds(processes)
        time.sleep(interval_s)
        if _sum_cpu_seconds(processes) - earlier_cpu_s < IDLE_CORE_FRACTION * interval_s:
            return


def _sum_cpu_seconds(processes: list[psutil.Process]) -> float:
    total_s = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total_s += times.user + times.system
    return total_s


def _create_project_key(tracker: Any, project_name: str) -> str:
    return str(tracker.run_command("create-key", "--project", project_name, "--scope", "admin").stdout.strip())


def _compare_cases(cases: Mapping[str, Case], seeds: Iterator[int]) -> dict[str, list[float]]:
    """Run the cases in alternation, print the median of each, and return all samples."""
    samples: dict[str, list[float]] = {label: [] for label in cases}
    for _ in range(ROUND_COUNT):
        for label, measure_case in cases.items():
            samples[label].append(measure_case(next(seeds)))
    print_results({f"{label}, median (spans/s)": statistics.median(values) for label, values in samples.items()})
    return samples


def _print_ratios(label: str, samples: list[float], mlflow_samples: list[float]) -> None:
    """MLflow's best round is also compared, because it is much faster when its connections reach different workers."""
    median = statistics.median(samples)
    print_results({f"{label}, times MLflow's median": median / statistics.median(mlflow_samples)})
    print_results({f"{label}, times its best round": median / max(mlflow_samples)})
