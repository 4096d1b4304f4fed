"""Sends a caller's request to its upstream, for the SDK's HTTP interceptor."""

from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import aiohttp
from yarl import URL

from runtab.gateway.credentials import Credentials
from runtab.gateway.errors import GatewayError
from runtab.gateway.upstreams import Upstream
from runtab.integrations.attempt import Attempt
from runtab.integrations.http.channel import is_inside_intercepted_request
from runtab.integrations.http.observer import ResponseObserver
from runtab.integrations.http.request import HttpRequest
from runtab.integrations.http.sender import AsyncSender, HttpResponse, ObserverFactory

CONNECT_TIMEOUT_S = 30
READ_TIMEOUT_S = 3600  # a reasoning model may send nothing for many minutes; a caller's own timeout also ends the call


class UpstreamSender(AsyncSender):
    """Adds the provider key to each request at the last moment. Call `close` once the response has been relayed."""

    is_provider_request = True

    def __init__(
        self, session: aiohttp.ClientSession, upstream: Upstream, request: HttpRequest, credentials: Credentials
    ) -> None:
        self.request = request
        self.added_credentials = tuple(credentials.provider_headers.values())
        self.requires_admission = False
        self.observer: ResponseObserver | None = None
        self._session = session
        self._upstream = upstream
        self._credentials = credentials
        self._response: aiohttp.ClientResponse | None = None

    async def read_request_body(self) -> bytes:
        return self.request.body

    async def send(self, replacement: HttpRequest | None) -> HttpResponse:
        request = replacement or self.request
        # The interceptor passes on a body that it cannot parse, which a provider may still accept and bill.
        if self.requires_admission and not is_inside_intercepted_request() and request.parse_body() is None:
            raise GatewayError(400, "invalid_body", "The body of a model call must be a JSON object or a form.")
        url = request.url
        for parameter in self._credentials.provider_parameters:
            url += f"{'&' if '?' in url else '?'}{parameter}"
        try:
            self._response = await self._session.request(
                request.method,
                URL(url, encoded=True),
                headers=request.headers | self._credentials.provider_headers,
                data=request.body or None,
                allow_redirects=False,
                proxy=self._upstream.proxy_url,
            )
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._convert_error(error) from error
        return HttpResponse(self._response.status, self._response.headers, self._response)

    async def read_response_body(self, response: HttpResponse) -> bytes:
        async with response.native:
            return bytes(await response.native.read())

    def attach_observer(self, response: HttpResponse, create_observer: ObserverFactory) -> Any:
        self.observer = create_observer(self)
        if isinstance(attempt := self.observer.attempt, Attempt):
            attempt.update_call({"proxied": True})
            if request_id := response.headers.get("request-id") or response.headers.get("x-request-id"):
                attempt.update_call({"request_id": request_id})
        return response.native

    def iter_body(self, response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        """Yield the body for the caller as it arrives. Raises GatewayError, or BudgetExceeded for a capped reply."""
        chunks = self._iter_upstream_chunks(response)
        return self.observer.wrap_async_iterator(chunks) if self.observer else chunks

    def close(self) -> None:
        """End the call if it is still open, and close its connection unless the whole response has been read."""
        if self.observer:
            self.observer.close()
        if self._response:
            self._response.release()

    async def _iter_upstream_chunks(self, response: aiohttp.ClientResponse) -> AsyncGenerator[bytes]:
        try:
            if response.status >= 400:
                yield self._credentials.mask_all_keys(await response.read())
                return
            while chunk := await response.content.readany():
                yield chunk
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._convert_error(error) from error

    def _convert_error(self, error: Exception) -> GatewayError:
        """Name only the class of `error`, because its message can quote a URL with a key in it."""
        message = f"The gateway's request to the upstream {self._upstream.name} failed: {type(error).__name__}."
        return GatewayError(504 if isinstance(error, TimeoutError) else 502, "upstream_unavailable", message)


def create_session() -> aiohttp.ClientSession:
    """Return a session with no limit on connections, and no state that one caller could leave for another."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("accept", "content-type", "user-agent"),
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S, sock_read=READ_TIMEOUT_S),
    )
