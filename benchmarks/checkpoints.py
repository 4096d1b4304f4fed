"""Measures what a checkpoint adds to a call, and how a long run's replay time and disk use grow."""

import os
import statistics
import time
from contextlib import suppress
from pathlib import Path

import httpx2
import orjson

import runtab
from benchmarks.harness import BenchmarkContext, create_temporary_directory, print_results

CALL_COUNTS = (250, 1000)
REPLY_BYTES = 400
RESPONSE_BODY = orjson.dumps(
    {
        "model": "gpt-4o",
        "choices": [{"message": {"role": "assistant", "content": "a" * REPLY_BYTES}, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 1000, "completion_tokens": 100},
    }
)


class _Interrupted(Exception):
    pass


@runtab.tool
def search(query: int) -> dict[str, object]:
    return {"query": query, "text": "b" * REPLY_BYTES}


def run_benchmark(context: BenchmarkContext) -> None:
    """The provider is in process and instant. Set TMPDIR to measure another disk, since each result is synced."""
    runtab.init()
    for call_count in CALL_COUNTS:
        with create_temporary_directory() as directory:
            os.environ["RUNTAB_CHECKPOINT_DIR"] = str(directory)
            plain_model_s, plain_tool_s = _run_conversation(call_count, None)
            live_model_s, live_tool_s = _run_conversation(call_count, "benchmark")
            size_bytes = _get_size_bytes(directory)
            replayed_model_s, replayed_tool_s = _run_conversation(call_count, "benchmark")
        new_content_bytes = call_count * (len(RESPONSE_BODY) + REPLY_BYTES)
        print(f" a conversation of {call_count:,} model calls and as many tool calls")
        print_results(
            {
                "added to a model call, median (ms)": _get_added_ms(live_model_s, plain_model_s),
                "added to a tool call, median (ms)": _get_added_ms(live_tool_s, plain_tool_s),
                "replay of every call (ms)": 1000 * sum(replayed_model_s + replayed_tool_s),
                "checkpoint size (KiB)": size_bytes / 1024,
                "checkpoint size over the responses and results": size_bytes / new_content_bytes,
            }
        )


def _run_conversation(call_count: int, checkpoint: str | None) -> tuple[list[float], list[float]]:
    """Return the durations of the model calls and of the tool calls. Each request has all the earlier replies."""
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, content=RESPONSE_BODY))
    messages = [{"role": "user", "content": "Go on."}]
    model_durations_s = []
    tool_durations_s = []
    with httpx2.Client(transport=transport) as client, suppress(_Interrupted), runtab.run("bot", checkpoint=checkpoint):
        for index in range(call_count):
            body = orjson.dumps({"model": "gpt-4o", "messages": messages})
            started_s = time.perf_counter()
            response = client.post("http://provider.test/v1/chat/completions", content=body)
            responded_s = time.perf_counter()
            search(index)
            tool_durations_s.append(time.perf_counter() - responded_s)
            model_durations_s.append(responded_s - started_s)
            messages.append(response.json()["choices"][0]["message"])
        raise _Interrupted  # which keeps the checkpoint
    return model_durations_s, tool_durations_s


def _get_added_ms(durations_s: list[float], baseline_durations_s: list[float]) -> float:
    return 1000 * statistics.median(a - b for a, b in zip(durations_s, baseline_durations_s, strict=True))


def _get_size_bytes(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.glob("*/*"))
