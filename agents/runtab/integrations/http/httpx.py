"""The integration of httpx and httpx2, which the providers' own libraries use."""

import sys
from datetime import timedelta
from functools import partial
from typing import Any

from runtab.core.providers.endpoints import find_route_endpoint, find_unreadable_endpoint
from runtab.integrations.http.httpx_response import observe_httpx_response
from runtab.integrations.http.interceptor import HttpLibraryIntegration
from runtab.integrations.http.request import HttpRequest, normalize_headers
from runtab.integrations.http.sender import AsyncSender, BaseSender, HttpResponse, ObserverFactory, Sender
from runtab.integrations.patching import Method, replace_on_import


class HttpxIntegration(HttpLibraryIntegration):
    """Wraps the method that hands one request to any transport: below redirects and authentication."""

    name = "httpx"

    def install(self) -> None:
        for module_name in ("httpx", "httpx2"):
            for class_name, is_async in (("Client", False), ("AsyncClient", True)):
                wrap_send = partial(self._wrap_send, is_async=is_async)
                replace_on_import(module_name, f"{class_name}._send_single_request", wrap_send)

    def _wrap_send(self, original: Method, is_async: bool) -> Method:
        def send_single_request(client: object, request: Any) -> Any:
            method = request.method
            path = request.url.raw_path.decode("latin-1").partition("?")[0]
            endpoint = find_route_endpoint(method, path)
            if endpoint is None and method == "POST":
                host = request.url.raw_host.decode("latin-1")
                endpoint = find_unreadable_endpoint(method, path, host, _find_user_agent(request.headers.raw))
            if endpoint is None or (interceptor := self.get_interceptor()) is None:
                return original(client, request)
            if is_async:
                return interceptor.send_async(_AsyncHttpxSender(partial(original, client), request), endpoint)
            return interceptor.send(_HttpxSender(partial(original, client), request), endpoint)

        return send_single_request


def _find_user_agent(raw_headers: list[tuple[bytes, bytes]]) -> str:
    """`Headers.get` would first decode every header, to detect their encoding."""
    for name, value in raw_headers:
        if name.lower() == b"user-agent":
            return value.decode("latin-1")
    return ""


def _get_library(native_request: Any) -> Any:
    """Return httpx or httpx2, whichever built `native_request`."""
    return sys.modules[type(native_request.url).__module__.partition(".")[0]]


def _read_headers(raw_headers: list[tuple[bytes, bytes]]) -> dict[str, str]:
    values_by_name = {name.lower().decode("latin-1"): value.decode("latin-1") for name, value in raw_headers}
    return values_by_name if len(values_by_name) == len(raw_headers) else normalize_headers(raw_headers)


class _BaseHttpxSender(BaseSender):
    def __init__(self, send_request: Method, native_request: Any) -> None:
        headers = _read_headers(native_request.headers.raw)
        self.request = HttpRequest(native_request.method, str(native_request.url), headers)
        self._send_request = send_request
        self._native_request = native_request

    def attach_observer(self, response: HttpResponse, create_observer: ObserverFactory) -> Any:
        observe_httpx_response(response.native, create_observer(response.native))
        return response.native

    def build_response(self, status: int, headers: dict[str, str], body: bytes) -> Any:
        request = self._native_request
        library = _get_library(request)
        response = library.Response(status, headers=headers, stream=library.ByteStream(body), request=request)
        response.elapsed = timedelta()
        return response

    def _build_native_request(self, replacement: HttpRequest) -> Any:
        original = self._native_request
        headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in replacement.headers.items()]
        url = original.url if replacement.url == self.request.url else replacement.url
        # Given a stream, the constructor does not derive the headers again, which takes most of its time.
        stream = _get_library(original).ByteStream(replacement.body)
        request = type(original)(
            replacement.method, url, headers=headers, stream=stream, extensions=original.extensions
        )
        request.read()  # a transport may use `content`
        return request

    def _convert_response(self, native_response: Any) -> HttpResponse:
        native_response.request = self._native_request
        return HttpResponse(native_response.status_code, native_response.headers, native_response)


class _HttpxSender(_BaseHttpxSender, Sender):
    def read_request_body(self) -> bytes:
        return bytes(self._native_request.read())

    def send(self, replacement: HttpRequest | None) -> HttpResponse:
        request = self._build_native_request(replacement) if replacement else self._native_request
        return self._convert_response(self._send_request(request))

    def read_response_body(self, response: HttpResponse) -> bytes:
        try:
            return bytes(response.native.read())
        finally:
            response.native.close()


class _AsyncHttpxSender(_BaseHttpxSender, AsyncSender):
    async def read_request_body(self) -> bytes:
        return bytes(await self._native_request.aread())

    async def send(self, replacement: HttpRequest | None) -> HttpResponse:
        request = self._build_native_request(replacement) if replacement else self._native_request
        return self._convert_response(await self._send_request(request))

    async def read_response_body(self, response: HttpResponse) -> bytes:
        try:
            return bytes(await response.native.aread())
        finally:
            await response.native.aclose()
