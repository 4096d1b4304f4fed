"""Sends an intercepted urllib3 request, and builds the response that its caller receives."""

import io
from collections.abc import Generator, Iterator
from functools import partial
from typing import Any

from urllib3 import HTTPResponse
from urllib3.util.request import body_to_chunks

from runtab.integrations.http.request import HttpRequest, normalize_headers
from runtab.integrations.http.sender import HttpResponse, ObserverFactory, Sender
from runtab.integrations.patching import Args, Kwargs, Method

CHUNK_BYTES = 2**16
_DEFAULT_PORTS = {"http": 80, "https": 443}


class Urllib3Sender(Sender):
    """Sends every request of one exchange on the connection that the pool has already taken for it.

    It never preloads a response body, which must pass through the observer.
    """

    def __init__(self, make_request: Method, pool: Any, args: Args, kwargs: Kwargs) -> None:
        self._connection, http_method, self._target = args
        self._make_request = make_request
        self._pool = pool
        self._kwargs: dict[str, Any] = kwargs | {"preload_content": False}
        self._origin = _get_origin(pool) if self._target.startswith("/") else ""  # a proxy receives an absolute URL
        headers = normalize_headers((kwargs.get("headers") or {}).items())
        self.request = HttpRequest(http_method, self._origin + self._target, headers)

    def read_request_body(self) -> bytes:
        chunks = body_to_chunks(self._kwargs.get("body"), self.request.method, CHUNK_BYTES).chunks
        if chunks is None:
            return b""
        body = b"".join(chunk.encode() if isinstance(chunk, str) else chunk for chunk in chunks)
        self._kwargs["body"] = body
        return body

    def send(self, replacement: HttpRequest | None) -> HttpResponse:
        kwargs = self._kwargs
        target = self._target
        self._close_dropped_connection()
        if replacement is not None:
            kwargs = kwargs | {"body": replacement.body, "headers": replacement.headers, "chunked": False}
            target = replacement.url.removeprefix(self._origin)
        http_method = (replacement or self.request).method
        response = self._make_request(self._connection, http_method, target, **kwargs)
        return HttpResponse(response.status, response.headers, response)

    def read_response_body(self, response: HttpResponse) -> bytes:
        response.native._connection = None  # otherwise the end of the body would return it to the pool
        return bytes(response.native.read(decode_content=True))

    def attach_observer(self, response: HttpResponse, create_observer: ObserverFactory) -> Any:
        return _ObservedResponse(response.native, create_observer)

    def build_response(self, status: int, headers: dict[str, str], body: bytes) -> Any:
        response = HTTPResponse(
            io.BytesIO(body),
            headers=headers,
            status=status,
            reason="OK",
            preload_content=False,
            pool=self._pool,
            connection=self._kwargs.get("response_conn"),
            request_url=self._target,
        )
        response.release_conn()  # the pool leaves that to a response whose body is streamed
        return response

    def _close_dropped_connection(self) -> None:
        """The server may have closed an idle connection during admission. The next request then opens a new one."""
        connection = self._connection
        if not (connection.proxy or connection.is_closed or connection.is_connected):
            connection.close()


class _ObservedResponse(HTTPResponse):
    """Reads the body of `source` through an observer.

    Neither `source` nor the observer refers to this object, so it is finalized as soon as the caller drops it.
    """

    def __init__(self, source: Any, create_observer: ObserverFactory) -> None:
        observer = create_observer(self)
        headers = source.headers.copy()
        if observer.edits_body:
            headers.discard("content-encoding")
            headers.discard("content-length")
        else:
            observer.set_content_encoding(headers.get("content-encoding", ""))
        chunks = iter(partial(source.read1, CHUNK_BYTES, decode_content=observer.edits_body), b"")
        super().__init__(
            body=_ChunkReader(observer.wrap_iterator(chunks), source._fp),
            headers=headers,
            status=source.status,
            version=source.version,
            version_string=source.version_string,
            reason=source.reason,
            preload_content=False,
            decode_content=source.decode_content,
            original_response=source._original_response,  # requests reads cookies from it
            retries=source.retries,
            enforce_content_length=False,  # `source` does
            request_url=source.url,
        )
        self.length_remaining = None  # so that reading goes on to the end of the body, which ends the attempt
        self._source = source
        self._observer = observer

    @property
    def connection(self) -> Any:
        return self._source.connection

    def stream(self, amt: int | None = CHUNK_BYTES, decode_content: bool | None = None) -> Generator[bytes]:
        """Yield data as it arrives. The base class would wait for `amt` bytes, since the body is not chunked."""
        while data := self.read1(amt, decode_content):
            yield data

    def read_chunked(self, amt: int | None = None, decode_content: bool | None = None) -> Generator[bytes]:
        return self.stream(amt, decode_content)

    def release_conn(self) -> None:
        self._source.release_conn()

    def shutdown(self) -> None:
        self._source.shutdown()

    def close(self) -> None:
        if "_source" in vars(self):  # `__del__` also calls this after a failed `__init__`
            self._observer.close()
            self._source.close()
            super().close()


class _ChunkReader(io.BufferedIOBase):
    """A binary file that reads from the iterator `chunks`."""

    def __init__(self, chunks: Iterator[bytes], source_file: Any) -> None:
        self._chunks = chunks
        self._source_file = source_file
        self._buffer = io.BytesIO()

    @property
    def fp(self) -> Any:
        """The socket's file, on which botocore sets timeouts."""
        return self._source_file.fp

    def read1(self, size: int | None = -1) -> bytes:
        data = self._buffer.read(size)
        if not data and size != 0:
            self._buffer = io.BytesIO(next(self._chunks, b""))
            data = self._buffer.read(size)
        return data

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            return b"".join(iter(self.read1, b""))
        data = bytearray()
        while len(data) < size and (chunk := self.read1(size - len(data))):
            data += chunk
        return bytes(data)


def _get_origin(pool: Any) -> str:
    host = f"[{pool.host}]" if ":" in pool.host else pool.host
    port = "" if pool.port in (None, _DEFAULT_PORTS.get(pool.scheme)) else f":{pool.port}"
    return f"{pool.scheme}://{host}{port}"
