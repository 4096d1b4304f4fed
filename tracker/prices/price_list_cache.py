"""Builds and caches each project's price list: the catalog, overridden by the project's price rules."""

import os
from functools import cache, lru_cache

from django.conf import settings
from genai_prices import UpdatePrices
from genai_prices.data_snapshot import get_snapshot

from runtab.core.pricing.price_list import PriceList, Rule
from tracker.accounts.project_lock import ProjectState
from tracker.prices.models import PriceRule


def load_price_rules(project_id: int) -> list[Rule]:
    """Return a project's price rules in the form that `PriceList` takes."""
    return [convert_rule(rule) for rule in PriceRule.objects.filter(project_id=project_id)]


def convert_rule(rule: PriceRule) -> Rule:
    return Rule(
        model=rule.model,
        since_us=rule.since_us,
        rates=rule.rates,
        alias_of=rule.alias_of,
        provider=rule.provider,
        discount_percent=rule.discount_percent,
    )


def get_price_list(project: ProjectState) -> PriceList:
    """Return the project's price list, which is cached until its policy version or the catalog changes."""
    _start_catalog_updater(os.getpid())
    return _build_price_list(project, get_snapshot().timestamp)


@lru_cache(maxsize=64)
def _build_price_list(project: ProjectState, catalog_version: object) -> PriceList:
    """Build a price list. `catalog_version` is only part of the cache key."""
    return PriceList(load_price_rules(project.id))


@cache
def _start_catalog_updater(process_id: int) -> None:
    """Start the thread that refreshes the catalog from `RUNTAB_PRICES_URL`, if that is set.

    This runs once for each `process_id`, because the thread does not survive a fork.
    """
    if url := settings.PRICES_URL:
        updater = UpdatePrices() if url == "default" else UpdatePrices(url=url)
        updater.start()
