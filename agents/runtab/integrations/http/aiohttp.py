"""The integration of aiohttp, which google-genai, LiteLLM and aiobotocore use for asynchronous calls."""

import copy
from types import ModuleType
from typing import Any

from runtab.core.providers.endpoints import find_endpoint
from runtab.integrations.http.interceptor import HttpLibraryIntegration
from runtab.integrations.http.request import HttpRequest, normalize_headers
from runtab.integrations.http.sender import AsyncSender, HttpResponse, ObserverFactory
from runtab.integrations.patching import Method, patch_on_import, replace_on_import
from runtab.internal_errors import logger


class AiohttpIntegration(HttpLibraryIntegration):
    """Appends a client middleware to each request. The last one runs below redirects and the host's own retries."""

    name = "aiohttp"

    def install(self) -> None:
        patch_on_import("aiohttp", self._patch_session)

    def _patch_session(self, module: ModuleType) -> None:
        if hasattr(module, "ClientMiddlewareType"):
            replace_on_import("aiohttp", "ClientSession._request", self._wrap_request)
        else:
            logger.warning("runtab cannot record or limit calls made with aiohttp before 3.12. Upgrade aiohttp.")

    def _wrap_request(self, original: Method) -> Method:
        from aiohttp.hdrs import USER_AGENT  # found faster than a plain string

        def send(request: Any, handler: Method) -> Any:
            url = request.url
            user_agent = request.headers.get(USER_AGENT, "")
            endpoint = find_endpoint(request.method, url.raw_path, url.raw_host or "", user_agent)
            if endpoint and (interceptor := self.get_interceptor()):
                return interceptor.send_async(_AiohttpSender(handler, request), endpoint)
            return handler(request)

        own_middlewares = (send,)

        def request(*args: Any, **kwargs: Any) -> Any:
            if self.is_enabled:
                middlewares = kwargs.get("middlewares")
                if middlewares is None:
                    middlewares = args[0]._middlewares
                kwargs["middlewares"] = (*middlewares, send) if middlewares else own_middlewares
            return original(*args, **kwargs)

        return request


class _AiohttpSender(AsyncSender):
    def __init__(self, handler: Method, native_request: Any) -> None:
        headers = normalize_headers(native_request.headers.items())
        self.request = HttpRequest(native_request.method, str(native_request.url), headers)
        self._handler = handler
        self._native_request = native_request

    async def read_request_body(self) -> bytes:
        payload = self._native_request.body
        return bytes(await payload.as_bytes()) if payload else b""  # a payload can be written after `as_bytes`

    async def send(self, replacement: HttpRequest | None) -> HttpResponse:
        response = await self._handler(self._build_native_request(replacement) if replacement else self._native_request)
        return HttpResponse(response.status, response.headers, response)

    async def read_response_body(self, response: HttpResponse) -> bytes:
        from runtab.integrations.http.aiohttp_response import read_decoded_body  # imports aiohttp

        return await read_decoded_body(response.native)

    def attach_observer(self, response: HttpResponse, create_observer: ObserverFactory) -> Any:
        from runtab.integrations.http.aiohttp_response import ObservedStreamReader

        response.native.content = ObservedStreamReader(response.native, create_observer)
        return response.native

    def build_response(self, status: int, headers: dict[str, str], body: bytes) -> Any:
        from runtab.integrations.http.aiohttp_response import build_response

        return build_response(self._native_request, status, headers, body)

    def _build_native_request(self, replacement: HttpRequest) -> Any:
        """Return a copy, because aiohttp takes the body for a redirect from the original."""
        request = copy.copy(self._native_request)
        request.method = replacement.method
        request.url = type(request.url)(replacement.url, encoded=True)
        request.headers = type(request.headers)(replacement.headers)
        request.chunked = None
        request.compress = None
        request._body = None
        request.update_body_from_data(replacement.body)
        return request
