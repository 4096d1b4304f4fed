"""Measures the CPU time that journaling adds to a paid step, by recording the same step with and without a charge."""

import json
import sys
from collections import defaultdict
from functools import partial
from statistics import median

from benchmarks.sdk_harness import STEP_MARKER, measure_cpu_time, start_fake_tracker

# A burst of one creates and deletes a journal file for each step, as an agent that waits for a model does.
BURST_COUNTS_BY_SIZE = {1: 101, 500: 11}


def measure_overhead() -> dict[str, float]:
    """Return the median CPU times of free and paid steps. Raise an error if a step is lost."""
    step_count = 2 * sum(burst_size * burst_count for burst_size, burst_count in BURST_COUNTS_BY_SIZE.items())
    with start_fake_tracker() as tracker:
        results: dict[str, float] = tracker.run_python(
            "-m", "benchmarks.sdk_journal", "--in-process", expected_step_count=step_count
        )
    return results


def _measure_in_process() -> dict[str, float]:
    import runtab
    from runtab.tracing.step import Step, serialize_content

    def record_step(is_paid: bool) -> None:
        step = Step("model", "gpt-4o")
        step.output = serialize_content(STEP_MARKER)
        if is_paid:
            step.call = {"model": "gpt-4o", "provider": "openai", "usage": {"input_tokens": 900, "output_tokens": 90}}
        step.end()

    runtab.init()
    samples = defaultdict(list)
    with runtab.run("benchmark"):
        for burst_size, burst_count in BURST_COUNTS_BY_SIZE.items():
            for _ in range(burst_count):
                free_time = measure_cpu_time(partial(record_step, is_paid=False), burst_size, runtab.flush)
                paid_time = measure_cpu_time(partial(record_step, is_paid=True), burst_size, runtab.flush)
                for scope, free_us, paid_us in zip(("caller", "process"), free_time, paid_time, strict=True):
                    samples[f"journaling a paid step in bursts of {burst_size}, {scope} (µs)"].append(paid_us - free_us)
    return {label: median(values) for label, values in samples.items()}


if __name__ == "__main__":
    results = _measure_in_process() if "--in-process" in sys.argv else measure_overhead()
    print(json.dumps(results, indent=2, ensure_ascii=False))
