"""Sizes and requests the hold of a provider request, from its shape."""

from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlsplit

from runtab.core import budget_errors
from runtab.core.estimation import UsageBounds, UsageEstimate, UsageEstimator, explain_rejection
from runtab.core.exchange_protocol import CountRequest, ExchangeHoldRequest, ExchangeHoldResponse, RequestShape
from runtab.core.model_limits import UNKNOWN_MODEL_LIMITS, ModelLimits, find_model_limits
from runtab.core.money import to_nanos
from runtab.core.output_cap import limit_output
from runtab.core.pricing.priced_model_limits import find_priced_model_limits
from runtab.core.protocol import Call, HoldRequest, HoldResponse
from runtab.core.providers.request_estimate import bound_counted_input, should_count_input
from runtab.core.providers.token_counting import build_count_request
from runtab.errors import BudgetExceeded
from tracker.accounts.project_lock import ProjectState
from tracker.common.timestamps import now_us
from tracker.ingest.native.exchanges.shapes import PARSER_ERRORS, ParsedRequest, parse_request_shape
from tracker.prices.price_list_cache import get_price_list


def request_exchange_hold(
    project: ProjectState, body: ExchangeHoldRequest, request_hold: Callable[[HoldRequest], HoldResponse]
) -> ExchangeHoldResponse:
    """Pass the bound of the request to `request_hold`.

    If it does not fit, first ask the client to have the input counted, and then to use the default service tier.
    """
    parsed = parse_request_shape(body["request"])
    estimator = UsageEstimator(body["hold_output_tokens"])
    if account_tier := body["account_tier"]:
        estimator.record_account_tier(parsed.estimate.account_id, parsed.request.model, account_tier)
    estimate = estimator.apply_account_tier(_apply_input_count(parsed, body))
    limits = _find_limits(project, parsed.call)
    requires_default_tier = False
    while True:
        bounds = estimator.get_usage_bounds(estimate, body["hold"]["agent"], limits, has_open_stream=False)
        response = request_hold(_build_hold_request(body["hold"], estimate, bounds))
        if response["status"] == "granted":
            grant = _build_grant(response, parsed, bounds)
            return {**grant, "service_tier": "default"} if requires_default_tier else grant
        is_over_limit = response["status"] == "refused" and response["reason"] == "limit"
        should_count = is_over_limit or (response["status"] == "wait" and estimate.has_loose_input_bound)
        if should_count and estimate.input_counter:
            return {"hold": response, "count_request": estimate.input_counter}
        if not is_over_limit:
            return {"hold": response}
        if not estimate.is_tier_unknown:
            return {"hold": _explain_refusal(response, estimate, bounds)}
        estimate = estimate._replace(is_tier_unknown=False)
        requires_default_tier = estimate.can_set_tier


def _apply_input_count(parsed: ParsedRequest, body: ExchangeHoldRequest) -> UsageEstimate:
    """Return the estimate with the provider's count of its input, or else with the request that would count it."""
    estimate = parsed.estimate
    if parsed.request.max_usage is not None:
        return estimate
    if count := body["counted_tokens"]:
        input_tokens = bound_counted_input(count, parsed.request.hidden_tokens, parsed.input_estimate)
        return estimate._replace(input_tokens=input_tokens, has_hidden_input=False)
    if body["can_count"] and should_count_input(estimate, parsed.request, parsed.input_estimate):
        return estimate._replace(input_counter=_build_count_request(body["request"]))
    return estimate


def _build_count_request(shape: RequestShape) -> CountRequest | None:
    with suppress(*PARSER_ERRORS):
        if request := build_count_request(urlsplit(shape["url"]).path, shape["body"]):
            return {"path": request.path, "body": request.body, "count_field": request.count_field}
    return None


def _find_limits(project: ProjectState, call: Call) -> ModelLimits:
    limits = find_model_limits(call["model"])
    if limits is None and (quote := get_price_list(project).get_quote(call, now_us())):
        limits = find_priced_model_limits(quote.priced_as)
    return limits or UNKNOWN_MODEL_LIMITS


def _build_hold_request(hold: HoldRequest, estimate: UsageEstimate, bounds: UsageBounds) -> HoldRequest:
    return {
        **hold,
        "kind": "model",
        "name": None,
        "call": {**bounds.max_call},
        "least_usage": bounds.min_call.get("usage") if bounds.min_call != bounds.max_call else None,
        "output_cap": bounds.output_cap,
        "is_provisional": bool(estimate.input_counter or estimate.is_tier_unknown),
    }


def _build_grant(response: HoldResponse, parsed: ParsedRequest, bounds: UsageBounds) -> ExchangeHoldResponse:
    max_tokens = bounds.max_call["usage"]["output_tokens"]
    granted_tokens = response.get("output_tokens", max_tokens)
    if granted_tokens >= max_tokens:
        return {"hold": response, "held_call": bounds.min_call}
    choice_tokens = granted_tokens // parsed.request.choice_count
    error = budget_errors.make_truncation_error(BudgetExceeded(budget=response.get("budget")), choice_tokens)
    return {
        "hold": response,
        "held_call": limit_output(bounds.max_call, granted_tokens),
        "output_limit": {
            "path": list(parsed.request.output_cap_path),
            "tokens": choice_tokens,
            "truncation_message": "" if parsed.estimate.is_cap_ignorable else str(error),
        },
    }


def _explain_refusal(response: HoldResponse, estimate: UsageEstimate, bounds: UsageBounds) -> HoldResponse:
    amount = response.get("needed_for_output", 0)
    needed_for_output = to_nanos(amount) if response.get("unit") == "usd" else int(amount)
    error = explain_rejection(budget_errors.from_hold_response(response), estimate, bounds, needed_for_output)
    return {**response, "message": str(error)}
