"""Reads the charge that some servers, such as OpenRouter, Perplexity and xAI, add to a usage object of any format."""

from decimal import Decimal
from typing import Any

from runtab.core.money import MAX_COST_USD, to_nanos, to_usd
from runtab.core.providers.json_utils import JsonObject

_TICKS_PER_USD = 10**10  # the unit of xAI's charge


def parse_stated_cost(usage: JsonObject) -> str | None:
    """Return the charge in `usage` as a decimal string of dollars, or None if it has no valid one."""
    cost = usage.get("cost")
    if type(ticks := usage.get("cost_in_usd_ticks")) is int and 0 <= ticks < MAX_COST_USD * _TICKS_PER_USD:
        return to_usd(to_nanos(Decimal(ticks) / _TICKS_PER_USD))
    if cost is None:
        return None
    charges: list[Any] = [cost.get("total_cost") if isinstance(cost, dict) else cost]
    # With the caller's own provider key, OpenRouter's `cost` is only its fee.
    if usage.get("is_byok") and isinstance(details := usage.get("cost_details"), dict):
        charges.append(details.get("upstream_inference_cost") or 0)
    if all(type(charge) in (int, float) and 0 <= charge < MAX_COST_USD / 2 for charge in charges):
        return to_usd(sum(map(to_nanos, charges)))
    return None
