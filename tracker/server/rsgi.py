"""Serves the WSGI application through RSGI, Granian's asynchronous interface.

The event loop receives each body, and only then passes the request to a thread. So a slow upload occupies no thread,
and can time out, neither of which is possible through Granian's WSGI interface.
"""

import asyncio
import sys
from collections.abc import Iterable
from contextlib import closing, suppress
from io import BytesIO
from typing import Any
from wsgiref.types import WSGIApplication, WSGIEnvironment
from wsgiref.util import FileWrapper

from django.http import HttpResponse
from granian.rsgi import RSGIProtocolClosed, RSGIReadError, Scope

from tracker.common.http import OverloadedError, build_error_response, build_retry_response
from tracker.server.hold_fast_path import HoldFastPath
from tracker.server.ingest_fast_path import IngestFastPath
from tracker.server.request_pools import RequestPools
from tracker.server.uploads import TRANSFER_TIMEOUT_S, receive_body

FILE_CHUNK_BYTES = 256 * 1024

_UNPREFIXED_HEADERS = {"content-type": "CONTENT_TYPE", "content-length": "CONTENT_LENGTH"}
_CONSTANT_ENVIRON = {
    "SCRIPT_NAME": "",
    "wsgi.version": (1, 0),
    "wsgi.errors": sys.stderr,
    "wsgi.multithread": True,
    "wsgi.multiprocess": True,
    "wsgi.run_once": False,
    "wsgi.file_wrapper": lambda file, _block_size: FileWrapper(file, FILE_CHUNK_BYTES),
}

type Protocol = Any  # Granian does not export the class of its asyncio protocol
type Headers = list[tuple[str, str]]


class RsgiAdapter:
    """An RSGI application that runs a WSGI application in the threads of `RequestPools`."""

    def __init__(self, application: WSGIApplication) -> None:
        self._application = application
        self._pools = RequestPools()
        self._hold_fast_path = HoldFastPath()
        self._ingest_fast_path = IngestFastPath(self._pools.ingest.executor)

    async def __call__(self, scope: Scope, protocol: Protocol) -> None:
        declared_length = _get_declared_length(scope)
        pool = self._pools.select_pool(scope.path, None if "content-encoding" in scope.headers else declared_length)
        with closing(pool.memory.create_reservation()) as reservation:
            try:
                body = await receive_body(protocol, declared_length, reservation)
            except OverloadedError as error:
                _send_response(protocol, build_retry_response(str(error)))
            except TimeoutError:
                _send_response(protocol, build_error_response("The request body was not received in time.", 408))
            except RSGIReadError:
                _send_response(protocol, build_error_response("The request body is incomplete or malformed.", 400))
            else:
                if await self._hold_fast_path.try_respond(scope, body, protocol):
                    return
                if await self._ingest_fast_path.try_respond(scope, body, protocol):
                    return
                environ = _build_environ(scope)
                environ["wsgi.input"] = BytesIO(body)
                environ["CONTENT_LENGTH"] = str(len(body))
                loop = asyncio.get_running_loop()
                await loop.run_in_executor(pool.executor, self._handle_request, environ, protocol, loop)

    def _handle_request(self, environ: WSGIEnvironment, protocol: Protocol, loop: asyncio.AbstractEventLoop) -> None:
        """Call the application and send its response. Both use one thread, because a stream may read the database."""
        status = 500
        headers: Headers = []

        def start_response(status_line: str, response_headers: Headers, _exc_info: object = None) -> Any:
            nonlocal status, headers
            status = int(status_line[:3])
            headers = response_headers

        chunks: Any = self._application(environ, start_response)
        with closing(chunks):
            if isinstance(chunks, HttpResponse):
                protocol.write_bytes(status, headers, chunks.content)
            else:
                _send_stream(protocol.writer(status, headers), chunks, loop)


def _build_environ(scope: Scope) -> WSGIEnvironment:
    server_name, _, server_port = scope.server.rpartition(":")
    environ: WSGIEnvironment = {
        **_CONSTANT_ENVIRON,
        "REQUEST_METHOD": scope.method,
        "PATH_INFO": scope.path.encode().decode("latin-1"),
        "QUERY_STRING": scope.query_string.encode().decode("latin-1"),
        "SERVER_PROTOCOL": f"HTTP/{scope.http_version}",
        "SERVER_NAME": server_name,
        "SERVER_PORT": server_port,
        "REMOTE_ADDR": scope.client.rpartition(":")[0].strip("[]"),
        "wsgi.url_scheme": scope.scheme,
    }
    for name, value in scope.headers.items():
        if "_" in name:  # it could replace the header that a proxy sets under the same name with hyphens
            continue
        key = _UNPREFIXED_HEADERS.get(name) or f"HTTP_{name.upper().replace('-', '_')}"
        separator = "; " if name == "cookie" else ","
        environ[key] = f"{environ[key]}{separator}{value}" if key in environ else value
    if scope.authority:  # HTTP/2 has no Host header
        environ.setdefault("HTTP_HOST", scope.authority)
    return environ


def _get_declared_length(scope: Scope) -> int | None:
    """Return the length of the body, or None if it is sent in chunks of an unknown total length."""
    if "transfer-encoding" in scope.headers:
        return None
    if content_length := scope.headers.get("content-length"):
        return int(content_length)
    return None if scope.http_version == "2" else 0


def _send_response(protocol: Protocol, response: HttpResponse) -> None:
    protocol.write_bytes(response.status_code, list(response.items()), response.content)


def _send_stream(writer: Any, chunks: Iterable[bytes], loop: asyncio.AbstractEventLoop) -> None:
    """Send `chunks` as fast as the client reads them. After an error, abort, so that the body cannot seem complete."""

    async def write_chunk(chunk: bytes) -> None:
        async with asyncio.timeout(TRANSFER_TIMEOUT_S):
            await writer.write_bytes(chunk)

    with suppress(RSGIProtocolClosed, TimeoutError):
        try:
            for chunk in chunks:
                asyncio.run_coroutine_threadsafe(write_chunk(chunk), loop).result()
        except BaseException:
            writer.abort()
            raise
