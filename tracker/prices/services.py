"""Validates and stores price rules. Change prices through `operations.price_changes`, which also audits them."""

from collections.abc import Mapping, Sequence
from decimal import Decimal

from django.core.exceptions import ValidationError

from runtab.core.pricing import catalog
from runtab.core.pricing.price_list import PriceList
from tracker.accounts.project_lock import LockedProject
from tracker.common.timestamps import now_us
from tracker.prices.descriptions import FREE_RATES
from tracker.prices.models import PriceRule, Repricing
from tracker.prices.price_list_cache import convert_rule

MAX_RATE = 10_000

# The rates that a rule can override: their names in the API, and the genai-prices keys that they are stored under.
CATALOG_KEYS_BY_RATE_NAME = {
    "input_usd_per_million": "input_mtok",
    "output_usd_per_million": "output_mtok",
    "cache_read_usd_per_million": "cache_read_mtok",
    "cache_write_usd_per_million": "cache_write_mtok",
    "cache_write_1h_usd_per_million": "cache_write_1h_mtok",
    "web_search_usd_per_thousand": "web_searches_kcount",
}


def build_rule(
    project_id: int,
    *,
    model: str,
    since_us: int,
    rates: Mapping[str, Decimal | None],
    alias_of: str = "",
    free: bool = False,
    provider: str = "",
    discount_percent: Decimal | None = None,
) -> PriceRule:
    """Return an unsaved rule, or raise `ValidationError`.

    Exactly one of `rates` (keyed by API name), `alias_of`, `free` and `discount_percent` must be set.
    """
    rule = PriceRule(project_id=project_id, model=model.strip().lower(), since_us=since_us, alias_of=alias_of.strip())
    provider = provider.strip()
    catalog_rates = {CATALOG_KEYS_BY_RATE_NAME[name]: f"{rate:f}" for name, rate in rates.items() if rate is not None}
    if "\0" in rule.model + rule.alias_of or (not rule.model and discount_percent is None):
        raise ValidationError("Give the model's name as it appears in your runs.")
    if sum(map(bool, (catalog_rates, rule.alias_of, free, discount_percent is not None))) != 1:
        raise ValidationError("Set exactly one of these: rates, an alias of another model, free, or a discount.")
    if discount_percent is not None:
        rule.provider, rule.model = _resolve_discount_scope(provider, rule.model)
        rule.discount_percent = f"{abs(discount_percent).normalize():f}"
    elif provider:
        raise ValidationError("Only a discount can have a provider. Other rules apply to a model at every provider.")
    elif rule.alias_of:
        if rule in find_broken_aliases([rule, *PriceRule.objects.filter(project_id=project_id)]):
            message = f"{rule.alias_of!r} has no price, so it cannot be the target of an alias. Try provider/model."
            raise ValidationError(message)
    else:
        rule.rates = FREE_RATES if free else catalog_rates
        _validate_rates(rule.rates)
    return rule


def save_rule(project: LockedProject, rule: PriceRule) -> PriceRule | None:
    """Save `rule` and schedule a repricing. Return the rule for the same models and start that it replaced, if any.

    A discount replaces only a discount, and is replaced only by one.
    """
    rule.time_zone = project.zone.key
    siblings = PriceRule.objects.filter(project_id=project.id, provider=rule.provider, model=rule.model)
    matches = [
        other
        for other in siblings
        if bool(other.discount_percent) == bool(rule.discount_percent)
        and (other.since_us == rule.since_us or other.local_since == rule.local_since)
    ]
    if matches:
        rule.id = matches[0].id
        siblings.filter(id__in=[other.id for other in matches[1:]]).delete()
    rule.save()
    schedule_repricing(project)
    return matches[0] if matches else None


def schedule_repricing(project: LockedProject) -> None:
    """Replace any repricing in progress with one that starts from the first step."""
    Repricing.objects.filter(project_id=project.id).delete()
    Repricing.objects.create(project_id=project.id, done_step_id=0)


def find_broken_aliases(rules: Sequence[PriceRule]) -> list[PriceRule]:
    """Return the aliases in `rules` whose target has no price, in the catalog or from a rule with rates."""
    price_list = PriceList(convert_rule(rule) for rule in rules if rule.rates)
    return [rule for rule in rules if rule.alias_of and not price_list.get_quote({"model": rule.alias_of}, now_us())]


def find_dependent_aliases(rule: PriceRule, rules: Sequence[PriceRule]) -> list[PriceRule]:
    """Return the aliases of `rule`'s model that would have no price if `rule` were removed from `rules`."""
    aliases = [other for other in rules if other.alias_of.lower() == rule.model] if rule.rates else []
    if not aliases:
        return []
    return find_broken_aliases([*aliases, *(other for other in rules if other.rates and other != rule)])


def get_rule_rates(rule: PriceRule) -> dict[str, str | None]:
    """Return a rule's rates by API name, with None for each that it does not set."""
    return {name: rule.rates.get(catalog_key) for name, catalog_key in CATALOG_KEYS_BY_RATE_NAME.items()}


def _validate_rates(catalog_rates: Mapping[str, str]) -> None:
    if "input_mtok" not in catalog_rates or "output_mtok" not in catalog_rates:
        raise ValidationError("Give both an input and an output rate. Either may be 0.")
    if "cache_write_1h_mtok" in catalog_rates and "cache_write_mtok" not in catalog_rates:
        raise ValidationError("A rate for one-hour cache writes needs the ordinary cache write rate too.")


def _resolve_discount_scope(provider: str, model: str) -> tuple[str, str]:
    """Return the catalog's ids for a discount's `provider` and `model`, either of which may be empty."""
    if not provider and not model:
        raise ValidationError("Give the provider, the model, or both, that the discount applies to.")
    provider_id = catalog.find_provider_id(provider) if provider else ""
    if provider_id is None:
        raise ValidationError(f"The catalog has no provider {provider!r}. Try an id such as openai, aws or google.")
    if not model:
        return provider_id, ""
    entry = catalog.find_entry(provider_id, model)
    if entry is None or provider_id not in ("", entry.provider.id):
        location = f" at {provider_id}" if provider_id else ""
        raise ValidationError(f"The catalog has no price for {model!r}{location} to discount. Set its rates instead.")
    names_provider = model.startswith(f"{entry.provider.id}/")
    return entry.provider.id if names_provider else provider_id, entry.model.id.lower()
