"""Bounds the cost of a batch by that of its calls. The bound is held, and then charged until the results are seen."""

from collections import Counter
from time import time_ns
from typing import TYPE_CHECKING

from runtab.client import get_client
from runtab.core.model_limits import UNKNOWN_MODEL_LIMITS, find_model_limits
from runtab.core.money import to_usd
from runtab.core.providers import unreadable
from runtab.core.providers.batch_requests import BATCH_CONTEXT, BatchedCall
from runtab.core.providers.endpoints import Endpoint, find_endpoint
from runtab.core.providers.input_estimator import InputEstimator
from runtab.core.providers.request import ModelRequest
from runtab.integrations.priced_block import find_block_call
from runtab.integrations.request_bounds import build_estimate

if TYPE_CHECKING:
    from runtab.core.protocol import Call


def build_batch_request(calls: list[BatchedCall], path: str, provider: str, context: dict[str, str]) -> ModelRequest:
    """Describe the creation of a batch of `calls` at `path`. It is unpriced if any is, or if `calls` is empty.

    The first use loads the prices, which takes about a second.
    """
    max_calls = [_build_max_call(call, provider, context | BATCH_CONTEXT) for call in calls]
    if not max_calls or None in max_calls:
        return _build_unpriced_request(unreadable.build_endpoint_name("POST", path))
    prices = get_client().budgets.policy_poller.get_cached_policy().prices
    prices.load()
    assert prices.loaded is not None
    now_us = time_ns() // 1000
    cost_nanos = 0
    token_counts: Counter[str] = Counter()
    for call in filter(None, max_calls):
        price = prices.loaded.calculate_price(call, now_us)
        if price.source == "unpriced":
            return _build_unpriced_request(call["model"])
        cost_nanos += price.nanos
        token_counts.update({key: call["usage"][key] for key in ("input_tokens", "output_tokens")})
    usage = dict(token_counts)
    return ModelRequest(
        model=next((call["model"] for call in max_calls if call), "moderation"),
        messages=[],
        context=BATCH_CONTEXT,
        is_conversation=False,
        max_usage=usage,
        max_cost_usd=to_usd(cost_nanos),
        derived_usage=usage,
        is_background=True,
    )


def _build_unpriced_request(name: str) -> ModelRequest:
    """Describe a batch with no bound of its own. An enclosing block's `max_cost_usd` is taken over as its bound."""
    request = unreadable.parse_request({"model": name})
    if block_call := find_block_call():
        request.model = block_call["model"]
        request.max_cost_usd = block_call["cost_usd"]
        request.is_derived_usage_exact = False
    request.is_background = True
    return request


def _build_max_call(batched_call: BatchedCall, provider: str, context: dict[str, str]) -> Call | None:
    """Return the most that `batched_call` can use, {} if it is free, or None if its format is unknown."""
    if unreadable.is_free_endpoint("", batched_call.path):
        return {}
    endpoint = find_endpoint("POST", batched_call.path)
    if not isinstance(endpoint, Endpoint):
        return None
    input_estimator = InputEstimator()
    try:
        request = endpoint.parse_request(batched_call.body)
        input_estimate = input_estimator.estimate_input(request)
    except AttributeError, LookupError, TypeError:
        request = endpoint.build_opaque_request(batched_call.body)
        input_estimate = input_estimator.estimate_input(request)
    request.context.pop("service_tier", None)
    call: Call = {"model": request.model, "provider": provider, "context": request.context | context}
    if request.max_usage is not None:
        return {**call, "usage": {"input_tokens": 0, "output_tokens": 0} | request.max_usage}
    estimate = build_estimate(call, batched_call.body, request, input_estimate, None)
    estimate = estimate._replace(call=call, is_tier_unknown=False)  # a batch has no service tier
    limits = find_model_limits(request.model) or UNKNOWN_MODEL_LIMITS
    return get_client().budgets.estimator.get_usage_bounds(estimate, "", limits, has_open_stream=False).max_call
