"""Measures the CPU time that recording adds to a model call, compared with OpenInference's instrumentor.

The real openai client gets its responses from an in-memory transport, so that only CPU time remains. Samples
alternate between the uninstrumented client and each library, and a library's overhead is its sample minus the
adjacent uninstrumented one. Both libraries keep their defaults, capture content, and export over HTTP to a fake
tracker in another process.
"""

import itertools
import json
import logging
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple

from benchmarks.sdk_harness import STEP_MARKER, CpuTime, create_tracer_provider, measure_cpu_time, start_fake_tracker

if TYPE_CHECKING:
    import httpx2

HISTORY_LENGTH = 200
CHUNK_COUNT = 500
CALLS_PER_SAMPLE = 5
ROUND_COUNT = 21

_TEXT = "A budget is a limit on what an agent may spend in a period, and a hold sets money aside for a call. " * 3
_COMMON_RESPONSE_FIELDS = {"id": STEP_MARKER, "created": 1, "model": "gpt-4o"}
_USAGE = {"prompt_tokens": 16_000, "completion_tokens": CHUNK_COUNT, "total_tokens": 16_000 + CHUNK_COUNT}


class _Workload(NamedTuple):
    operation: Callable[[], object]
    unit_count: int = 1  # the CPU time of one operation is divided by this


def measure_overhead() -> dict[str, float]:
    """Return the median CPU times. Raise an error if either library loses a call."""
    # One call that records the initial history, then two libraries on three workloads.
    step_count = 1 + 2 * 3 * ROUND_COUNT * CALLS_PER_SAMPLE
    with start_fake_tracker() as tracker:
        results: dict[str, float] = tracker.run_python(
            "-m", "benchmarks.sdk_providers", "--in-process", expected_step_count=step_count
        )
    return results


def _build_exchange(index: int) -> list[dict[str, Any]]:
    """Return the four messages of one iteration of an agent loop."""
    call = {"id": f"call_{index}", "type": "function", "function": {"name": "search", "arguments": '{"q": "holds"}'}}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": _TEXT},
        {"role": "assistant", "content": _TEXT},
        {"role": "user", "content": f"Question {index}. {_TEXT}"},
    ]


def _build_transport() -> httpx2.MockTransport:
    """Return a transport that responds with a fixed completion, streamed if the header `x-kind` is `stream`."""
    import httpx2

    choice = {"index": 0, "message": {"role": "assistant", "content": _TEXT}, "finish_reason": "stop"}
    completion_body = json.dumps(
        {**_COMMON_RESPONSE_FIELDS, "object": "chat.completion", "choices": [choice], "usage": _USAGE}
    ).encode()
    deltas = [{"role": "assistant", "content": ""}, *[{"content": " word"}] * (CHUNK_COUNT - 2)]
    events: list[dict[str, Any]] = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    events.append({"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}], "usage": _USAGE})
    frames = [
        f"data: {json.dumps({**_COMMON_RESPONSE_FIELDS, 'object': 'chat.completion.chunk', **event})}\n\n".encode()
        for event in events
    ]

    def handle_request(request: httpx2.Request) -> httpx2.Response:
        if request.headers["x-kind"] == "stream":  # one chunk per read, as from a real provider
            return httpx2.Response(200, content=iter(frames), headers={"content-type": "text/event-stream"})
        return httpx2.Response(200, content=completion_body, headers={"content-type": "application/json"})

    return httpx2.MockTransport(handle_request)


def _build_workloads() -> dict[str, _Workload]:
    """Return the workloads by label. This makes one call, which records the initial history."""
    import httpx2
    import openai

    client = openai.OpenAI(
        api_key="none", base_url="http://127.0.0.1/v1", http_client=httpx2.Client(transport=_build_transport())
    )
    indexes = itertools.count()
    history = [message for _ in range(HISTORY_LENGTH // 4 - 1) for message in _build_exchange(next(indexes))]

    def create_completion(messages: list[Any], kind: str = "complete") -> Any:
        return client.chat.completions.create(
            model="gpt-4o", messages=messages, stream=kind == "stream", extra_headers={"x-kind": kind}
        )

    def consume_stream() -> None:
        for _ in create_completion([{"role": "user", "content": _TEXT}], "stream"):
            pass

    create_completion(history)
    return {
        f"call that adds to a {HISTORY_LENGTH}-message history": _Workload(
            lambda: create_completion([*history, *_build_exchange(next(indexes))])
        ),
        f"call with {HISTORY_LENGTH} new messages": _Workload(
            lambda: create_completion([*_build_exchange(next(indexes)), *history])
        ),
        "stream chunk": _Workload(consume_stream, unit_count=CHUNK_COUNT),
    }


def _measure_in_process() -> dict[str, float]:
    """Measure both libraries in this process, whose environment must point at a fake tracker."""
    import httpx2
    from openinference.instrumentation.openai import OpenAIInstrumentor

    import runtab

    # OpenInference would be slowed by a warning for each attribute over OpenTelemetry's limit of 128.
    logging.getLogger("opentelemetry.attributes").disabled = True
    original_send = vars(httpx2.Client)["_send_single_request"]
    runtab.init()
    patched_send = vars(httpx2.Client)["_send_single_request"]
    provider = create_tracer_provider()
    instrumentor = OpenAIInstrumentor()

    def measure_sample(operation: Callable[[], object], send: object, flush: Callable[[], object]) -> CpuTime:
        httpx2.Client._send_single_request = send  # type: ignore[method-assign, assignment]
        return measure_cpu_time(operation, CALLS_PER_SAMPLE, flush)

    samples = defaultdict(list)
    with runtab.run("benchmark"):
        for name, (operation, unit_count) in _build_workloads().items():
            for _ in range(ROUND_COUNT):
                cpu_times = {"runtab": measure_sample(operation, patched_send, partial(runtab.flush, 120))}
                baseline = measure_sample(operation, original_send, lambda: None)
                instrumentor.instrument(tracer_provider=provider)
                cpu_times["OpenInference"] = measure_sample(
                    operation, original_send, partial(provider.force_flush, 120_000)
                )
                instrumentor.uninstrument()
                samples[f"{name}: the client alone (µs)"].append(baseline.caller_us / unit_count)
                for library, cpu_time in cpu_times.items():
                    for scope, total_us, baseline_us in zip(("caller", "process"), cpu_time, baseline, strict=True):
                        samples[f"{name}, {scope}: {library} adds (µs)"].append((total_us - baseline_us) / unit_count)
    results = {name: median(values) for name, values in samples.items()}
    for name in [name.removesuffix("runtab adds (µs)") for name in results if "runtab" in name]:
        results[f"{name}ratio"] = results[f"{name}runtab adds (µs)"] / results[f"{name}OpenInference adds (µs)"]
    return dict(sorted(results.items()))


if __name__ == "__main__":
    results = _measure_in_process() if "--in-process" in sys.argv else measure_overhead()
    print(json.dumps(results, indent=2, ensure_ascii=False))
