"""Prices a call from the first source that applies: a stated charge, an override, the catalog, an instrumentor."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from runtab.core.money import MAX_COST_USD, to_nanos
from runtab.core.pricing import catalog
from runtab.core.pricing.modifiers import normalize_modifiers
from runtab.core.pricing.rate_table import RateTable, build_rate_table
from runtab.core.pricing.rates import multiply_rates, override_rates
from runtab.core.pricing.units import UNITS
from runtab.core.pricing.usage import Usage

if TYPE_CHECKING:  # pydantic is slow to import
    from runtab.core.protocol import Call

_MINUTE_US = 60_000_000
_REGION_KEYS = ("region", "inference_geo")
_MAX_COST_NANOS = to_nanos(MAX_COST_USD)  # above this the counts or the rates are wrong, and sums would overflow


class Price(NamedTuple):
    """The cost of one call, and where it came from."""

    nanos: int
    source: str  # "stated", "override", "catalogue", "reported" or "unpriced"
    priced_as: str = ""  # the id of the catalog entry, or the model of the rule
    cache_saved_nanos: int = 0
    # Why `nanos` is not exact: `rate:KEY` for a count without a rate, `rate:KEY=VALUE` for a price modifier without
    # one, and `count:KEY` for a count that the model bills and the source did not report reliably.
    missing: tuple[str, ...] = ()


UNPRICED = Price(0, "unpriced")


@dataclass(frozen=True)
class Rule:
    """A project's override from `since_us` on: custom `rates`, those of the model `alias_of`, or a discount.

    Only a discount can have a `provider`. With an empty `model`, it covers all of that provider's models.
    """

    model: str
    since_us: int = 0
    rates: dict[str, str] = field(default_factory=dict)  # by genai-prices' price keys, such as input_mtok
    alias_of: str = ""
    provider: str = ""  # a catalog id
    discount_percent: str = ""  # a decimal; applies to the catalog's rates and fees


class Quote(NamedTuple):
    """The rates that apply to a call. `source`, `priced_as` and `missing` are as in `Price`."""

    rate_table: RateTable
    source: str
    priced_as: str
    missing: tuple[str, ...] = ()


class PriceList:
    """The catalog, overridden by one project's rules."""

    def __init__(self, rules: Iterable[Rule] = ()) -> None:
        # Each list is newest first. A discount supersedes only a discount.
        self._rules_by_model: dict[str, list[Rule]] = {}
        self._discounts_by_scope: dict[tuple[str, str], list[Rule]] = {}  # by provider and model
        for rule in sorted(rules, key=lambda rule: -rule.since_us):
            if rule.discount_percent:
                self._discounts_by_scope.setdefault((rule.provider, rule.model.lower()), []).append(rule)
            else:
                self._rules_by_model.setdefault(rule.model.lower(), []).append(rule)
        self._find_entry = lru_cache(maxsize=1024)(catalog.find_entry)
        self._get_cached_quote = lru_cache(maxsize=4096)(self._build_quote)

    def calculate_price(self, call: Call, at_us: int) -> Price:
        """Return the price of `call` at time `at_us`. Its usage must have passed `normalize_usage_totals`."""
        if "cost_usd" in call:
            return Price(to_nanos(call["cost_usd"]), "stated")
        usage = call.get("usage")
        missing: tuple[str, ...] = ()
        if usage and (quote := self.get_quote(call, at_us)):
            rate_table = quote.rate_table
            nanos, missing = rate_table.calculate_cost(usage)
            # A cost of zero with a count that has no rate means that nothing was priced.
            if nanos <= _MAX_COST_NANOS and (nanos or not missing):
                missing += quote.missing
                if "unreported" in call:
                    missing += tuple(f"count:{key}" for key in call["unreported"] if rate_table.depends_on(key))
                cache_saved_nanos = _calculate_cache_saving(rate_table, usage, nanos)
                return Price(nanos, quote.source, quote.priced_as, cache_saved_nanos, missing)
        # Instrumentors report 0 for a model that they do not know.
        if reported_nanos := to_nanos(call.get("reported_cost_usd", 0)):
            return Price(reported_nanos, "reported", missing=missing or ("rate:model" if usage else "count:usage",))
        return UNPRICED._replace(missing=missing) if missing else UNPRICED

    def get_quote(self, call: Call, at_us: int) -> Quote | None:
        """Return the rates for the model of `call` at time `at_us`, or None if it has none."""
        context = call.get("context")
        return self._get_cached_quote(
            call.get("provider", ""),
            call.get("model", ""),
            call.get("request_model", ""),
            tuple(context.items()) if context else (),
            at_us // _MINUTE_US,  # no rate changes within a minute
        )

    def find_entry(self, provider: str, model: str, request_model: str, at_us: int) -> catalog.CatalogEntry | None:
        """Return the catalog entry that a call resolves to at time `at_us`, following aliases."""
        entry, _ = self._resolve_model(provider, model, request_model, at_us // _MINUTE_US)
        return entry

    def _build_quote(
        self, provider: str, model: str, request_model: str, context: tuple[tuple[str, str], ...], minute: int
    ) -> Quote | None:
        modifiers = normalize_modifiers(context)
        platform = modifiers.pop("platform", "")  # the cloud that resells the model, if the provider does not name it
        entry, rule = self._resolve_model(platform or provider, model, request_model, minute)
        called_at = datetime.fromtimestamp(minute * 60, UTC)
        if rule and rule.rates:
            return _quote_override(rule, entry.get_price(called_at, {}) if entry else None, modifiers)
        if not entry:
            return None

        rates, minimum_counts, unknown_rates = entry.get_price(called_at, modifiers)
        if not dict(context).get("region") and entry.requires_region(called_at):
            unknown_rates += ("region",)
        if discount_percent := self._find_discount_percent(entry, model or request_model, minute):
            rates = multiply_rates(rates, 1 - Decimal(discount_percent) / 100)
        if not (rate_table := build_rate_table(rates, minimum_counts)):
            return None
        missing = () if rate_table.is_free else tuple(f"rate:{name}" for name in unknown_rates)
        return Quote(rate_table, "override" if discount_percent else "catalogue", entry.id, missing)

    def _resolve_model(
        self, provider: str, model: str, request_model: str, minute: int
    ) -> tuple[catalog.CatalogEntry | None, Rule | None]:
        """Resolve the response's `model` and the `request_model` to a catalog entry and a rule."""
        entry = self._find_entry(provider, model) if model else None
        rule = self._find_rule(model, minute)
        if not rule and (rule := self._find_rule(request_model, minute)):
            request_entry = self._find_entry(provider, request_model)
            if entry and request_entry and request_entry.id != entry.id:  # a fallback model, which has its own rates
                rule = None
        # A known model name in the response takes precedence over an alias of the requested name.
        if rule and rule.alias_of and (not entry or rule.model.lower() == model.lower()):
            entry = self._find_entry(provider, rule.alias_of) or self._find_entry("", rule.alias_of)
            rule = self._find_rule(rule.alias_of, minute)
        elif not entry and request_model:
            entry = self._find_entry(provider, request_model)
        if entry and not (rule and rule.rates):
            rule = self._find_rule(entry.model.id, minute)  # a model's rule applies to its dated releases
        return entry, rule

    def _find_discount_percent(self, entry: catalog.CatalogEntry, model: str, minute: int) -> str:
        """Return the most specific discount, or "": for a model at this provider, for a model, for this provider.

        A discount of 0 has ended, so a less specific one applies.
        """
        names = (model.lower(), entry.model.id.lower()) if model else (entry.model.id.lower(),)
        scopes = [(provider_id, name) for provider_id in (entry.provider.id, "") for name in names]
        for scope in (*scopes, (entry.provider.id, "")):
            rule = _find_active_rule(self._discounts_by_scope.get(scope, ()), minute)
            if rule and Decimal(rule.discount_percent):
                return rule.discount_percent
        return ""

    def _find_rule(self, model: str, minute: int) -> Rule | None:
        return _find_active_rule(self._rules_by_model.get(model.lower(), ()), minute)


def _find_active_rule(rules: Iterable[Rule], minute: int) -> Rule | None:
    """Return the first of `rules` that has started by `minute`."""
    return next((rule for rule in rules if rule.since_us // _MINUTE_US <= minute), None)


def _quote_override(rule: Rule, catalog_price: catalog.CatalogPrice | None, modifiers: dict[str, str]) -> Quote | None:
    """Return the quote for a rule's own rates. They are those of the project's region, at the standard tier."""
    catalog_rates, _, unknown_rates = catalog_price or catalog.CatalogPrice({}, {}, ())
    if not (rate_table := build_rate_table(override_rates(catalog_rates, rule.rates))):
        return None
    missing = tuple(f"rate:{key}={value}" for key, value in modifiers.items() if key not in _REGION_KEYS)
    missing += tuple(f"rate:{name}" for name in unknown_rates if name in UNITS)  # fees that token rates do not cover
    return Quote(rate_table, "override", rule.model, () if rate_table.is_free else missing)


def _calculate_cache_saving(rate_table: RateTable, usage: Usage, cost_nanos: int) -> int:
    """Return the cost without caching minus `cost_nanos`: negative if cache writes cost more than reads saved."""
    if "cache_read_tokens" not in usage and "cache_write_tokens" not in usage:
        return 0
    uncached_usage = {key: count for key, count in usage.items() if not key.startswith("cache_")}
    uncached_nanos, _ = rate_table.calculate_cost(uncached_usage)
    return uncached_nanos - cost_nanos
