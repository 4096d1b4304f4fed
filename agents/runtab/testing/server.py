"""The HTTP server of the fake provider."""

import json
import socket
import struct
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from runtab.testing.formats import (
    anthropic,
    bedrock_converse,
    bedrock_invoke,
    gemini,
    gemini_interactions,
    openai_chat,
    openai_decisions,
    openai_embeddings,
    openai_images,
    openai_responses,
    openai_speech,
    openai_transcription,
)
from runtab.testing.jobs import JobStore
from runtab.testing.request_body import parse_request_body
from runtab.testing.script import JsonObject, RawBody, Reply, Request, ScriptedExchange
from runtab.testing.stored_input import COUNT_PATH_PATTERN
from runtab.testing.stream_encoders import EncodedStream
from runtab.testing.websocket import create_session, serve_session

# The first whose `PATH_PATTERN` matches applies.
_WIRE_FORMATS = (
    openai_chat,
    openai_responses,
    openai_embeddings,
    openai_decisions,
    openai_images,
    openai_speech,
    openai_transcription,
    bedrock_converse,
    bedrock_invoke,
    anthropic,
    gemini,
    gemini_interactions,
)


class ProviderServer(ThreadingHTTPServer):
    """Listens on a free loopback port, and passes each parsed request to `run_script`."""

    request_queue_size = 1024

    def __init__(
        self, run_script: Callable[[Request], ScriptedExchange], count_tokens: Callable[[bytes], JsonObject]
    ) -> None:
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.run_script = run_script
        self.jobs = JobStore(run_script)
        self.count_tokens = count_tokens
        self.stopped = threading.Event()
        self.connections: set[socket.socket] = set()

    def stop(self) -> None:
        """Stop serving, interrupt scripted delays and close every open connection."""
        self.stopped.set()
        self.shutdown()
        self.server_close()
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _RequestHandler(BaseHTTPRequestHandler):
    server: ProviderServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        self.server.connections.add(self.connection)
        with suppress(ConnectionError):  # a client may disconnect at any time
            super().handle()
        self.server.connections.discard(self.connection)

    def log_message(self, format: str, *args: object) -> None:
        """Disable the access log."""

    def do_GET(self) -> None:
        path = unquote(urlsplit(self.path).path)
        if self.headers["Upgrade"] and (session := create_session(self.path, self.server.run_script)):
            header_lines = "".join(f"{name}: {value}\r\n" for name, value in self.headers.items())
            self.close_connection = True
            serve_session(self.connection, f"{self.requestline}\r\n{header_lines}\r\n".encode(), session)
        elif (resource := self.server.jobs.get_resource(path)) is not None:
            self._send_body(HTTPStatus.OK, resource, {})
        else:
            self._send_error(HTTPStatus.NOT_FOUND, f"The fake provider has nothing at {path}.")

    def do_POST(self) -> None:
        path = unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if COUNT_PATH_PATTERN.search(path):
            self._send_body(HTTPStatus.OK, self.server.count_tokens(body), {})
            return
        wire_format = next((module for module in _WIRE_FORMATS if module.PATH_PATTERN.search(path)), None)
        try:
            document = parse_request_body(self.headers.get("Content-Type", ""), body)
            if wire_format is None:
                self._create_resource(path, document)
                return
            exchange = self.server.run_script(replace(wire_format.parse_request(path, document), raw_body=body))
        except Exception:  # clients report a 400 immediately, but would retry a 500
            self._send_error(HTTPStatus.BAD_REQUEST, f"The fake provider raised an error:\n{traceback.format_exc()}")
            return

        reply = exchange.reply
        self.server.stopped.wait(reply.delay_s)
        if reply.status != HTTPStatus.OK:
            self._send_error(reply.status, reply.text or f"The script returned status {reply.status}.")
        elif exchange.request.stream:
            self._send_stream(reply, wire_format.build_stream(exchange))
        elif exchange.request.api == "responses" and document.get("background"):
            self._send_body(HTTPStatus.OK, self.server.jobs.store_background_response(exchange), {})
        elif reply.reset_after is not None:
            self._reset_connection()
        else:
            headers = wire_format.build_headers(exchange) if hasattr(wire_format, "build_headers") else {}
            self._send_body(HTTPStatus.OK, wire_format.build_response(exchange), headers)

    def _create_resource(self, path: str, document: JsonObject) -> None:
        if resource := self.server.jobs.create_resource(path, document, f"http://{self.headers['Host']}"):
            self._send_body(HTTPStatus.OK, resource, {})
        else:
            self._send_error(HTTPStatus.NOT_FOUND, f"The fake provider has no endpoint at {path}.")

    def _send_error(self, status: int, message: str) -> None:
        error = {"type": "stand_in_error", "code": status, "message": message}
        self._send_body(status, {"type": "error", "error": error, "message": message}, {})

    def _send_body(self, status: int, document: JsonObject | RawBody, headers: dict[str, str]) -> None:
        if not isinstance(document, RawBody):
            document = RawBody("application/json", json.dumps(document).encode())
        content_type, body = document
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Retry-After-Ms", "1")  # clients retry without their default backoff
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def _send_stream(self, reply: Reply, stream: EncodedStream) -> None:
        """Send one HTTP chunk per frame, with the delays and the reset that `reply` specifies."""
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", stream.content_type)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for frame in stream.frames[: reply.reset_after]:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(frame), frame))
            self.server.stopped.wait(reply.chunk_delay_s)
        if reply.reset_after is None:
            self.wfile.write(b"0\r\n\r\n")
        else:
            self._reset_connection()

    def _reset_connection(self) -> None:
        """Close the socket with a linger time of 0, which sends a TCP reset."""
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True
        self.rfile.close()  # a socket stays open until its file objects are closed
        self.connection.close()
