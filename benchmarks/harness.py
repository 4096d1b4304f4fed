"""What the server benchmarks share: options, tracker startup, timers and output."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.support.services import Postgres, Redis
from tests.support.tracker import Tracker


@dataclass(frozen=True, kw_only=True)
class BenchmarkContext:
    """The options of one benchmark run."""

    seed: int
    use_postgres: bool
    mlflow_executable: Path | None
    stored_step_count: int
    store_directory: Path | None = None
    litellm_environment: Path | None = None

    @contextmanager
    def start_tracker(self) -> Iterator[Any]:
        """Run an empty tracker with default settings and durable commits: embedded, or on PostgreSQL with Celery."""
        with ExitStack() as stack:
            service_urls = {}
            if self.use_postgres:
                service_urls["database_url"] = stack.enter_context(closing(Postgres())).create_database()
                service_urls["redis_url"] = stack.enter_context(closing(Redis())).url
            directory = stack.enter_context(create_temporary_directory())
            tracker = stack.enter_context(Tracker(directory, **service_urls))
            time.sleep(5 if self.use_postgres else 1)  # lets the workers finish starting
            yield tracker


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="runtab-benchmark-", ignore_cleanup_errors=True) as directory:
        yield Path(directory)


def print_results(results: Mapping[str, float]) -> None:
    for label, value in results.items():
        decimal_places = 0 if abs(value) >= 100 else 2
        print(f"  {label:<72} {value:>12,.{decimal_places}f}", flush=True)


def measure_seconds(action: Callable[[], object]) -> float:
    started_s = time.perf_counter()
    action()
    return time.perf_counter() - started_s


def measure_median_ms(action: Callable[[], object], repeat_count: int = 9) -> float:
    """Return the median duration of `action`, after one warm-up call."""
    action()
    return 1000 * statistics.median(measure_seconds(action) for _ in range(repeat_count))


def get_percentile_ms(durations_s: Sequence[float], percentile: float) -> float:
    return 1000 * sorted(durations_s)[int(len(durations_s) * percentile / 100)]
