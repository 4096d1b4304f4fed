"""Passes the body of an aiohttp response through an observer."""

from contextlib import suppress
from typing import Any

from aiohttp import HttpVersion11, StreamReader
from aiohttp.helpers import TimerNoop
from multidict import CIMultiDict, CIMultiDictProxy

from runtab.errors import BudgetExceeded
from runtab.integrations.http.content_encoding import create_decompressor
from runtab.integrations.http.sender import ObserverFactory


class _NoFlowControl:
    """Replaces the protocol of a reader that only receives data when it asks for it."""

    connected = True

    def pause_reading(self) -> None:
        pass

    def resume_reading(self, **kwargs: object) -> None:
        pass


class ObservedStreamReader(StreamReader):
    """Replaces `response.content`. Whenever a read would wait for the network, it pulls from the original reader."""

    def __init__(self, response: Any, create_observer: ObserverFactory) -> None:
        self._source: StreamReader = response.content
        protocol: Any = _NoFlowControl()
        super().__init__(protocol, getattr(self._source, "_low_water", 2**16))
        self._observer = create_observer(self)
        self._observer.set_content_encoding(_get_remaining_encoding(response))
        self._pending_error: BaseException | None = None  # raised once the data before it has been read

    def set_exception(self, exc: BaseException, *args: Any) -> None:
        """Called when the response is released or closed. A body that has fully arrived still reports its usage."""
        with suppress(BudgetExceeded, RuntimeError, TimeoutError):  # another task is reading, or the timeout expired
            if self._source.is_eof() and not self._source.exception():
                while not self._eof:
                    self._receive(self._source.read_nowait())
        self._observer.close()
        self._source.set_exception(exc, *args)
        super().set_exception(exc, *args)

    def read_nowait(self, n: int = -1) -> bytes:
        if not (self._buffer or self._eof) and ((chunk := self._source.read_nowait()) or self._source.at_eof()):
            self._receive(chunk)
        return super().read_nowait(n)

    def is_eof(self) -> bool:
        return self._source.is_eof()

    async def wait_eof(self) -> None:
        await self._source.wait_eof()

    async def _wait(self, func_name: str) -> None:
        if self._pending_error:
            raise self._pending_error
        try:
            self._receive(await self._source.readany())
        except Exception as error:  # a read that is cancelled can be repeated, so it does not end the attempt
            self._pending_error = error
            self.feed_data(self._observer.fail(error))

    def _receive(self, chunk: bytes) -> None:
        """Buffer what the observer returns for `chunk`. An empty one is the end of the body."""
        if chunk:
            self.feed_data(self._observer.feed(chunk))
        else:
            self.feed_data(self._observer.finish())
            self.feed_eof()


async def read_decoded_body(response: Any) -> bytes:
    """Return the whole body of `response`, decompressed, and release its connection."""
    content_encoding = _get_remaining_encoding(response)
    async with response:
        body: bytes = await response.read()
    decompress = create_decompressor(content_encoding)
    return decompress(body) if decompress else body


def build_response(request: Any, status: int, headers: dict[str, str], body: bytes) -> Any:
    """Return a complete response to `request`. Its constructor is not called, because that needs a connection."""
    response = request.response_class.__new__(request.response_class)
    protocol: Any = _NoFlowControl()
    vars(response).update(
        method=request.method,
        version=HttpVersion11,
        status=status,
        reason="OK",
        content=StreamReader(protocol, max(len(body), 2**16), loop=request.loop),
        _real_url=request.original_url,
        _url=request.url,
        _request_info=request.request_info,
        _headers=CIMultiDictProxy(CIMultiDict(headers)),
        _raw_headers=tuple((name.encode(), value.encode()) for name, value in headers.items()),
        _timer=TimerNoop(),
        _cache={},
        _traces=[],
        _loop=request.loop,
    )
    response.content.feed_data(body)
    response.content.feed_eof()
    return response


def _get_remaining_encoding(response: Any) -> str:
    """Return the Content-Encoding of a response that was requested with `auto_decompress=False`, and otherwise ""."""
    is_decompressed = getattr(response.content, "total_compressed_bytes", None) is not None
    return "" if is_decompressed else str(response.headers.get("content-encoding", ""))
