"""Measures the CPU time of recording a tool call, compared with the OpenTelemetry SDK.

Both capture the same arguments and result, and export over HTTP to a fake tracker in another process. They alternate,
in short and long bursts that are each followed by a flush.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import median

from benchmarks.sdk_harness import STEP_MARKER, create_tracer_provider, measure_cpu_time, start_fake_tracker

BURST_COUNTS_BY_SIZE = {20: 101, 500: 21, 20_000: 3}
IMPORT_ROUND_COUNT = 5

_IMPORT_STATEMENTS = {
    "import runtab": "import runtab",
    "import OpenTelemetry's API": "import opentelemetry.trace",
    "import runtab's init, run, agent and tool": "from runtab import agent, init, run, tool",
    "import OpenTelemetry's SDK and exporter": (
        "import opentelemetry.sdk.trace, opentelemetry.exporter.otlp.proto.http.trace_exporter"
    ),
}
_SEARCH_RESULTS = [
    {"title": STEP_MARKER, "snippet": "A budget is a limit on what an agent may spend in a period."},
    {"title": "Second result", "snippet": "A hold sets money aside for one call while it is in flight."},
]


def measure_overhead() -> dict[str, float]:
    """Return the median CPU times of tool calls and of imports. Raise an error if either SDK loses a step."""
    import_times_ms = defaultdict(list)
    with start_fake_tracker() as tracker:
        for _ in range(IMPORT_ROUND_COUNT):
            for label, statement in _IMPORT_STATEMENTS.items():
                script = f"from time import process_time as now; start = now(); {statement}; print(now() - start)"
                import_times_ms[f"{label} (ms)"].append(1000 * tracker.run_python("-c", script))
        step_count = 2 * sum(burst_size * burst_count for burst_size, burst_count in BURST_COUNTS_BY_SIZE.items())
        results: dict[str, float] = tracker.run_python(
            "-m", "benchmarks.sdk_overhead", "--in-process", expected_step_count=step_count
        )
    return results | {label: median(times) for label, times in import_times_ms.items()}


def search_web(query: str, max_results: int = 10) -> list[dict[str, str]]:
    return _SEARCH_RESULTS


def _measure_in_process() -> dict[str, float]:
    """Measure both SDKs in this process, whose environment must point at a fake tracker."""
    import runtab

    runtab.init()
    provider = create_tracer_provider()
    tracer = provider.get_tracer("benchmark")

    def search_web_with_span(query: str, max_results: int) -> object:
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": "search_web",
            "gen_ai.tool.call.arguments": json.dumps({"query": query, "max_results": max_results}),
        }
        with tracer.start_as_current_span("execute_tool search_web", attributes=attributes) as span:
            result = search_web(query, max_results)
            span.set_attribute("gen_ai.tool.call.result", json.dumps(result))
            return result

    def bind_arguments(tool: Callable[..., object]) -> Callable[[], object]:
        return partial(tool, "what is a budget?", max_results=2)

    samples = defaultdict(list)
    with runtab.run("benchmark"), tracer.start_as_current_span("invoke_agent benchmark"):
        for burst_size, burst_count in BURST_COUNTS_BY_SIZE.items():
            for _ in range(burst_count):
                runtab_time = measure_cpu_time(
                    bind_arguments(runtab.tool(search_web)), burst_size, partial(runtab.flush, 120)
                )
                otel_time = measure_cpu_time(
                    bind_arguments(search_web_with_span), burst_size, partial(provider.force_flush, 120_000)
                )
                for scope, runtab_us, otel_us in zip(("caller", "process"), runtab_time, otel_time, strict=True):
                    label = f"tool call in bursts of {burst_size:,}, {scope}"
                    samples[f"{label}: runtab (µs)"].append(runtab_us)
                    samples[f"{label}: OpenTelemetry (µs)"].append(otel_us)
                    samples[f"{label}: ratio"].append(runtab_us / otel_us)
    return {label: median(values) for label, values in samples.items()}


if __name__ == "__main__":
    results = _measure_in_process() if "--in-process" in sys.argv else measure_overhead()
    print(json.dumps(results, indent=2, ensure_ascii=False))
