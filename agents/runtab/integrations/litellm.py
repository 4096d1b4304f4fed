"""Covers the requests that LiteLLM would send from native code, where no HTTP integration can see them."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from runtab.core.providers.endpoints import UNREADABLE_FORMAT, Endpoint
from runtab.integrations.attempt import Attempt
from runtab.integrations.base import Integration
from runtab.integrations.patching import Args, Kwargs, Method, wrap_on_import
from runtab.internal_errors import suppress_internal_errors

_MESSAGES_MODULE = "litellm.rust_bridge.host.routes.messages"
_RUNTIME_MODULE = "litellm.rust_bridge.runtime"
_LOCAL_OR_INTERCEPTED_ROUTES = ("messages", "token_counter", "tokenizer")


class LiteLLMIntegration(Integration):
    """Makes `anthropic_messages` use LiteLLM's httpx client, as it does for a caller who passes one.

    Its other native routes, such as OCR, have no such option. Each of their calls is an unreadable call.
    """

    name = "litellm"

    def install(self) -> None:
        wrap_on_import(_MESSAGES_MODULE, "transport_handler", self._select_transport)
        wrap_on_import(_RUNTIME_MODULE, "_attempt_native", self._call_native)
        wrap_on_import(_RUNTIME_MODULE, "_aattempt_native", self._call_native_async)

    def _select_transport(self, method: Method, instance: object, args: Args, kwargs: Kwargs) -> Any:
        client, secrets = method(*args, **kwargs)
        if client is None and self.is_enabled:
            with suppress_internal_errors:
                client = import_module(_MESSAGES_MODULE).get_async_httpx_client(llm_provider="anthropic")
        return client, secrets

    def _call_native(self, method: Method, instance: object, args: Args, kwargs: Kwargs) -> Any:
        attempt = self._create_attempt(args)
        if attempt is None:
            return method(*args, **kwargs)
        attempt.begin()
        with _ending_attempt(attempt):
            return method(*args, **kwargs)

    async def _call_native_async(self, method: Method, instance: object, args: Args, kwargs: Kwargs) -> Any:
        attempt = self._create_attempt(args)
        if attempt is None:
            return await method(*args, **kwargs)
        await attempt.begin_async()
        with _ending_attempt(attempt):
            return await method(*args, **kwargs)

    def _create_attempt(self, args: Args) -> Attempt | None:
        """The first of `args` is LiteLLM's `RouteContext`."""
        with suppress_internal_errors:
            route = args[0].route.value
            if self.is_enabled and route not in _LOCAL_OR_INTERCEPTED_ROUTES:
                endpoint = Endpoint(UNREADABLE_FORMAT, model=f"litellm.{route}")
                attempt = Attempt(endpoint, {}, args[0].provider or endpoint.provider)
                return None if attempt.is_covered_by_block else attempt
        return None


@contextmanager
def _ending_attempt(attempt: Attempt) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        attempt.end_without_response(error)
        raise
    attempt.parser.parse_headers({})
    attempt.end()
