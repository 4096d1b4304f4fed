"""Decides which HTTP requests are model calls, and holds the state that the HTTP libraries' integrations share."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from runtab.client import get_client
from runtab.core.providers import openai_chat, unreadable
from runtab.core.providers.endpoints import (
    UNREADABLE_FORMAT,
    AnyEndpoint,
    BatchEndpoint,
    Endpoint,
    ResultsEndpoint,
    build_unreadable_endpoint,
)
from runtab.core.providers.json_utils import JsonObject
from runtab.core.providers.provider_detection import detect_provider_id
from runtab.core.providers.recognition import BEDROCK_SIGNATURE_SCOPE, is_model_request
from runtab.integrations.attempt import Attempt
from runtab.integrations.base import Integration
from runtab.integrations.http.channel import Channel, Signer, is_inside_intercepted_request
from runtab.integrations.http.exchange import Exchange
from runtab.integrations.http.job_exchanges import BatchResolver, observe_results
from runtab.integrations.http.sender import AsyncSender, BaseSender, Sender
from runtab.integrations.http.usage_option import Server, create_usage_option
from runtab.integrations.streaming import OpenStreams
from runtab.internal_errors import suppress_internal_errors
from runtab.tracing.step import get_parent_step, has_checkpoint

if TYPE_CHECKING:
    from runtab.integrations.http.replay import CheckpointedRequest

_MAX_SIGNERS = 1024

_client = get_client()


class HttpInterceptor(Integration):
    """Patches nothing itself. Each HTTP library's integration passes it the requests that `find_endpoint` matches."""

    name = "http"

    def __init__(self) -> None:
        super().__init__()
        self.open_streams = OpenStreams()
        self._rejecting_servers: set[Server] = set()  # those that reject `include_usage`
        self._signers: dict[str, Signer] = {}  # by the Authorization header that each has produced

    def install(self) -> None:
        pass

    def reset_after_fork(self) -> None:
        self.open_streams.reset_after_fork()

    def send(self, sender: Sender, endpoint: AnyEndpoint) -> Any:
        """Send the request of `sender`, as a recorded and limited call if it is one. Return the library's response."""
        if isinstance(endpoint, ResultsEndpoint):
            response = Channel(sender, sender.request, None).send(None)
            return observe_results(sender, response, endpoint, self.open_streams)
        checkpointed = _reserve_request(sender, sender.read_request_body()) if has_checkpoint() else None
        if checkpointed and checkpointed.is_stored:
            return checkpointed.build_stored_response(sender)
        body = b"" if _is_unreadable(endpoint) else sender.read_request_body()
        call_endpoint = endpoint if isinstance(endpoint, Endpoint) else None
        if isinstance(endpoint, BatchEndpoint):
            call_endpoint = BatchResolver(endpoint, sender.request.attach_body(body)).resolve_endpoint(sender)
        if call_endpoint and (exchange := self._create_exchange(sender, call_endpoint, body)):
            return exchange.run(sender, checkpointed)
        return sender.send(None).native

    async def send_async(self, sender: AsyncSender, endpoint: AnyEndpoint) -> Any:
        if isinstance(endpoint, ResultsEndpoint):
            response = await Channel(sender, sender.request, None).send_async(None)
            return observe_results(sender, response, endpoint, self.open_streams)
        checkpointed = _reserve_request(sender, await sender.read_request_body()) if has_checkpoint() else None
        if checkpointed and checkpointed.is_stored:
            return checkpointed.build_stored_response(sender)
        body = b"" if _is_unreadable(endpoint) else await sender.read_request_body()
        call_endpoint = endpoint if isinstance(endpoint, Endpoint) else None
        if isinstance(endpoint, BatchEndpoint):
            resolver = BatchResolver(endpoint, sender.request.attach_body(body))
            call_endpoint = await resolver.resolve_endpoint_async(sender)
        if call_endpoint and (exchange := self._create_exchange(sender, call_endpoint, body)):
            return await exchange.run_async(sender, checkpointed)
        return (await sender.send(None)).native

    def add_signer(self, authorization: str, signer: Signer) -> None:
        """Let the request with the header value `authorization` be signed again, after it has been rewritten."""
        if len(self._signers) >= _MAX_SIGNERS:
            with suppress(KeyError, RuntimeError, StopIteration):  # another thread may change the dictionary
                del self._signers[next(iter(self._signers))]
        self._signers[authorization] = signer

    def _create_exchange(self, sender: Sender | AsyncSender, endpoint: Endpoint, body: bytes) -> Exchange | None:
        """Return the exchange of a model call, or None if it is another API's, or an enclosing block stands for it."""
        with suppress_internal_errors:
            request = sender.request.attach_body(body)
            document = request.parse_body()
            # A provider may accept another encoding. The gateway's sender rejects such a body itself.
            if document is None and not sender.is_provider_request and _is_provider_request(sender):
                endpoint = build_unreadable_endpoint(request.method, urlsplit(request.url).path, endpoint.provider)
                document = {}
            if document is None:
                return None
            if not (is_model_request(request.url, endpoint.model, document) or _is_provider_request(sender)):
                return None
            # Not removed, because equal requests that are signed in the same second have equal signatures.
            channel = Channel(sender, request, self._signers.get(request.headers.get("authorization", "")))
            provider = detect_provider_id(request.url, endpoint.provider)
            attempt = _create_attempt(endpoint, document, provider, channel)
            if attempt is None or attempt.is_covered_by_block:
                return None
            usage_option = None
            if attempt.is_stream and isinstance(attempt.parser, openai_chat.ChatParser) and channel.can_rewrite_body:
                usage_option = create_usage_option(request.url, document, provider, self._rejecting_servers)
            return Exchange(attempt, channel, document, usage_option, self.open_streams)
        return None


class HttpLibraryIntegration(Integration):
    """The base of the integrations that pass one HTTP library's requests to the interceptor."""

    def get_interceptor(self) -> HttpInterceptor | None:
        """Return the interceptor, or None if the current request must pass unobserved."""
        interceptor = _client.integrations.get(HttpInterceptor.name)
        if isinstance(interceptor, HttpInterceptor) and interceptor.is_enabled and self.is_enabled:
            return None if is_inside_intercepted_request() else interceptor
        return None


def _create_attempt(endpoint: Endpoint, document: JsonObject, provider: str, channel: Channel) -> Attempt | None:
    """After an internal error, raise BudgetExceeded if a budget could cover the call, and otherwise return None."""
    try:
        return Attempt(endpoint, document, provider, channel)
    except Exception as error:
        parent_step = get_parent_step()
        _client.budgets.fail_closed(error, parent_step.scope if parent_step else None)
    return None


def _reserve_request(sender: BaseSender, body: bytes) -> CheckpointedRequest | None:
    from runtab.integrations.http.replay import reserve_request

    return reserve_request(sender.request.attach_body(body))


def _is_unreadable(endpoint: AnyEndpoint) -> bool:
    return isinstance(endpoint, Endpoint) and endpoint.wire_format is UNREADABLE_FORMAT


def _is_provider_request(sender: BaseSender) -> bool:
    """Return whether `sender`, the client library or the host shows that the request goes to a model provider."""
    request = sender.request
    if sender.is_provider_request or "anthropic-version" in request.headers or "/openai/deployments/" in request.url:
        return True
    if BEDROCK_SIGNATURE_SCOPE in request.headers.get("authorization", ""):
        return True
    host = urlsplit(request.url).hostname or ""
    return unreadable.find_default_provider(host, request.headers.get("user-agent", "")) is not None
