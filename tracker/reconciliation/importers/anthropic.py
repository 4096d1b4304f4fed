"""Reads Anthropic's cost report, and its usage report for token counts. Amounts are in cents, and days are in UTC."""

from datetime import datetime
from decimal import Decimal
from typing import Any

from tracker.reconciliation.importers.paging import iter_buckets
from tracker.reconciliation.statement import Statement, add_service_tier

BASE_URL = "https://api.anthropic.com"
MAX_BUCKETS_PER_PAGE = 31

_TOKEN_FIELDS = ("uncached_input_tokens", "cache_read_input_tokens", "output_tokens")


def fetch_statement(admin_key: str, since: datetime) -> Statement:
    statement = Statement()
    headers = {"X-Api-Key": admin_key, "anthropic-version": "2023-06-01"}
    params = {"starting_at": f"{since:%Y-%m-%dT%H:%M:%SZ}", "bucket_width": "1d", "limit": str(MAX_BUCKETS_PER_PAGE)}

    cost_url = f"{BASE_URL}/v1/organizations/cost_report"
    for bucket in iter_buckets(cost_url, headers, [*params.items(), ("group_by[]", "description")]):
        day = datetime.fromisoformat(bucket["starting_at"]).date()
        statement.costs.setdefault(day, {})
        for result in bucket["results"]:
            usd = Decimal(result["amount"]) / 100
            statement.add_cost(day, _get_model(result), result.get("token_type") or "", usd, result["currency"])

    usage_url = f"{BASE_URL}/v1/organizations/usage_report/messages"
    for bucket in iter_buckets(
        usage_url, headers, [*params.items(), ("group_by[]", "model"), ("group_by[]", "service_tier")]
    ):
        day = datetime.fromisoformat(bucket["starting_at"]).date()
        statement.tokens.setdefault(day, {})
        for result in bucket["results"]:
            model = _get_model(result)
            for name in _TOKEN_FIELDS:
                statement.add_tokens(day, model, name, int(result.get(name) or 0))
            cache_write_count = sum((result.get("cache_creation") or {}).values())
            statement.add_tokens(day, model, "cache_creation", int(cache_write_count))
    return statement


def _get_model(result: dict[str, Any]) -> str:
    return add_service_tier(result.get("model") or "", result.get("service_tier") or "")
