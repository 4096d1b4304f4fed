"""Measures the latency that the gateway adds under a blocking budget, and its memory with many open streams."""

import resource
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import orjson
import psutil

from benchmarks.harness import BenchmarkContext, measure_seconds, print_results
from benchmarks.http_client import HttpClient
from benchmarks.litellm_proxy import start_litellm
from tests.support.gateway import start_gateway

CALL_COUNT = 200
WARM_UP_CALL_COUNT = 20
IDLE_S = 0.03  # between calls, so that one server's background work does not delay another's call
STREAM_COUNT = 1000
CHAT_PATH = "/v1/chat/completions"

_MESSAGES = [{"role": ("user", "assistant")[index % 2], "content": f"{index} " + "word " * 380} for index in range(21)]
_REQUEST = {"model": "gpt-4o", "max_tokens": 300, "messages": _MESSAGES}  # 40 KB
_RESPONSE = {
    "id": "chatcmpl-1",
    "object": "chat.completion",
    "created": 1,
    "model": "gpt-4o",
    "choices": [{"index": 0, "message": {"role": "assistant", "content": "Hello."}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 8000, "completion_tokens": 2, "total_tokens": 8002},
}
_FIRST_EVENT = b'data: {"id":"chatcmpl-1","choices":[{"index":0,"delta":{"content":"Hello"}}]}\n\n'


class _UpstreamHandler(BaseHTTPRequestHandler):
    """Responds at once. A stream gets one event, and stays open until its client closes it."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        if b'"stream":true' in self.rfile.read(int(self.headers["Content-Length"])):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n" + _FIRST_EVENT)
        else:
            body = orjson.dumps(_RESPONSE)
            headers = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n" % len(body)
            self.wfile.write(headers + body)


def run_benchmark(context: BenchmarkContext) -> None:
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(4 * STREAM_COUNT, hard_limit), hard_limit))
    with ExitStack() as stack:
        upstream_port = stack.enter_context(_start_upstream())
        upstream_url = f"http://127.0.0.1:{upstream_port}"
        tracker = stack.enter_context(context.start_tracker())
        tracker.post("/budgets", {"period": "day", "limit_usd": "10000", "action": "stop"})
        gateway = stack.enter_context(start_gateway(tracker, upstream_url))
        gateway_port = urlsplit(gateway.url).port or 0
        headers = {"X-Runtab-Key": tracker.key, "Authorization": "Bearer stand-in"}
        targets = {
            "direct": (HttpClient(upstream_port, {}), CHAT_PATH),
            "runtab": (HttpClient(gateway_port, headers), f"/openai{CHAT_PATH}"),
        }
        with ExitStack() as peer_stack:
            if context.litellm_environment:
                litellm_client = peer_stack.enter_context(start_litellm(context.litellm_environment, upstream_url))
                targets["LiteLLM"] = (litellm_client, CHAT_PATH)
            added_ms = _measure_added_latencies_ms(targets)
        print_results({f"{name}: added to a 40 KB request, median (ms)": value for name, value in added_ms.items()})
        if "LiteLLM" in added_ms:
            print_results({"runtab's over LiteLLM's": added_ms["runtab"] / added_ms["LiteLLM"]})

        process = psutil.Process(gateway.process.pid)
        print_results({"gateway memory with no open stream (MiB)": process.memory_info().rss / 2**20})
        for _ in range(STREAM_COUNT):
            stack.enter_context(closing(_open_stream(gateway_port, headers)))
        label = f"with {STREAM_COUNT:,} open streams of 40 KB requests, each with a hold (MiB)"
        print_results({label: process.memory_info().rss / 2**20})


@contextmanager
def _start_upstream() -> Iterator[int]:
    with ThreadingHTTPServer(("127.0.0.1", 0), _UpstreamHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def _measure_added_latencies_ms(targets: dict[str, tuple[HttpClient, str]]) -> dict[str, float]:
    """Call the `targets` in turn, and return each one's median latency less that of the direct one."""
    body = orjson.dumps(_REQUEST)
    durations_s: dict[str, list[float]] = {name: [] for name in targets}
    for _ in range(WARM_UP_CALL_COUNT + CALL_COUNT):
        for name, (client, path) in targets.items():
            durations_s[name].append(measure_seconds(partial(client.send_request, path, body)))
            time.sleep(IDLE_S)
    medians_ms = {name: 1000 * statistics.median(values[WARM_UP_CALL_COUNT:]) for name, values in durations_s.items()}
    direct_ms = medians_ms.pop("direct")
    return {name: median_ms - direct_ms for name, median_ms in medians_ms.items()}


def _open_stream(port: int, headers: dict[str, str]) -> HTTPConnection:
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("POST", f"/openai{CHAT_PATH}", orjson.dumps(_REQUEST | {"stream": True}), headers)
    if (first_chunk := connection.getresponse().read1()) != _FIRST_EVENT:
        raise RuntimeError(f"The stream began with {first_chunk[:300]!r}.")
    return connection
