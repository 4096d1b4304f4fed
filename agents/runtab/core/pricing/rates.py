"""A model's rates by usage key, and the arithmetic on them that corrections, discounts and overrides need."""

from collections.abc import Container, Mapping
from decimal import Decimal
from typing import NamedTuple

from genai_prices.types import ModelPrice, TieredPrices

from runtab.core.pricing.units import TOKEN_KEYS, UNITS, USAGE_KEYS_BY_PRICE_KEY


class TierRate(NamedTuple):
    threshold_tokens: int  # the rate applies to calls with more input tokens than this
    usd: Decimal


class Rate(NamedTuple):
    """Dollars for `Unit.per` of one unit."""

    base_usd: Decimal
    tiers: tuple[TierRate, ...] = ()

    def get_usd(self, input_tokens: int) -> Decimal:
        """Return the rate that applies to a call with `input_tokens`."""
        for tier in reversed(self.tiers):
            if input_tokens > tier.threshold_tokens:
                return tier.usd
        return self.base_usd

    def multiply_by(self, factor: Decimal) -> Rate:
        tiers = tuple(TierRate(tier.threshold_tokens, tier.usd * factor) for tier in self.tiers)
        return Rate(self.base_usd * factor, tiers)


type Rates = dict[str, Rate]  # by usage key

FREE_RATES: Rates = {"input_tokens": Rate(Decimal(0)), "output_tokens": Rate(Decimal(0))}
# For a model that the catalog lacks, the rate that each cache rate of an override defaults to. Parents come first.
_DEFAULT_RATE_KEYS = {
    "cache_read_tokens": "input_tokens",
    "cache_write_tokens": "input_tokens",
    "cache_write_1h_tokens": "cache_write_tokens",
}


def convert_model_price(price: ModelPrice) -> Rates:
    """Return the rates of a genai-prices `price`, omitting units that the installed genai-prices does not define."""
    return {
        USAGE_KEYS_BY_PRICE_KEY[price_key]: _convert_rate(rate)
        for price_key, rate in vars(price).items()
        if rate is not None and price_key in USAGE_KEYS_BY_PRICE_KEY
    }


def multiply_rates(rates: Rates, factor: Decimal, keys: Container[str] = UNITS) -> Rates:
    """Return `rates`, with those of `keys` multiplied by `factor`."""
    return {key: rate.multiply_by(factor) if key in keys else rate for key, rate in rates.items()}


def is_free(rates: Rates) -> bool:
    return not any(rate.base_usd for rate in rates.values())


def override_rates(catalog_rates: Rates, usd_by_price_key: Mapping[str, str]) -> Rates:
    """Return the flat rates in `usd_by_price_key`, completed from `catalog_rates`, which may be empty.

    Each omitted token rate keeps its ratio to the input or output rate, and each omitted fee keeps its amount.
    If all the given rates are zero, the model is free, and has no fees.
    """
    rates = {USAGE_KEYS_BY_PRICE_KEY[price_key]: Rate(Decimal(usd)) for price_key, usd in usd_by_price_key.items()}
    if is_free(rates):
        return rates
    for key, catalog_rate in catalog_rates.items():
        total_key = "input_tokens" if UNITS[key].has_dimension("direction", "input") else "output_tokens"
        catalog_total = catalog_rates.get(total_key)
        if key not in TOKEN_KEYS:
            rates.setdefault(key, catalog_rate)
        elif total_key in rates and catalog_total and catalog_total.base_usd:
            rates.setdefault(key, Rate(catalog_rate.base_usd * rates[total_key].base_usd / catalog_total.base_usd))
    for key, default_key in _DEFAULT_RATE_KEYS.items():
        if default_key in rates:
            rates.setdefault(key, rates[default_key])
    return rates


def _convert_rate(rate: Decimal | TieredPrices) -> Rate:
    if isinstance(rate, TieredPrices):
        return Rate(rate.base, tuple(TierRate(tier.start, tier.price) for tier in rate.tiers))
    return Rate(rate)
