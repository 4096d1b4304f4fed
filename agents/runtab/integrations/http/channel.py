"""The connection and credentials of one intercepted request."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import cast
from urllib.parse import urlsplit

from runtab.core.providers.json_utils import JsonObject, dump_json, parse_json
from runtab.integrations.http.request import HttpRequest
from runtab.integrations.http.sender import AsyncSender, HttpResponse, Sender
from runtab.integrations.request_channel import RequestChannel, SideResponse

type Signer = Callable[[HttpRequest], HttpRequest]  # returns the request with a new signature

_sending_channel: ContextVar[Channel | None] = ContextVar("runtab_sending_channel", default=None)


class Channel(RequestChannel):
    """Sends the caller's request, a rewritten form of it, or a side request. The interceptor ignores all of them."""

    def __init__(self, sender: Sender | AsyncSender, request: HttpRequest, signer: Signer | None) -> None:
        self.request = request
        self.signer = signer
        self._sender = sender
        self._is_sending = False  # a task that the transport starts keeps a copy of the context after the request

    @property
    def url(self) -> str:
        return self.request.url

    @property
    def can_sign(self) -> bool:
        return self.signer is not None or not self.request.is_signed

    @property
    def can_rewrite_body(self) -> bool:
        request = self.request
        is_plain_json = request.body and not request.is_multipart and "content-encoding" not in request.headers
        return bool(is_plain_json) and self.can_sign

    @property
    def account_id(self) -> int:
        headers = self.request.headers
        return hash((headers.get("authorization"), headers.get("openai-project"), self._sender.added_credentials))

    def send(self, replacement: HttpRequest | None) -> HttpResponse:
        self._is_sending = True
        try:
            with _sending_channel.set(self):
                return cast(Sender, self._sender).send(replacement and self._sign(replacement))
        finally:
            self._is_sending = False

    async def send_async(self, replacement: HttpRequest | None) -> HttpResponse:
        self._is_sending = True
        try:
            with _sending_channel.set(self):
                return await cast(AsyncSender, self._sender).send(replacement and self._sign(replacement))
        finally:
            self._is_sending = False

    def post_json(self, path: str, document: JsonObject) -> SideResponse:
        assert isinstance(self._sender, Sender)
        response = self.send(self._build_side_request(path, document))
        return SideResponse(response.status, parse_json(self._sender.read_response_body(response)))

    async def post_json_async(self, path: str, document: JsonObject) -> SideResponse:
        assert isinstance(self._sender, AsyncSender)
        response = await self.send_async(self._build_side_request(path, document))
        return SideResponse(response.status, parse_json(await self._sender.read_response_body(response)))

    def _build_side_request(self, path: str, document: JsonObject) -> HttpRequest:
        url = urlsplit(self.request.url)
        query = "&".join(parameter for parameter in url.query.split("&") if parameter != "alt=sse")
        headers = self.request.headers | {"content-type": "application/json", "accept": "application/json"}
        for name in ("content-encoding", "idempotency-key"):
            headers.pop(name, None)
        request = HttpRequest("POST", url._replace(path=path, query=query).geturl(), headers)
        return request.replace_body(dump_json(document))

    def _sign(self, request: HttpRequest) -> HttpRequest:
        return self.signer(request) if self.signer else request


def is_inside_intercepted_request() -> bool:
    """Return whether the caller is the transport of a request that is already intercepted, as aiohttp under httpx."""
    channel = _sending_channel.get()
    return channel is not None and channel._is_sending
