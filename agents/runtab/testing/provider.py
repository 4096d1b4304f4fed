"""The fake provider: runs a script for each request, logs the calls and computes its own bill.

Tests compare the SDK's results with this bill, so this package must not use the SDK's parsers or pricing.
"""

import ssl
import threading
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from http import HTTPStatus
from typing import Self

import genai_prices

from runtab.testing.prompt_cache import PromptCache
from runtab.testing.script import JsonObject, Reply, Request, Script, ScriptedExchange, build_default_reply
from runtab.testing.server import ProviderServer
from runtab.testing.stored_input import build_count_response, count_stored_tokens

_SHUTDOWN_POLL_INTERVAL_S = 0.01
_FAKE_API_KEY = "stand-in"


class Provider:
    """A context manager that serves the OpenAI, Anthropic, Gemini and Bedrock APIs on a loopback port, at `url`.

    `script` returns the reply to each request. It is called concurrently, on one thread per connection. With
    `tls_context` it serves TLS, which google-genai requires for the Live API. With `prompt_cache` it computes the
    cache counts of Messages API requests, in place of those in the script's replies.
    """

    def __init__(
        self,
        script: Script = build_default_reply,
        *,
        tls_context: ssl.SSLContext | None = None,
        prompt_cache: PromptCache | None = None,
    ) -> None:
        self.script = script
        self._tls_context = tls_context
        self._prompt_cache = prompt_cache
        self.calls: list[ScriptedExchange] = []  # in arrival order, including those that received an error status
        # The size of each file or conversation that a request can refer to by id. Every reply is added.
        self.stored_tokens: dict[str, int] = {}
        self.count_requests: list[bytes] = []  # the bodies sent to the token-count endpoints

    def __enter__(self) -> Self:
        self._server = ProviderServer(self._run_script, self._count_tokens)
        if self._tls_context:
            self._server.socket = self._tls_context.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if self._tls_context else 'http'}://127.0.0.1:{self._server.server_port}"
        threading.Thread(
            target=self._server.serve_forever,
            args=(_SHUTDOWN_POLL_INTERVAL_S,),
            name="runtab-provider",
            daemon=True,
        ).start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._server.stop()

    @property
    def env(self) -> dict[str, str]:
        """The environment variables that configure the client libraries to use this server."""
        return {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": _FAKE_API_KEY,
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": _FAKE_API_KEY,
            "GOOGLE_GEMINI_BASE_URL": self.url,
            "GOOGLE_API_KEY": _FAKE_API_KEY,
            "AWS_ENDPOINT_URL_BEDROCK_RUNTIME": self.url,
            "AWS_ACCESS_KEY_ID": _FAKE_API_KEY,
            "AWS_SECRET_ACCESS_KEY": _FAKE_API_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    @property
    def billed(self) -> list[ScriptedExchange]:
        """The calls with status 200, including those whose client disconnected before the response."""
        return [call for call in self.calls if call.reply.status == HTTPStatus.OK]

    @property
    def bill_usd(self) -> Decimal:
        return sum((call.cost_usd for call in self.billed), Decimal(0))

    @property
    def input_tokens(self) -> int:
        return sum(call.input_tokens for call in self.billed)

    @property
    def output_tokens(self) -> int:
        return sum(call.output_tokens for call in self.billed)

    def _run_script(self, request: Request) -> ScriptedExchange:
        """Get the script's reply to `request`, then price the exchange and append it to `calls`."""
        request = replace(request, stored_tokens=count_stored_tokens(request.raw_body, self.stored_tokens))
        reply = self.script(request)
        if isinstance(reply, str):
            reply = Reply(reply)
        if self._prompt_cache and reply.status == HTTPStatus.OK:
            reply = self._prompt_cache.apply_to_reply(request, reply)
        exchange = ScriptedExchange(request, reply)
        if exchange.reply.status == HTTPStatus.OK:
            exchange.cost_usd = _compute_cost(exchange)
            self.stored_tokens[exchange.id] = exchange.input_tokens + exchange.output_tokens
        self.calls.append(exchange)
        return exchange

    def _count_tokens(self, raw_body: bytes) -> JsonObject:
        self.count_requests.append(raw_body)
        return build_count_response(raw_body, self.stored_tokens)


def _compute_cost(exchange: ScriptedExchange) -> Decimal:
    """Price `exchange` directly with genai-prices. A model that it does not list costs 0."""
    service_tier = exchange.reply.service_tier
    price_context = {"service_tier": service_tier} if service_tier else None
    if exchange.request.is_batch:
        price_context = {"processing": "batch"}
    for provider_id in (exchange.request.provider, None):
        with suppress(LookupError):
            return genai_prices.calc_price(
                genai_prices.Usage(**exchange.usage),
                exchange.model,
                provider_id=provider_id,
                price_context=price_context,
            ).total_price
    return Decimal(0)
