"""The HTTP API for price rules and repricing."""

from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any

from django.shortcuts import get_object_or_404
from ninja import Field, Router, Status
from pydantic import BaseModel

from tracker.accounts.api_keys import ApiRequest, admin_key, read_key
from tracker.common.schemas import Strict, Timestamp
from tracker.common.timestamps import to_datetime, to_optional_us
from tracker.db.pagination import Cursor, get_offset_page
from tracker.operations import price_changes
from tracker.prices import services
from tracker.prices.models import PriceRule, Repricing

router = Router(tags=["prices"], auth=admin_key)

Rate = Annotated[Decimal, Field(ge=0, le=services.MAX_RATE, decimal_places=12)]
Percent = Annotated[Decimal, Field(ge=0, le=100, decimal_places=4)]
_CACHE_RATE_DEFAULT = "When omitted, it keeps the catalog's ratio to the input rate"


class RuleFields(BaseModel):
    """The fields that are common to the request and the response."""

    model: str = Field("", max_length=200, description="Empty for a discount on all models of `provider`")
    provider: str = Field("", max_length=200, description="Limits a discount to this provider")
    discount_percent: Percent | None = Field(None, description="Taken off the catalog's rates and fees")
    alias_of: str = Field("", max_length=200, description="Price it as this model")
    input_usd_per_million: Rate | None = None
    output_usd_per_million: Rate | None = None
    cache_read_usd_per_million: Rate | None = Field(None, description=_CACHE_RATE_DEFAULT)
    cache_write_usd_per_million: Rate | None = Field(None, description=_CACHE_RATE_DEFAULT)
    cache_write_1h_usd_per_million: Rate | None = Field(None, description=_CACHE_RATE_DEFAULT)
    web_search_usd_per_thousand: Rate | None = Field(None, description="The catalog's fee when omitted")


class RuleIn(RuleFields, Strict):
    since: Timestamp | None = Field(None, description="All time when omitted")
    free: bool = False


class RuleOut(RuleFields):
    id: int
    since: datetime | None
    broken: bool = Field(False, description="Whether it is an alias of a model that has no price")


class PricesOut(BaseModel):
    results: list[RuleOut]
    next: int | None
    repricing_percent: int | None = Field(description="Null when no repricing is pending")


@router.get("/prices", response=PricesOut, auth=read_key)
def list_prices(request: ApiRequest, cursor: Cursor | None = None) -> dict[str, Any]:
    """List the price rules. To find models without a price, see `unpriced_calls` in /usage?group_by=model."""
    project_id = request.auth.project.id
    repricing = Repricing.objects.filter(project_id=project_id).first()
    rules = PriceRule.objects.filter(project_id=project_id).order_by("model", "provider", "since_us", "id")
    page = get_offset_page(rules, cursor)
    has_alias = any(rule.alias_of for rule in page.rows)  # its target may be on another page
    broken_aliases = set(services.find_broken_aliases(list(rules))) if has_alias else set()
    results = [_serialize_rule(rule) | {"broken": rule in broken_aliases} for rule in page.rows]
    return {"results": results, "next": page.next_cursor, "repricing_percent": repricing and repricing.percent}


@router.post("/prices", response={201: RuleOut})
def set_price(request: ApiRequest, body: RuleIn) -> Status[dict[str, Any]]:
    """Create or replace a rule, with rates, `alias_of`, `free` or `discount_percent`, and reprice stored steps."""
    project = request.auth.project
    rates = {name: getattr(body, name) for name in services.CATALOG_KEYS_BY_RATE_NAME}
    since_us = to_optional_us(body.since, project.zone) or 0
    other_fields = body.model_dump(exclude={"since", *rates})
    rule = services.build_rule(project.id, since_us=since_us, rates=rates, **other_fields)
    price_changes.set_rule(rule, request.auth.name)
    return Status(201, _serialize_rule(rule))


@router.post("/prices/reprice", response={202: None})
def reprice_history(request: ApiRequest) -> Status[None]:
    """Reprice all stored steps in the background, for example after an upgrade with a newer catalog."""
    price_changes.reprice_history(request.auth.project.id, request.auth.name)
    return Status(202, None)


@router.delete("/prices/{int:rule_id}", response={204: None})
def delete_price(request: ApiRequest, rule_id: int) -> Status[None]:
    """Delete a rule. Stored steps are repriced in the background."""
    rule = get_object_or_404(PriceRule, project_id=request.auth.project.id, id=rule_id)
    price_changes.delete_rule(rule, request.auth.name)
    return Status(204, None)


def _serialize_rule(rule: PriceRule) -> dict[str, Any]:
    since = to_datetime(rule.since_us) if rule.since_us else None
    return {
        "id": rule.id,
        "model": rule.model,
        "provider": rule.provider,
        "discount_percent": rule.discount_percent or None,
        "alias_of": rule.alias_of,
        "since": since,
        **services.get_rule_rates(rule),
    }
