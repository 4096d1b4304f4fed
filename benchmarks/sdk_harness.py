"""What the SDK benchmarks share: a CPU timer, a fake tracker, and an OpenTelemetry provider that exports to it."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

# Every measured step contains this string once, so that the fake tracker can count steps in either protocol.
STEP_MARKER = "First result"

_EMPTY_POLICY = {"version": "1", "budgets": [], "prices": [], "suspended_agents": [], "stopped_runs": {}}


class CpuTime(NamedTuple):
    caller_us: float  # in the calling thread
    process_us: float  # in all threads, until the flush has finished


def measure_cpu_time(operation: Callable[[], object], call_count: int, flush: Callable[[], object]) -> CpuTime:
    """Run `operation` `call_count` times, then `flush`, and return the mean CPU time of one call."""
    thread_started_s = time.thread_time()
    process_started_s = time.process_time()
    for _ in range(call_count):
        operation()
    caller_s = time.thread_time() - thread_started_s
    flush()
    process_s = time.process_time() - process_started_s
    return CpuTime(caller_us=caller_s / call_count * 1e6, process_us=process_s / call_count * 1e6)


def create_tracer_provider() -> TracerProvider:
    """Return a provider that exports to `RUNTAB_URL` in batches."""
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider()
    exporter = OTLPSpanExporter(f"{os.environ['RUNTAB_URL']}/v1/traces")
    provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=100_000))
    return provider


class FakeTracker(ThreadingHTTPServer):
    """Accepts native and OTLP exports, and only counts their steps."""

    env: dict[str, str]
    step_count = 0

    def run_python(self, *arguments: str, expected_step_count: int = 0) -> Any:
        """Run a new interpreter, check that it delivers `expected_step_count` steps, and return the JSON it prints."""
        self.step_count = 0
        output = subprocess.check_output([sys.executable, *arguments], env=self.env, cwd=Path(__file__).parent.parent)
        if self.step_count != expected_step_count:
            raise RuntimeError(f"{' '.join(arguments)} delivered {self.step_count:,} of {expected_step_count:,} steps.")
        return json.loads(output)


@contextmanager
def start_fake_tracker() -> Iterator[FakeTracker]:
    """Run a `FakeTracker` on loopback, with an `env` that points both SDKs at it."""
    with FakeTracker(("127.0.0.1", 0), _RequestHandler) as tracker, tempfile.TemporaryDirectory() as spool_directory:
        threading.Thread(target=tracker.serve_forever, daemon=True).start()
        tracker.env = {name: value for name, value in os.environ.items() if not name.startswith(("OTEL_", "RUNTAB_"))}
        tracker.env |= {"RUNTAB_URL": f"http://127.0.0.1:{tracker.server_port}", "RUNTAB_API_KEY": "rt_benchmark"}
        tracker.env |= {"RUNTAB_SPOOL_DIR": spool_directory, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        try:
            yield tracker
        finally:
            tracker.shutdown()


class _RequestHandler(BaseHTTPRequestHandler):
    server: FakeTracker
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):  # a process that exits during a policy poll resets its connection
            super().handle()

    def do_GET(self) -> None:
        self._send_body(json.dumps(_EMPTY_POLICY).encode())

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path.endswith("/steps"):  # a step that is about to end may also be reported as running
            body = json.dumps([step for step in json.loads(body)["steps"] if step["status"] != "running"]).encode()
        self.server.step_count += body.count(STEP_MARKER.encode())
        self._send_body(b"" if self.path == "/v1/traces" else b'{"rejected": []}')

    def _send_body(self, body: bytes) -> None:
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass
