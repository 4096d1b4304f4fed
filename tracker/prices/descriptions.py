"""Describes a price rule in words, for the Prices page and the audit log."""

from datetime import time

from django.utils import dateformat

from tracker.prices.models import PriceRule

FREE_RATES = {"input_mtok": "0", "output_mtok": "0"}
_LABEL_BY_PRICE_KEY = {
    "input_mtok": "in",
    "output_mtok": "out",
    "cache_read_mtok": "cache read",
    "cache_write_mtok": "cache write",
    "cache_write_1h_mtok": "1-hour cache write",
    "web_searches_kcount": "per 1,000 searches",
}


def describe_scope(rule: PriceRule) -> str:
    """Return the models that `rule` covers."""
    if not rule.model:
        return f"all {rule.provider} models"
    return f"{rule.model} at {rule.provider}" if rule.provider else rule.model


def describe_start(rule: PriceRule, project_time_zone: str) -> str:
    """Return when `rule` starts, naming its time zone if that is not the project's. Return "" for all time."""
    since = rule.local_since
    if since is None:
        return ""
    text = dateformat.format(since, "M j Y" if since.time() == time.min else "M j Y, H:i")
    return text if rule.time_zone == project_time_zone else f"{text} ({rule.time_zone})"


def describe_price(rule: PriceRule) -> str:
    if rule.discount_percent:
        return f"{rule.discount_percent}% off the catalog"
    if rule.alias_of:
        return f"as {rule.alias_of}"
    if rule.rates == FREE_RATES:
        return "free"
    return ", ".join(f"${rule.rates[key]} {label}" for key, label in _LABEL_BY_PRICE_KEY.items() if key in rule.rates)
