"""Sizes the hold of a call that has no output cap, and so the cap that is sent when the budget has little room."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from runtab.core.budget import BudgetBalance, HoldAmount, HoldDecision, compute_hold_amount

if TYPE_CHECKING:
    from runtab.core.pricing.price_list import PriceList
    from runtab.core.protocol import Call, OutputCap


class OutputCost(NamedTuple):
    """A call's amount as a linear function of its output tokens, from 0 to `max_tokens`."""

    input_amount: HoldAmount
    max_amount: HoldAmount
    max_tokens: int

    def compute_amount(self, output_tokens: int) -> HoldAmount:
        """Return the amount of the call with `output_tokens`, rounded up."""
        return HoldAmount._make(
            low - (low - high) * output_tokens // max(self.max_tokens, 1)
            for low, high in zip(self.input_amount, self.max_amount, strict=True)
        )

    def count_affordable_tokens(self, amount: int, unit: str) -> int:
        """Return the output tokens that `amount` pays for besides the input, or a negative number if it cannot."""
        input_amount = self.input_amount.get_in_unit(unit)
        output_amount = self.max_amount.get_in_unit(unit) - input_amount
        if output_amount > 0:
            return (amount - input_amount) * self.max_tokens // output_amount
        return sys.maxsize if amount >= input_amount or not input_amount else -1


def compute_output_cost(call: Call, max_amount: HoldAmount, prices: PriceList | None, at_us: int) -> OutputCost:
    """Return the cost function of `call`, whose whole usage amounts to `max_amount`."""
    input_amount = compute_hold_amount(limit_output(call, 0), prices, at_us).amount
    return OutputCost(input_amount, max_amount, call.get("usage", {}).get("output_tokens", 0))


def limit_output(call: Call, output_tokens: int) -> Call:
    """Return `call` with each of its output token counts reduced to at most `output_tokens`."""
    usage = {
        key: min(count, output_tokens) if key.startswith("output_") and key.endswith("_tokens") else count
        for key, count in call.get("usage", {}).items()
    }
    return {**call, "usage": usage}


def compute_needed_for_output(call: Call, needed: int, unit: str, prices: PriceList | None, at_us: int) -> int:
    """Return the part of `needed`, the amount in `unit` that `call` was refused, that is due to its output tokens."""
    return max(0, needed - compute_hold_amount(limit_output(call, 0), prices, at_us).amount.get_in_unit(unit))


def evaluate_capped_hold(cost: OutputCost, cap: OutputCap, balances: Sequence[BudgetBalance]) -> HoldDecision:
    """Decide how many output tokens to hold on every one of `balances`.

    The hold takes half of what is free, up to the call's maximum. It takes `preferred_tokens` if that is more, or all
    that is unspent if that is less, and must `wait` until so much is free.
    """
    min_tokens = min(cap["min_tokens"], cost.max_tokens)
    unspent_tokens = sys.maxsize
    free_tokens = sys.maxsize
    tightest_index = -1
    for index, balance in enumerate(balances):
        # A budget that can pause asks for more before it would truncate a typical reply.
        typical_tokens = cap["typical_tokens"] if balance.can_pause else 0
        required_tokens = min(max(min_tokens, typical_tokens, cap.get("min_unspent_tokens", 0)), cost.max_tokens)
        affordable_tokens = cost.count_affordable_tokens(balance.limit - balance.spent, balance.unit)
        if affordable_tokens < required_tokens:
            return HoldDecision("refused", cost.compute_amount(required_tokens), index, required_tokens)
        unspent_tokens = min(unspent_tokens, affordable_tokens)
        affordable_tokens = cost.count_affordable_tokens(balance.limit - balance.spent - balance.held, balance.unit)
        if affordable_tokens < free_tokens:
            free_tokens = affordable_tokens
            tightest_index = index

    available_tokens = free_tokens
    if cap["leaves_room"]:
        unspent_tokens = max(unspent_tokens * 2 // 3, min_tokens)
        available_tokens = max(free_tokens * 2 // 3, min(free_tokens, min_tokens))
    required_tokens = max(min_tokens, min(cap["preferred_tokens"], unspent_tokens, cost.max_tokens))
    if available_tokens < required_tokens:
        return HoldDecision("wait", cost.compute_amount(required_tokens), tightest_index, required_tokens)
    output_tokens = min(cost.max_tokens, max(free_tokens // 2, required_tokens))
    if output_tokens == cost.max_tokens:
        return HoldDecision("granted", cost.max_amount, output_tokens=output_tokens)
    output_tokens = min(output_tokens, cap["max_tokens"])
    return HoldDecision("granted", cost.compute_amount(output_tokens), tightest_index, output_tokens)
