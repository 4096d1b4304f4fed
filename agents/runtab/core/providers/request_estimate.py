"""Bounds the usage of a parsed request, for the SDK and for the tracker's endpoints that take a request's shape."""

from typing import TYPE_CHECKING

from runtab.core.estimation import PREMIUM_TIERS, UsageEstimate, set_service_tier
from runtab.core.model_limits import find_model_limits
from runtab.core.money import MAX_COUNT
from runtab.core.pricing.usage import Usage
from runtab.core.providers.input_estimator import InputEstimate
from runtab.core.providers.openai_common import is_openai_model
from runtab.core.providers.request import ModelRequest

if TYPE_CHECKING:
    from runtab.core.protocol import Call

MIN_EXCESS_TOKENS = 2048  # the input is counted only if its bound may be too high by this much
# Providers describe their counts as estimates.
COUNT_MARGIN_PERCENT = 1
COUNT_MARGIN_TOKENS = 64
# They document the field, and some of them reject a request that also has `max_tokens`.
_PROVIDERS_WITH_MAX_COMPLETION_TOKENS = (
    "anthropic",
    "aws",
    "azure",
    "cerebras",
    "google",
    "groq",
    "openrouter",
    "x-ai",
)


def estimate_request(
    call: Call, request: ModelRequest, input_estimate: InputEstimate, can_rewrite_body: bool, account_id: int = 0
) -> UsageEstimate:
    """Return the upper bounds of `request`, with each token at the highest rate that it can be billed at."""
    # A token that is billed as audio is not also a cache write.
    input_keys = ("input_audio_tokens",) if input_estimate.has_audio else request.cache_write_keys
    extra_usage = dict.fromkeys((*input_keys, *request.output_keys), MAX_COUNT) | request.max_tool_usage
    input_tokens = input_estimate.max_tokens
    if request.is_conversation and (limits := find_model_limits(request.model)):
        input_tokens = min(input_tokens, limits.context_tokens + request.hidden_tokens)
    has_account_tier = uses_account_tier(call, request)
    can_set_tier = has_account_tier and is_openai_model(request.model)
    if can_set_tier and not can_rewrite_body:
        call = set_service_tier(call, PREMIUM_TIERS[0])
        has_account_tier = can_set_tier = False
    can_cap = bool(request.output_cap_path and can_rewrite_body and not request.has_unbounded_output)
    is_cap_ignorable = request.is_cap_ignorable and not _honors_max_completion_tokens(call, request.model)
    is_cap_useless = request.has_unbounded_output or (is_cap_ignorable and not can_cap)
    return UsageEstimate(
        call=call,
        input_tokens=input_tokens,
        likely_input_tokens=input_estimate.conservative_tokens,
        max_output_tokens=None if is_cap_useless else request.max_output_tokens,
        extra_usage=extra_usage or None,
        choice_count=request.choice_count,
        # The truncation of a background response could not be reported to its caller.
        can_cap=can_cap and not request.is_background,
        is_cap_ignorable=is_cap_ignorable and not is_cap_useless,
        has_unbounded_output=request.has_unbounded_output,
        is_stream=request.is_stream,
        has_hidden_input=input_estimate.has_hidden_input,
        is_tier_unknown=has_account_tier,
        can_set_tier=can_set_tier,
        account_id=account_id,
    )


def uses_account_tier(call: Call, request: ModelRequest) -> bool:
    """Return whether `request` is for text at OpenAI and names no service tier, so that the account's applies."""
    is_text_request = bool(request.cache_write_keys) and request.max_usage is None
    return is_text_request and call.get("provider") == "openai" and "service_tier" not in request.context


def _honors_max_completion_tokens(call: Call, model: str) -> bool:
    return call.get("provider") in _PROVIDERS_WITH_MAX_COMPLETION_TOKENS or model.startswith(("claude-", "gemini-"))


def estimate_fixed_request(call: Call, request: ModelRequest, max_usage: Usage) -> UsageEstimate:
    """Return the upper bounds of a `request` that is not billed by its text alone, and so states its `max_usage`."""
    return UsageEstimate(
        call=call if request.max_cost_usd is None else {**call, "cost_usd": request.max_cost_usd},
        input_tokens=max_usage.get("input_tokens", 0),
        max_output_tokens=max_usage.get("output_tokens", 0),
        extra_usage=max_usage,
        has_unbounded_output=request.has_unbounded_output,
    )


def should_count_input(estimate: UsageEstimate, request: ModelRequest, input_estimate: InputEstimate) -> bool:
    """Return whether the provider's count of the input could be much lower than the bound in `estimate`."""
    excess_tokens = estimate.input_tokens - input_estimate.estimated_tokens - request.hidden_tokens
    return input_estimate.has_hidden_input or excess_tokens > MIN_EXCESS_TOKENS


def bound_counted_input(count: int, allowance_tokens: int, input_estimate: InputEstimate) -> int:
    """Return the upper bound of an input that the provider counted as `count` tokens."""
    tokens = count + count * COUNT_MARGIN_PERCENT // 100 + COUNT_MARGIN_TOKENS + allowance_tokens
    return tokens if input_estimate.has_hidden_input else min(tokens, input_estimate.max_tokens)
