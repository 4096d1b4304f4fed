"""HTTP and SMTP servers on loopback ports that record the alerts they receive."""

import asyncio
import email
import email.policy
import json
import socket
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from aiosmtpd.controller import Controller

from tests.support.services import find_free_port, wait_until


@dataclass
class ReceivedRequest:
    path: str
    headers: dict  # with lower-case names
    body: bytes
    status: int  # of the response
    received_at: float  # time.monotonic()

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def alerts(self):
        """The alerts that the webhook payload contains in full."""
        return self.json["data"]["alerts"]


class Receiver:
    """While `responding` is clear, it records messages but delays its response. After `stop`, its port is closed."""

    def __init__(self):
        self.port = find_free_port()
        self.responding = threading.Event()
        self.responding.set()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.responding.set()
        self.stop()


class HttpReceiver(Receiver):
    """Responds to every POST with `status` and `response_headers`."""

    def __init__(self, tls_context=None):
        self.requests = []
        self.status = 200
        self.response_headers = {}
        super().__init__()
        self._tls_context = tls_context
        self._server = None
        scheme = "https" if tls_context else "http"
        self.url = f"{scheme}://127.0.0.1:{self.port}/hook"

    def start(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), _Handler)
        self._server.receiver = self
        if self._tls_context:
            self._server.socket = self._tls_context.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def stop(self):
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None

    @property
    def alerts(self):
        """Every alert in a request that got a 2xx response, including duplicates."""
        return [alert for request in self.requests if request.status < 300 for alert in request.alerts]

    def wait(self, count=1, timeout_s=30):
        """Wait until there are at least `count` requests, and return them."""
        wait_until(lambda: len(self.requests) >= count, timeout_s, every_s=0.01)
        return self.requests


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        receiver = self.server.receiver
        body = self.rfile.read(int(self.headers["Content-Length"]))
        headers = {name.lower(): value for name, value in self.headers.items()}
        status = receiver.status
        receiver.requests.append(
            ReceivedRequest(path=self.path, headers=headers, body=body, status=status, received_at=time.monotonic())
        )
        receiver.responding.wait(60)
        self.send_response(status)
        for name, value in {"Content-Length": "0", **receiver.response_headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def handle(self):
        with suppress(OSError):  # the client timed out or was killed
            super().handle()

    def log_message(self, *_):
        pass


class SmtpReceiver(Receiver):
    """Records each parsed message in `mails`. `options` are passed to aiosmtpd."""

    def __init__(self, **options):
        self.mails = []
        self.recipients = []
        self.times = []
        self.reply = "250 OK"
        super().__init__()
        self._options = options
        self._controller = None
        # The body of a POST /channels that creates a channel to this server.
        self.channel = {
            "kind": "email",
            "url": f"smtp://127.0.0.1:{self.port}",
            "sender": "runtab@example.com",
            "recipients": ["ops@example.com"],
        }

    def start(self):
        self._controller = Controller(
            self, "127.0.0.1", self.port, server_hostname="mail.test", ready_timeout=30, **self._options
        )
        self._controller.start()

    def stop(self):
        if self._controller:
            self._controller.stop()
            self._controller = None

    async def handle_DATA(self, server, session, envelope):
        self.times.append(time.monotonic())
        self.recipients.append(envelope.rcpt_tos)
        self.mails.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        await asyncio.to_thread(self.responding.wait, 60)
        return self.reply

    def wait(self, count=1, timeout_s=30):
        wait_until(lambda: len(self.mails) >= count, timeout_s, every_s=0.01)
        return self.mails


@contextmanager
def serve_endless_response(prefix, chunk, interval_s):
    """Yield a port that sends one client `prefix`, and then `chunk` repeatedly: at most 6,000 times or 10 MB."""

    def send_chunks():
        with suppress(OSError), listener.accept()[0] as connection:
            connection.sendall(prefix)
            for _ in range(min(6000, 10**7 // len(chunk))):
                connection.sendall(chunk)
                time.sleep(interval_s)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=send_chunks, daemon=True).start()
        yield listener.getsockname()[1]
