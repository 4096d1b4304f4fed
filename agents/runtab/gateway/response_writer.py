"""Writes one response to the caller, over ASGI."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import aiohttp

from runtab.gateway.errors import ErrorFormat, GatewayError
from runtab.gateway.forwarding import filter_response_headers

type Send = Callable[[Any], Awaitable[None]]


class ResponseWriter:
    def __init__(self, send: Send, error_format: ErrorFormat) -> None:
        self._send = send
        self._error_format = error_format
        self._has_started = False
        self._is_event_stream = False

    async def relay_response(self, response: aiohttp.ClientResponse, chunks: AsyncIterator[bytes]) -> None:
        """Send the status and headers of `response`, then each of `chunks` as it arrives.

        Unless the body is an event stream, the headers wait for its first chunk, so that an error can replace them.
        """
        headers = filter_response_headers(response.raw_headers, response.headers)
        self._is_event_stream = "event-stream" in response.headers.get("content-type", "")
        if self._is_event_stream:
            await self._start_response(response.status, [*headers, (b"x-accel-buffering", b"no")])
        async for chunk in chunks:
            await self._start_response(response.status, headers)
            await self._send({"type": "http.response.body", "body": chunk, "more_body": True})
        await self._start_response(response.status, headers)
        await self._send({"type": "http.response.body"})

    async def send_body(self, status: int, headers: dict[str, str], body: bytes) -> None:
        headers = headers | {"content-length": str(len(body))}
        await self._start_response(status, [(name.encode(), value.encode()) for name, value in headers.items()])
        await self._send({"type": "http.response.body", "body": body})

    async def send_error(self, error: GatewayError) -> None:
        """Send `error` as the response, or as the last event of a stream that a budget has cut short.

        Any other response that has started is left incomplete, so that the server closes its connection.
        """
        if not self._has_started:
            await self.send_body(error.status, error.headers, error.encode_body(self._error_format))
        elif self._is_event_stream and error.status == 402:
            await self._send({"type": "http.response.body", "body": error.encode_event(self._error_format)})

    async def _start_response(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        if not self._has_started:
            self._has_started = True
            await self._send({"type": "http.response.start", "status": status, "headers": headers})
