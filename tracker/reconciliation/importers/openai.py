"""Reads OpenAI's Costs API. Amounts are in dollars, and days are in UTC."""

from datetime import UTC, datetime
from decimal import Decimal

from tracker.reconciliation.importers.paging import iter_buckets
from tracker.reconciliation.statement import Statement, add_service_tier, split_line_item

BASE_URL = "https://api.openai.com"
MAX_BUCKETS_PER_PAGE = 180


def fetch_statement(admin_key: str, since: datetime) -> Statement:
    statement = Statement()
    headers = {"Authorization": f"Bearer {admin_key}"}
    params = {"start_time": str(int(since.timestamp())), "group_by": "line_item", "limit": str(MAX_BUCKETS_PER_PAGE)}
    for bucket in iter_buckets(f"{BASE_URL}/v1/organization/costs", headers, list(params.items())):
        day = datetime.fromtimestamp(bucket["start_time"], UTC).date()
        statement.costs.setdefault(day, {})
        statement.tokens.setdefault(day, {})
        for result in bucket["results"]:
            model, label = split_line_item(result.get("line_item") or "")
            model = add_service_tier(result.get("model") or model, result.get("line_item") or "")
            label = result.get("token_type") or label
            amount = result.get("amount") or {}
            statement.add_cost(day, model, label, Decimal(amount.get("value") or 0), amount.get("currency") or "usd")
            quantity = Decimal(result.get("quantity") or 0)
            statement.add_quantity(day, model, label, quantity, result.get("quantity_unit") or "")
    return statement
