"""Measures the latency of holds, and the memory of each process, while ingest is saturated and uploads are stalled."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import psutil

from benchmarks.enforcement import request_hold
from benchmarks.harness import BenchmarkContext, get_percentile_ms, measure_seconds, print_results
from benchmarks.http_client import RuntabClient
from benchmarks.traffic import NATIVE, OTLP, IngestProtocol, generate_batches
from tests.support.steps import make_model_step
from tests.support.uploads import stall_upload

DURATION_S = 14  # less than the tracker's read timeout, which ends the stalled uploads
HOLD_INTERVAL_S = 0.02
STALLED_UPLOAD_COUNT = 64
SENDERS_PER_BODY = 2
MAX_SPAN_COUNT = 50_000
NUMBER_COUNT = 15_000_000  # a body of 57 MiB


def run_benchmark(context: BenchmarkContext) -> None:
    [spans] = generate_batches(context.seed, MAX_SPAN_COUNT, MAX_SPAN_COUNT)
    numbers_step = make_model_step(input=[1.5] * NUMBER_COUNT)
    bodies = [(OTLP, OTLP.encode_batch(spans)), (NATIVE, NATIVE.encode_batch([numbers_step]))]
    stop_event = threading.Event()
    status_counts: Counter[int] = Counter()

    def send_until_stopped(protocol: IngestProtocol, body: bytes) -> None:
        headers = {"Authorization": f"Bearer {tracker.key}", "Content-Type": protocol.content_type}
        # httpx would copy the body while it holds the GIL, and so delay this process's timer.
        with closing(HTTPConnection("127.0.0.1", tracker.port, timeout=120)) as connection:
            while not stop_event.is_set():
                connection.request("POST", protocol.path, body, headers)
                response = connection.getresponse()
                response.read()
                status_counts[response.status] += 1
                stop_event.wait(int(response.headers.get("Retry-After", 0)))

    with context.start_tracker() as tracker, ThreadPoolExecutor() as executor, ExitStack() as stack:
        tracker.post("/budgets", {"agent": "held", "period": "day", "limit_usd": "1000", "action": "stop"})
        client = RuntabClient(tracker)
        request_hold(client)
        for _ in range(STALLED_UPLOAD_COUNT):
            stack.enter_context(stall_upload(tracker.port, OTLP.path, declared_bytes=600_000, sent_bytes=300_000))
        stack.callback(stop_event.set)
        senders = [executor.submit(send_until_stopped, *item) for item in bodies * SENDERS_PER_BODY]
        delays_s = []
        peak_bytes = 0
        processes: list[psutil.Process] = []
        deadline_s = time.monotonic() + DURATION_S
        while time.monotonic() < deadline_s:
            delays_s.append(measure_seconds(lambda: request_hold(client)))
            if len(delays_s) % 10 == 1:
                processes = psutil.Process(tracker.processes["web"].pid).children(recursive=True)
            peak_bytes = max(peak_bytes, *(process.memory_info().rss for process in processes))
            time.sleep(HOLD_INTERVAL_S)
        stop_event.set()
        for sender in senders:
            sender.result()
    print_results({f"a hold, p{percentile} (ms)": get_percentile_ms(delays_s, percentile) for percentile in (50, 99)})
    print_results({"peak memory of the largest process (MiB)": peak_bytes / 2**20})
    print_results({f"large bodies with status {status}": count for status, count in sorted(status_counts.items())})
