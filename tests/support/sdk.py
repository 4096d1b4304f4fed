"""A loopback server that implements the native protocol, and records what the SDK sends."""

import json
import os
import subprocess
import sys
import textwrap
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from pydantic import TypeAdapter

import runtab
from runtab.core import protocol

KEY = "rt_test"
EMPTY_POLICY = {"version": "1", "budgets": [], "prices": [], "suspended_agents": [], "stopped_runs": {}}

_STEP = TypeAdapter(protocol.Step)


class Request(NamedTuple):
    method: str
    path: str  # with its query
    headers: dict
    body: bytes
    port: int  # the client's, which identifies the connection

    def json(self):
        return json.loads(self.body)


class FakeTracker:
    """To change a response, set `routes["/holds"] = lambda request: (200, {...})`.

    A route may return a dict of headers too. `policy` is what GET /policy returns.
    """

    def __init__(self, spool_directory, prefix="", tls=None):
        self.spool_directory = spool_directory
        self.prefix = prefix
        self.policy = dict(EMPTY_POLICY)
        self.requests = []
        self.received = []
        self.heartbeats = []
        self.validation_errors = []
        self.routes = {
            "/steps": self.accept,
            "/policy": lambda _: (200, self.policy),
            "/heartbeat": self._accept_heartbeat,
        }
        self.closing = threading.Event()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.fake_tracker = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}{prefix}"
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()

    def close(self):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()

    def init(self, **options):
        runtab.init(self.url, KEY, **options)

    def get_steps(self, kind=None):
        """Flush, then return the finished steps, in the order that they arrived."""
        assert runtab.flush(60) == 0
        return self.get_ended_steps(kind)

    def get_step(self, kind=None):
        [only] = self.get_steps(kind)
        return only

    def get_ended_steps(self, kind=None):
        return [step for step in self.received if step["status"] != "running" and kind in (None, step["kind"])]

    def accept(self, request):
        steps = request.json()["steps"]
        for step in steps:
            try:
                _STEP.validate_python(step)
            except ValueError as error:
                self.validation_errors.append(str(error))
        self.received += steps
        return 200, {"accepted": len(steps), "rejected": []}

    def _accept_heartbeat(self, request):
        self.heartbeats.append(request.json())
        return 200, {}

    def hang(self, request):
        """A route that never responds."""
        self.closing.wait()
        return 503, {}

    @property
    def env(self):
        """The environment of a process that reports here."""
        return os.environ | {
            "RUNTAB_URL": self.url,
            "RUNTAB_API_KEY": KEY,
            "RUNTAB_SPOOL_DIR": str(self.spool_directory),
        }

    def run_script(self, script, **env):
        command = [sys.executable, "-c", textwrap.dedent(script)]
        return subprocess.run(command, env=self.env | env, capture_output=True, text=True, timeout=120)


class _Server(ThreadingHTTPServer):
    request_queue_size = 256
    block_on_close = False


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):  # the client disconnected
            super().handle()

    def respond(self):
        fake_tracker = self.server.fake_tracker
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, dict(self.headers), body, self.client_address[1])
        fake_tracker.requests.append(request)
        route = fake_tracker.routes.get(self.path.partition("?")[0].removeprefix(f"{fake_tracker.prefix}/api/v1"))
        status, response, *headers = route(request) if route else (404, {"detail": "Not Found"})
        data = response if isinstance(response, bytes) else json.dumps(response).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(data), **dict(*headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_DELETE = respond

    def log_message(self, *_):
        pass
