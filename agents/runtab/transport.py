"""HTTP requests to the tracker, over a connection pool that all threads share."""

import codecs
import queue
from contextlib import suppress
from time import time
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, urlsplit

import orjson

from runtab.internal_errors import is_from_signal_handler, logger

if TYPE_CHECKING:
    from urllib3 import HTTPConnectionPool

MAX_IDLE_CONNECTIONS = 16
MAX_IDLE_S = 30  # a NAT gateway may silently drop an older connection, as while a serverless process is frozen
MAX_RESPONSE_BYTES = 32 * 2**20


class TransportError(Exception):
    """The tracker sent no response, or a status that means "retry later"."""


class Response(NamedTuple):
    status: int
    body: Any  # parsed JSON, or None


class Transport:
    """Sends requests to one tracker. It follows no redirect, which would disclose the key to another address.

    urllib3 is imported when a Transport is created, so a process with no tracker never loads it.
    """

    def __init__(self, url: str, api_key: str) -> None:
        from urllib3.util import parse_url

        from runtab.http_response import HeaderlessResponse

        # The first connection would import this codec on a background thread, and a fork could inherit its lock.
        codecs.lookup("idna")
        self.url = url
        self._response_class = HeaderlessResponse
        self._pool = self._create_pool()
        self._path_prefix = f"{quote(urlsplit(url).path, safe='/%')}/api/v1"
        self._header_lines = (
            f"Host: {parse_url(url).netloc}\r\n"
            f"Authorization: Bearer {quote(api_key, errors='replace')}\r\n"
            "Accept-Encoding: identity\r\n"
            "Content-Type: application/json\r\n"
            "User-Agent: runtab\r\n"
        )
        self._used_at = time()
        self._logged_error_kind = ""

    def request(self, method: str, path: str, body: bytes | None = None, timeout_s: float = 10) -> Response:
        """Send a request to `path`, which is relative to /api/v1. Raise TransportError if it should be retried."""
        import http.client
        import ssl

        import urllib3.exceptions

        if time() - self._used_at > MAX_IDLE_S:
            self.close()
        self._used_at = time()
        message = self._build_message(method, path, body)
        try:
            try:
                response = self._send(message, timeout_s)
            except (ConnectionError, ssl.SSLEOFError, http.client.HTTPException) as error:
                # The server may have closed an idle connection just as it was reused. Every request is idempotent.
                _raise_signal_error(error)
                response = self._send(message, timeout_s)
        except (OSError, UnicodeError, http.client.HTTPException, urllib3.exceptions.HTTPError) as error:
            _raise_signal_error(error)
            raise TransportError(str(error.__cause__ or error) or type(error).__name__) from error
        if response.status in (408, 429) or response.status >= 500:
            raise TransportError(f"HTTP {response.status}")
        return response

    def log_connection_error(self, failure: TransportError | Response) -> None:
        """Log why the tracker cannot be used, unless the last failure was of the same kind."""
        if isinstance(failure, TransportError):
            kind = "unreachable"
            cause = f"cannot reach the tracker at {self.url} ({failure}). Check RUNTAB_URL."
        elif failure.status in (401, 403):
            kind = "unauthorized"
            cause = (
                f"was refused by the tracker at {self.url} (HTTP {failure.status}). "
                "Set RUNTAB_API_KEY to a key with the ingest or admin scope."
            )
        else:
            kind = "not_found"
            cause = f"found no tracker at {self.url} (HTTP {failure.status}). Check RUNTAB_URL."
        if kind != self._logged_error_kind:
            self._logged_error_kind = kind
            logger.warning("runtab %s Steps are kept until they can be sent.", cause)

    def log_recovery(self) -> None:
        if self._logged_error_kind:
            self._logged_error_kind = ""
            logger.info("runtab is sending steps to %s again.", self.url)

    def close(self) -> None:
        """Close the idle connections. A later request opens a new one."""
        old_pool = self._pool
        self._pool = self._create_pool()
        old_pool.close()

    def reset_after_fork(self) -> None:
        """Drop the parent's connections, on which the two processes would read each other's responses."""
        mutex = getattr(self._pool.pool, "mutex", None)  # gevent's queue has none
        if mutex and mutex.locked():
            mutex.release()  # the thread that held it does not exist in the child
        self.close()

    def _create_pool(self) -> HTTPConnectionPool:
        from urllib3 import connection_from_url

        return connection_from_url(self.url, maxsize=MAX_IDLE_CONNECTIONS)

    def _build_message(self, method: str, path: str, body: bytes | None) -> bytes:
        target = self._path_prefix + quote(path, safe="/?&=%")
        length_line = "" if method == "GET" else f"Content-Length: {len(body or b'')}\r\n"
        return f"{method} {target} HTTP/1.1\r\n{self._header_lines}{length_line}\r\n".encode() + (body or b"")

    def _send(self, message: bytes, timeout_s: float) -> Response:
        """Write `message` to a pooled connection. `urlopen` would take more than twice the CPU time."""
        pool = self._pool
        connection: Any = pool._get_conn()
        is_reusable = False
        try:
            connection.timeout = timeout_s
            if connection.is_closed:
                connection.connect()
            connection.sock.settimeout(timeout_s)
            with suppress(ConnectionError):  # a proxy may respond with 413 and disconnect before it has the whole body
                connection.sock.sendall(message)
            with self._response_class(connection.sock) as response:
                response.begin()
                content = response.read(MAX_RESPONSE_BYTES)
                if response.length and len(content) < MAX_RESPONSE_BYTES:
                    raise ConnectionError(f"the response ended {response.length} bytes early")
                is_reusable = response.isclosed() and not response.will_close
        finally:
            if not is_reusable:
                connection.close()
            _return_connection(pool, connection)
        try:
            return Response(response.status, orjson.loads(content))
        except orjson.JSONDecodeError:
            return Response(response.status, None)


def _return_connection(pool: Any, connection: Any) -> None:
    """Keep `connection` if `pool` is open and has room. urllib3's own method logs a warning if it is full."""
    with suppress(queue.Full):
        if (idle_connections := pool.pool) is not None:
            idle_connections.put_nowait(connection)
            return
    connection.close()


def _raise_signal_error(error: BaseException | None) -> None:
    """Re-raise the exception of a host's signal handler, such as TimeoutError, if urllib3 has wrapped it in `error`."""
    while error is not None:
        if is_from_signal_handler(error):
            raise error from None
        error = error.__cause__ or error.__context__
