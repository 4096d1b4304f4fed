"""The command line of the benchmarks."""

import argparse
import os
import secrets
import signal
from collections.abc import Callable
from pathlib import Path

from benchmarks import (
    alert_delay,
    checkpoints,
    enforcement,
    footprint,
    gateway,
    ingest,
    isolation,
    large_store,
    reads,
    run_pages,
    scale,
    sdk_http,
    sdk_journal,
    sdk_overhead,
    sdk_providers,
    typescript_overhead,
)
from benchmarks.harness import BenchmarkContext, print_results

DATABASES = ("sqlite", "postgres")


def _run_sdk_benchmarks(context: BenchmarkContext) -> None:
    print_results(sdk_overhead.measure_overhead())
    print_results(sdk_providers.measure_overhead())
    print_results(sdk_http.measure_overhead())
    print_results(sdk_journal.measure_overhead())


BENCHMARKS: dict[str, Callable[[BenchmarkContext], None]] = {
    "ingest": ingest.run_benchmark,
    "ingest-variants": ingest.measure_variants,
    "ingest-scaling": ingest.measure_scaling,
    "enforcement": enforcement.run_benchmark,
    "isolation": isolation.run_benchmark,
    "reads": reads.run_benchmark,
    "run-pages": run_pages.run_benchmark,
    "alerts": alert_delay.run_benchmark,
    "footprint": footprint.run_benchmark,
    "scale": scale.run_benchmark,
    "tags": large_store.measure_tag_cost,
    "gateway": gateway.run_benchmark,
    "checkpoints": checkpoints.run_benchmark,
    "sdk": _run_sdk_benchmarks,
    "typescript": typescript_overhead.run_benchmark,
}
# These need --store, so they run only when they are named.
STORE_BENCHMARKS = {"fill": large_store.fill_store, "stored-reads": large_store.measure_stored_reads}


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Time runtab through its public interfaces.")
    parser.add_argument("benchmarks", nargs="*", choices=BENCHMARKS | STORE_BENCHMARKS, help="all by default")
    parser.add_argument("--database", choices=DATABASES, help="both by default")
    parser.add_argument("--mlflow", type=Path, help="the path of the mlflow executable, to measure it side by side")
    parser.add_argument("--litellm", type=Path, help="a virtual environment with litellm[proxy], to measure it too")
    parser.add_argument("--steps", type=int, default=500_000, help="the number of steps that `scale` or `fill` stores")
    parser.add_argument("--store", type=Path, help="the directory that `fill` writes and `stored-reads` reads")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="random by default")
    return parser.parse_args()


def main() -> None:
    options = _parse_arguments()
    databases = [options.database] if options.database else DATABASES
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the exception stops the servers
        signal.signal(signal_number, signal.default_int_handler)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    print(f"seed {options.seed}, {os.cpu_count()} cores")
    for name in options.benchmarks or BENCHMARKS:
        for database in [""] if name in ("sdk", "typescript", "checkpoints") else databases:
            print(f"\n{name} {database}", flush=True)
            context = BenchmarkContext(
                seed=options.seed,
                use_postgres=database == "postgres",
                mlflow_executable=options.mlflow,
                stored_step_count=options.steps,
                litellm_environment=options.litellm,
                store_directory=options.store,
            )
            (BENCHMARKS | STORE_BENCHMARKS)[name](context)


if __name__ == "__main__":
    main()
