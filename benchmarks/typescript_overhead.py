"""The CPU time of a tool call that the TypeScript SDK records, side by side with OpenTelemetry JS."""

import json
import os
import statistics
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from benchmarks.harness import BenchmarkContext, create_temporary_directory, print_results

CALL_COUNT = 20_000
ROUND_COUNT = 15
LIBRARIES = ("runtab", "opentelemetry")

_DIRECTORY = Path(__file__).parent / "typescript"
_RESULT_TEXT = b"Why there are two tides a day"
_POLICY = {"version": "1", "budgets": [], "prices": [], "suspended_agents": [], "stopped_runs": {}}


class _Collector(ThreadingHTTPServer):
    """Accepts both libraries' exports, and counts the tool results in them."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _CollectorHandler)
        self.result_counts: list[int] = []


class _CollectorHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Collector

    def do_GET(self) -> None:
        self._send_body(json.dumps(_POLICY).encode())

    def do_POST(self) -> None:
        self.server.result_counts.append(self._read_body().count(_RESULT_TEXT))
        self._send_body(b"" if self.path == "/v1/traces" else b'{"accepted": 0, "rejected": []}')

    def _read_body(self) -> bytes:
        if length := self.headers["Content-Length"]:
            return self.rfile.read(int(length))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:size])
        self.rfile.readline()
        return b"".join(chunks)

    def _send_body(self, body: bytes) -> None:
        self.send_response_only(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def run_benchmark(context: BenchmarkContext) -> None:
    for directory in (_DIRECTORY, _DIRECTORY.parents[1] / "agents" / "typescript"):
        if not (directory / "node_modules").exists():
            subprocess.run(["npm", "ci", "--silent"], cwd=directory, check=True)
    with _Collector() as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        rounds = [[_measure_microseconds(collector, library) for library in LIBRARIES] for _ in range(ROUND_COUNT)]
        collector.shutdown()
    runtab_us, opentelemetry_us = map(statistics.median, zip(*rounds, strict=True))
    ratios = [runtab_round_us / opentelemetry_round_us for runtab_round_us, opentelemetry_round_us in rounds]
    print_results(
        {
            "runtab: CPU microseconds for a tool call, with its export": runtab_us,
            "OpenTelemetry JS: CPU microseconds for a tool call, with its export": opentelemetry_us,
            "runtab / OpenTelemetry JS, median of the rounds (target: at most 0.5)": statistics.median(ratios),
            "the same, lowest round": min(ratios),
            "the same, highest round": max(ratios),
        }
    )


def _measure_microseconds(collector: _Collector, library: str) -> float:
    """Run `library` in a new process, and check that it exported every call of its warm-up and of its timed pass."""
    collector.result_counts.clear()
    with create_temporary_directory() as spool_directory:
        env = {
            "PATH": os.environ["PATH"],
            "RUNTAB_URL": f"http://127.0.0.1:{collector.server_port}",
            "RUNTAB_SPOOL_DIR": str(spool_directory),
        }
        output = subprocess.check_output(["node", _DIRECTORY / "tool-call.ts", library, str(CALL_COUNT)], env=env)
    if (result_count := sum(collector.result_counts)) != 2 * CALL_COUNT:
        raise RuntimeError(f"{library} exported {result_count:,} of {2 * CALL_COUNT:,} tool calls.")
    return float(output)
