"""The gateway's ASGI application."""

import asyncio
from collections.abc import Coroutine, Mapping
from contextlib import closing
from contextvars import Context
from typing import Any

import aiohttp

from runtab.client import get_client
from runtab.core.providers.endpoints import AnyEndpoint, ResultsEndpoint
from runtab.errors import BudgetExceeded
from runtab.gateway.api_keys import KeyIdentity, KeyVerifier
from runtab.gateway.attribution import begin_run_step
from runtab.gateway.credentials import extract_credentials
from runtab.gateway.errors import ErrorFormat, GatewayError
from runtab.gateway.forwarding import build_upstream_request
from runtab.gateway.request_body import Receive, read_body
from runtab.gateway.response_writer import ResponseWriter, Send
from runtab.gateway.target import detect_error_format, find_paid_endpoint, resolve_target
from runtab.gateway.upstream_sender import UpstreamSender
from runtab.gateway.upstreams import HEALTH_PATH, Upstream
from runtab.integrations.http.interceptor import HttpInterceptor
from runtab.integrations.http.request import normalize_headers
from runtab.tracing.step import current_step

_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE")  # not TRACE, whose response would quote the provider key
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)


class Gateway:
    """Forwards `/NAME/...` to the upstream NAME. `runtab.init` must have been called."""

    def __init__(self, upstreams: dict[str, Upstream], session: aiohttp.ClientSession) -> None:
        self._upstreams = upstreams
        self._session = session
        self._key_verifier = KeyVerifier(get_client().config, session)
        self._interceptor = HttpInterceptor()

    async def __call__(self, scope: Mapping[str, Any], receive: Receive, send: Send) -> None:
        headers = normalize_headers(scope["headers"])
        error_format = detect_error_format(scope["path"], headers)
        writer = ResponseWriter(send, error_format)
        try:
            if scope["path"] == HEALTH_PATH:
                await writer.send_body(200, {"content-type": "application/json"}, b'{"status":"ok"}')
            else:
                await self._handle_request(scope, headers, error_format, receive, writer)
        except BudgetExceeded as error:
            await writer.send_error(GatewayError.from_budget_error(error))
        except GatewayError as error:
            await writer.send_error(error)

    async def _handle_request(
        self,
        scope: Mapping[str, Any],
        headers: dict[str, str],
        error_format: ErrorFormat,
        receive: Receive,
        writer: ResponseWriter,
    ) -> None:
        method = scope["method"]
        target = resolve_target(scope["raw_path"].decode("latin-1"), self._upstreams)
        parameters = [parameter for parameter in scope["query_string"].decode("latin-1").split("&") if parameter]
        credentials = extract_credentials(headers, parameters, target.upstream.api_key, error_format)
        identity = await self._key_verifier.verify_key(credentials.runtab_keys[0])
        _check_protocol(method, headers)
        body = await read_body(receive, headers.get("content-encoding", ""))
        if body is None:
            return
        request = build_upstream_request(method, target, parameters, headers, body, credentials)
        endpoint = find_paid_endpoint(method, target, error_format)
        with closing(UpstreamSender(self._session, target.upstream, request, credentials)) as sender:
            if endpoint is None or isinstance(endpoint, ResultsEndpoint):
                await _run_until_disconnect(self._forward_free_request(sender, endpoint, writer), receive)
            else:
                await _run_until_disconnect(self._forward_call(sender, endpoint, writer, headers, identity), receive)

    async def _forward_free_request(
        self, sender: UpstreamSender, endpoint: ResultsEndpoint | None, writer: ResponseWriter
    ) -> None:
        response = (
            await self._interceptor.send_async(sender, endpoint) if endpoint else (await sender.send(None)).native
        )
        await _relay_response(sender, response, writer)

    async def _forward_call(
        self,
        sender: UpstreamSender,
        endpoint: AnyEndpoint,
        writer: ResponseWriter,
        headers: dict[str, str],
        identity: KeyIdentity,
    ) -> None:
        """Forward a paid call inside a run of its own, which ends with the call's outcome."""
        run_step = await begin_run_step(headers, identity)
        current_step.set(run_step)
        sender.requires_admission = True
        try:
            response = await self._interceptor.send_async(sender, endpoint)
            if response.status >= 400:
                run_step.fail(f"HTTP {response.status}", "The upstream returned an error.")
            await _relay_response(sender, response, writer)
        except BaseException as error:
            sender.close()
            # Many clients disconnect at a stream's last event.
            is_complete = sender.observer and sender.observer.attempt.parser.is_stream_done
            run_step.end(None if is_complete and not isinstance(error, BudgetExceeded) else error)
            raise
        run_step.end()


def _check_protocol(method: str, headers: dict[str, str]) -> None:
    if "websocket" in headers.get("upgrade", "").lower():  # at this status, Codex falls back to HTTP
        raise GatewayError(426, "websocket_unsupported", "The runtab gateway forwards HTTP requests, not WebSockets.")
    if method not in _METHODS:
        raise GatewayError(405, "method_not_allowed", f"The method must be one of {', '.join(_METHODS)}.")


async def _relay_response(sender: UpstreamSender, response: aiohttp.ClientResponse, writer: ResponseWriter) -> None:
    if response.status in _REDIRECT_STATUSES:
        # Sent without its Location, to which a client would take its runtab key and an unrecorded call.
        message = "The upstream responded with a redirect, which the gateway does not follow. Correct its URL."
        raise GatewayError(response.status, "upstream_redirect", message)
    await writer.relay_response(response, sender.iter_body(response))


async def _run_until_disconnect(coroutine: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Run `coroutine` in an empty context, and cancel it if the caller disconnects. The body must have been read."""
    task = asyncio.create_task(coroutine, context=Context())
    disconnect = asyncio.ensure_future(receive())
    disconnect.add_done_callback(lambda _: task.cancel())
    try:
        await task
    except asyncio.CancelledError:
        if not disconnect.done():  # the server is shutting down
            raise
    finally:
        disconnect.cancel()
