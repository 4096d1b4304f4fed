"""Computes the upper bound of a call's usage before it is made."""

from collections import OrderedDict, deque
from typing import TYPE_CHECKING, Any, NamedTuple

from runtab.core import budget_errors
from runtab.core.model_limits import ModelLimits
from runtab.core.money import MAX_COUNT
from runtab.errors import BudgetExceeded

if TYPE_CHECKING:
    from runtab.core.protocol import Call, OutputCap

# For each choice. A call waits for other holds rather than accept less than the preferred output.
MIN_CAP_TOKENS = 16
TYPICAL_OUTPUT_TOKENS = 1024
PREFERRED_OUTPUT_TOKENS = 8192

PREMIUM_TIERS = ("priority", "fast", "ultrafast")
MAX_ACCOUNT_TIERS = 4096
OUTPUT_HISTORY_LENGTH = 50
MAX_OUTPUT_HISTORIES = 1024


class UsageEstimate(NamedTuple):
    """What is known about a paid step before it begins."""

    call: Call  # the model, provider and pricing context; for a tool, its `cost_usd`
    input_tokens: int = 0  # an upper bound, unless `has_hidden_input`
    max_output_tokens: int | None = None  # the request's cap over all choices; 0 for a call with no output
    likely_input_tokens: int | None = None  # a conservative estimate, which is never held
    extra_usage: dict[str, int] | None = (
        None  # such as searches; a token count is limited to the total that includes it
    )
    choice_count: int = 1
    can_cap: bool = False  # whether the call can be made with an output cap that admission chooses
    is_cap_ignorable: bool = False  # `max_output_tokens` is a bound only if it is sent as an output cap too
    has_unbounded_output: bool = False  # no cap can lower the output that is held
    is_stream: bool = False
    encloses_calls: bool = False  # whether it is a block, inside which other calls can be made
    has_hidden_input: bool = False  # whether only the model's context window bounds the input

    # The ways to a lower bound, which admission tries in this order if the hold does not fit.
    input_counter: Any = None  # the caller's means of asking the provider for the input tokens, if it has one
    is_tier_unknown: bool = False  # the account's settings choose the service tier, so a premium one is held
    can_set_tier: bool = False  # if that does not fit, the request is sent with the default tier
    account_id: int = 0  # equal for requests with the same credentials

    @property
    def needs_model_limits(self) -> bool:
        is_output_unknown = self.max_output_tokens is None or self.is_cap_ignorable
        return "model" in self.call and (self.has_hidden_input or is_output_unknown)

    @property
    def has_loose_input_bound(self) -> bool:
        """Whether counting the input would free so much that it is better than waiting or capping the output."""
        excess_tokens = self.input_tokens - (self.likely_input_tokens or 0)
        return self.input_counter is not None and (self.has_hidden_input or excess_tokens > PREFERRED_OUTPUT_TOKENS)


class UsageBounds(NamedTuple):
    max_call: Call  # the usage to hold
    min_call: Call  # smaller only under `hold_output_tokens`: the least to hold if the budget cannot cover `max_call`
    output_cap: OutputCap | None = None  # set if a hold for less output is acceptable


class UsageEstimator:
    """Sizes holds, and remembers each agent's recent outputs from each model."""

    def __init__(self, hold_output_tokens: int | None) -> None:
        self.hold_output_tokens = hold_output_tokens
        self._account_tiers: dict[tuple[int, str], str] = {}  # by account and model, for a request that names none
        self._output_histories: OrderedDict[tuple[str, str], deque[int]] = OrderedDict()

    def get_usage_bounds(
        self, estimate: UsageEstimate, agent: str, limits: ModelLimits, has_open_stream: bool
    ) -> UsageBounds:
        """Return what to hold for a call by `agent`. `has_open_stream` is whether its task has another call open."""
        if "model" not in estimate.call:
            return UsageBounds(estimate.call, estimate.call)
        input_tokens = max(estimate.input_tokens, limits.context_tokens if estimate.has_hidden_input else 0)
        if (cap := estimate.max_output_tokens) is not None:
            call = _build_call(estimate, input_tokens, min(cap, self.hold_output_tokens or cap))
            max_tokens = limits.output_tokens * estimate.choice_count
            if not estimate.is_cap_ignorable or self.hold_output_tokens or cap >= max_tokens:
                return UsageBounds(call, call)
            call = _build_call(estimate, input_tokens, max_tokens)
            return UsageBounds(call, call, _build_fixed_output_cap(cap))

        recent_tokens = max(self._output_histories.get((agent, estimate.call["model"]), ()), default=0)
        if self.hold_output_tokens:
            return UsageBounds(
                max_call=_build_call(estimate, input_tokens, max(self.hold_output_tokens, recent_tokens)),
                min_call=_build_call(estimate, input_tokens, self.hold_output_tokens),
            )
        call = _build_call(estimate, input_tokens, limits.output_tokens * estimate.choice_count)
        if not estimate.can_cap or estimate.has_loose_input_bound:
            return UsageBounds(call, call)
        output_cap = _build_output_cap(estimate, limits, recent_tokens, has_open_stream)
        if estimate.is_tier_unknown and (estimate.account_id, estimate.call["model"]) in self._account_tiers:
            # The default tier served an earlier request, so setting it is likely to change nothing. That is better
            # than a cap that is short only because of a premium rate.
            output_cap["min_unspent_tokens"] = output_cap["preferred_tokens"]
        return UsageBounds(call, call, output_cap)

    def apply_account_tier(self, estimate: UsageEstimate) -> UsageEstimate:
        """Return `estimate` with the service tier that a response has shown for its model, if one has.

        An account can switch to a premium tier at any time. So that is still held if the request can set a tier.
        """
        tier = estimate.is_tier_unknown and self._account_tiers.get((estimate.account_id, estimate.call["model"]))
        if not tier:
            return estimate
        if tier in PREMIUM_TIERS:
            return estimate._replace(call=set_service_tier(estimate.call, tier), is_tier_unknown=False)
        return estimate if estimate.can_set_tier else estimate._replace(is_tier_unknown=False)

    def record_account_tier(self, account_id: int, model: str, tier: str) -> None:
        """Remember the tier that served a request which named none. A premium tier is never replaced."""
        if len(self._account_tiers) >= MAX_ACCOUNT_TIERS:
            self._account_tiers.clear()
        if self._account_tiers.get((account_id, model)) not in PREMIUM_TIERS:
            self._account_tiers[account_id, model] = tier

    def record_output(self, agent: str, model: str, output_tokens: int) -> None:
        history = self._output_histories.pop((agent, model), None) or deque(maxlen=OUTPUT_HISTORY_LENGTH)
        history.append(output_tokens)
        self._output_histories[agent, model] = history
        if len(self._output_histories) > MAX_OUTPUT_HISTORIES:
            self._output_histories.popitem(last=False)


def explain_rejection(
    error: BudgetExceeded, estimate: UsageEstimate, bounds: UsageBounds, needed_for_output: int
) -> BudgetExceeded:
    """Add to the message of `error` which upper bounds account for the amount that did not fit."""
    if error.reason != "limit":
        return error
    usage = bounds.min_call.get("usage", {})
    if estimate.has_hidden_input:
        budget_errors.append_hidden_input_hint(error, usage["input_tokens"])
    if needed_for_output > 0 and not bounds.output_cap:
        cap_state: budget_errors.CapState = "sent" if usage["output_tokens"] == estimate.max_output_tokens else "absent"
        if estimate.has_unbounded_output:
            cap_state = "ineffective"
        budget_errors.append_output_cost_hint(error, usage["output_tokens"], cap_state, needed_for_output)
    return error


def _build_output_cap(
    estimate: UsageEstimate, limits: ModelLimits, recent_tokens: int, has_open_stream: bool
) -> OutputCap:
    # Some providers reject a cap that does not fit in the context window together with the input.
    window_tokens = max(limits.context_tokens - estimate.input_tokens, TYPICAL_OUTPUT_TOKENS)
    max_tokens = min(limits.max_cap_tokens, window_tokens)
    # Reasoning models have the large maximums, and need a part of them even for a short answer.
    preferred_tokens = max(PREFERRED_OUTPUT_TOKENS, limits.output_tokens // 4, 2 * recent_tokens)
    preferred_tokens = min(preferred_tokens, max_tokens)
    if has_open_stream:  # what streams leave free is then enough, so tasks with open streams cannot block each other
        preferred_tokens //= 4
    typical_tokens = min(max(TYPICAL_OUTPUT_TOKENS, 2 * recent_tokens), preferred_tokens)
    choice_count = estimate.choice_count
    return {
        "min_tokens": min(MIN_CAP_TOKENS * choice_count, MAX_COUNT),
        "max_tokens": min(max_tokens * choice_count, MAX_COUNT),
        "typical_tokens": min(typical_tokens * choice_count, MAX_COUNT),
        "preferred_tokens": min(preferred_tokens * choice_count, MAX_COUNT),
        "leaves_room": estimate.is_stream or estimate.encloses_calls,
    }


def _build_fixed_output_cap(tokens: int) -> OutputCap:
    return {
        "min_tokens": tokens,
        "max_tokens": tokens,
        "typical_tokens": tokens,
        "preferred_tokens": tokens,
        "leaves_room": False,
    }


def _build_call(estimate: UsageEstimate, input_tokens: int, output_tokens: int) -> Call:
    usage = {"input_tokens": input_tokens, "output_tokens": output_tokens}
    for key, count in (estimate.extra_usage or {}).items():
        total = output_tokens if key.startswith("output_") else input_tokens
        usage[key] = min(count, total) if key.endswith("_tokens") else count
    call: Call = {**estimate.call, "usage": {key: min(max(0, int(count)), MAX_COUNT) for key, count in usage.items()}}
    return set_service_tier(call, PREMIUM_TIERS[0]) if estimate.is_tier_unknown else call


def set_service_tier(call: Call, tier: str) -> Call:
    return {**call, "context": call.get("context", {}) | {"service_tier": tier}}
