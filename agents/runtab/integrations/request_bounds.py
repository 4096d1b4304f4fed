"""Bounds the cost of an intercepted request: its estimate for admission, and the output cap that admission chooses."""

from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from runtab.budgets.denial import OutputLimit
from runtab.budgets.io_driver import AsyncCapableOperation
from runtab.core import budget_errors
from runtab.core.estimation import UsageEstimate
from runtab.core.providers.input_estimator import InputEstimate
from runtab.core.providers.json_utils import JsonObject, get_count
from runtab.core.providers.request import ModelRequest
from runtab.core.providers.request_estimate import bound_counted_input, estimate_request, should_count_input
from runtab.core.providers.response import ModelResponse
from runtab.core.providers.token_counting import build_count_request
from runtab.errors import BudgetExceeded
from runtab.integrations.request_channel import RequestChannel, SideResponse
from runtab.internal_errors import is_from_signal_handler, logger

if TYPE_CHECKING:
    from runtab.core.protocol import Call


class InputCounter(AsyncCapableOperation):
    """Asks the provider for the input tokens of a request. Returns an upper bound, or None if there is none."""

    def __init__(
        self, channel: RequestChannel, body: JsonObject, request: ModelRequest, input_estimate: InputEstimate
    ) -> None:
        self._channel = channel
        self._body = body
        self._allowance_tokens = request.hidden_tokens
        self._input = input_estimate

    def run(self) -> int | None:
        try:
            if request := build_count_request(urlsplit(self._channel.url).path, self._body):
                return self._parse_count(self._channel.post_json(request.path, request.body), request.count_field)
        except Exception as error:
            _log_failure(error)
        return self._input.last_known_tokens

    async def run_async(self) -> int | None:
        try:
            if request := build_count_request(urlsplit(self._channel.url).path, self._body):
                response = await self._channel.post_json_async(request.path, request.body)
                return self._parse_count(response, request.count_field)
        except Exception as error:
            _log_failure(error)
        return self._input.last_known_tokens

    def _parse_count(self, response: SideResponse, count_field: str) -> int | None:
        count = get_count(response.document, count_field)
        if response.status != 200 or not count:
            logger.info("runtab got no input token count from the provider (HTTP %s).", response.status)
            return self._input.last_known_tokens
        return bound_counted_input(count, self._allowance_tokens, self._input)


def build_estimate(
    call: Call, body: JsonObject, request: ModelRequest, input_estimate: InputEstimate, channel: RequestChannel | None
) -> UsageEstimate:
    """Return the upper bounds of `request`, with the ways to lower them that `channel` allows."""
    if channel is None:
        return estimate_request(call, request, input_estimate, can_rewrite_body=False)
    estimate = estimate_request(call, request, input_estimate, channel.can_rewrite_body, channel.account_id)
    if should_count_input(estimate, request, input_estimate) and channel.can_sign:
        return estimate._replace(input_counter=InputCounter(channel, body, request, input_estimate))
    return estimate


class OutputCapEnforcer:
    """Sends the output limit of a hold as the request's cap, and detects a reply that the cap truncated."""

    def __init__(self, request: ModelRequest, limit: OutputLimit) -> None:
        self._path = request.output_cap_path
        self._choice_tokens = limit.tokens // request.choice_count
        self._total_tokens = self._choice_tokens * request.choice_count
        self._cause = limit.cause

    def build_overrides(self, body: JsonObject) -> JsonObject:
        """Return the top-level fields to set in `body`."""
        name, *nested_names = self._path
        return {name: _set_nested_field(body.get(name), nested_names, self._choice_tokens)}

    def check_response(self, response: ModelResponse) -> BudgetExceeded | None:
        if response.is_truncated or response.usage.get("output_tokens", 0) >= self._total_tokens:
            return budget_errors.make_truncation_error(self._cause, self._choice_tokens)
        return None


def _set_nested_field(document: Any, names: list[str], value: int) -> Any:
    """Return a copy of `document` with `value` at the path `names`."""
    if not names:
        return value
    fields = document if isinstance(document, dict) else {}
    return fields | {names[0]: _set_nested_field(fields.get(names[0]), names[1:], value)}


def _log_failure(error: Exception) -> None:
    if is_from_signal_handler(error):
        raise error
    logger.info("runtab could not ask the provider to count input tokens: %r", error)
