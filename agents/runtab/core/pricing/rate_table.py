"""Applies one model's rates to usage counts, and finds the counts that they do not cover.

Counts are inclusive, so within a tier the cost is linear in them: each count is multiplied by its marginal rate, which
is what its unit costs beyond the units that include it. That gives genai-prices' result in a fraction of its time.
"""

from bisect import bisect_left
from collections.abc import Iterable
from functools import lru_cache

from runtab.core.pricing.rates import Rate, Rates, is_free
from runtab.core.pricing.units import ANCESTOR_KEYS, TOKEN_KEYS, UNITS, find_rated_keys
from runtab.core.pricing.usage import PARENT_KEYS, Usage, estimate_cached_modality_counts

# Marginal rates are integers in units of 1e-24 dollars, so that a cost is rounded only once.
_DECIMAL_PLACES = 24
_UNITS_PER_NANO: int = 10 ** (_DECIMAL_PLACES - 9)
_HALF_NANO_UNITS = _UNITS_PER_NANO // 2
_REDUNDANT_KEYS = frozenset(("total_tokens", "requests"))


class RateTable:
    """The rates of one model, for every input-size tier. A nonzero count is billed as at least its `minimum_counts`."""

    def __init__(self, rates: Iterable[tuple[str, Rate]], minimum_counts: Iterable[tuple[str, int]]) -> None:
        self.rates: Rates = dict(sorted(rates, key=lambda item: len(ANCESTOR_KEYS[item[0]])))  # ancestors first
        self.is_free = is_free(self.rates)
        self._minimum_counts = dict(minimum_counts)
        self._thresholds = sorted({tier.threshold_tokens for rate in self.rates.values() for tier in rate.tiers})
        tier_sizes = (0, *(threshold + 1 for threshold in self._thresholds))
        self._tiers = [_compute_marginal_rates(self.rates, input_tokens) for input_tokens in tier_sizes]
        self._rated_keys = find_rated_keys(frozenset(self.rates)) | _REDUNDANT_KEYS
        self._common_keys = self._rated_keys.intersection(PARENT_KEYS)
        self._counted_keys = [key for key in reversed(self.rates) if key != "requests"]  # descendants first
        self._descendant_keys = {
            key: [other_key for other_key in self.rates if key in ANCESTOR_KEYS[other_key]] for key in self.rates
        }

    def calculate_cost(self, usage: Usage) -> tuple[int, tuple[str, ...]]:
        """Return the `nanos` and `missing` of a `Price` for `usage`, which has passed `normalize_usage_totals`."""
        marginal_rates = self._tiers[bisect_left(self._thresholds, usage.get("input_tokens", 0))]
        missing: tuple[str, ...] = ()
        if not self._common_keys.issuperset(usage) and not self.is_free:
            missing = tuple(f"rate:{key}" for key, count in usage.items() if count and key not in self._rated_keys)
            usage, uncertain_keys = self._complete_usage(usage, marginal_rates)
            missing += tuple(f"count:{key}" for key in uncertain_keys)
        total_units = marginal_rates.get("requests", 0)
        for key, count in usage.items():
            total_units += marginal_rates.get(key, 0) * count
        return (total_units + _HALF_NANO_UNITS) // _UNITS_PER_NANO, missing

    def calculate_nanos(self, usage: Usage) -> int:
        nanos, _ = self.calculate_cost(usage)
        return nanos

    def split_usage(self, usage: Usage) -> Usage:
        """Return the count that is billed at each rate, which excludes the counts billed at more specific rates."""
        counts, _ = self._complete_usage(usage, self._get_marginal_rates(usage.get("input_tokens", 0)))
        exclusive_counts: Usage = {}
        for key in reversed(self.rates):
            count = counts.get(key, 1)  # every call is one of `requests`
            exclusive_counts[key] = count - sum(exclusive_counts[other] for other in self._descendant_keys[key])
        return exclusive_counts

    def depends_on(self, key: str) -> bool:
        """Return whether the cost may depend on the count of `key`."""
        if key in self._rated_keys:
            return bool(self._tiers[0].get(key))
        return not self.is_free and key not in TOKEN_KEYS

    def get_nanos_per_million(self, key: str, input_tokens: int) -> int:
        """Return the full rate of `key` in a call with `input_tokens`."""
        marginal_rates = self._get_marginal_rates(input_tokens)
        units = sum(marginal_rates.get(other_key, 0) for other_key in (key, *ANCESTOR_KEYS[key]))
        return units * 10**6 // _UNITS_PER_NANO

    def _get_marginal_rates(self, input_tokens: int) -> dict[str, int]:
        return self._tiers[bisect_left(self._thresholds, input_tokens)]

    def _complete_usage(self, usage: Usage, marginal_rates: dict[str, int]) -> tuple[Usage, list[str]]:
        """Return a consistent count for each key that has a rate, and the keys whose counts had to be guessed."""
        overlaps, uncertain_keys = estimate_cached_modality_counts(usage)
        uncertain_keys = [key for key in uncertain_keys if marginal_rates.get(key)]
        counts = overlaps | usage
        for key, minimum_count in self._minimum_counts.items():
            if counts.get(key):
                counts[key] = max(counts[key], minimum_count)

        inclusive_counts: Usage = {}
        exclusive_counts: Usage = {}
        for key in self._counted_keys:
            descendant_sum = sum(exclusive_counts[other_key] for other_key in self._descendant_keys[key])
            count = counts.get(key) or self._sum_inheriting_counts(counts, key) + descendant_sum
            if count < descendant_sum:  # the counts contradict each other, so only the common ones are priced
                common_counts = {key: usage.get(key, 0) if key in PARENT_KEYS else 0 for key in self._counted_keys}
                return common_counts, [key for key in usage if key in self.rates and key not in PARENT_KEYS]
            inclusive_counts[key] = count
            exclusive_counts[key] = count - descendant_sum
        return inclusive_counts, uncertain_keys

    def _sum_inheriting_counts(self, counts: Usage, total_key: str) -> int:
        """Return the sum of the outermost `counts` that have no rate of their own, and are billed as `total_key`."""
        billed_keys = counts.keys() | self.rates.keys()
        ancestor_keys = billed_keys & {total_key, *ANCESTOR_KEYS[total_key]}
        return sum(
            count
            for key, count in counts.items()
            if key in UNITS and key not in self.rates and billed_keys & ANCESTOR_KEYS[key] == ancestor_keys
        )


_get_cached_rate_table = lru_cache(maxsize=1024)(RateTable)


def build_rate_table(rates: Rates, minimum_counts: Usage | None = None) -> RateTable | None:
    """Return the rate table for `rates`, or None if there are none: such a model is unpriced, not free."""
    return _get_cached_rate_table(tuple(rates.items()), tuple((minimum_counts or {}).items())) if rates else None


def _compute_marginal_rates(rates: Rates, input_tokens: int) -> dict[str, int]:
    """Return the marginal rate of each key in `rates`, which lists ancestors first, in a call with `input_tokens`."""
    marginal_rates: dict[str, int] = {}
    for key, rate in rates.items():
        full_rate = int(rate.get_usd(input_tokens).scaleb(_DECIMAL_PLACES)) // UNITS[key].per
        marginal_rates[key] = full_rate - sum(marginal_rates.get(ancestor, 0) for ancestor in ANCESTOR_KEYS[key])
    return marginal_rates
