"""The HTTP API for provider accounts, their imports and their comparison with recorded spend."""

from datetime import date, datetime
from typing import Any

from django.shortcuts import get_object_or_404
from ninja import Field, Query, Router, Status
from pydantic import BaseModel

from runtab.core.money import to_usd
from tracker.accounts.api_keys import ApiRequest, admin_key, read_key
from tracker.common.timestamps import to_datetime
from tracker.db.transactions import read_snapshot
from tracker.reconciliation import services
from tracker.reconciliation.comparison import Comparison, compare_days, sum_comparisons
from tracker.reconciliation.importers.csv_file import MAX_FILE_BYTES
from tracker.reconciliation.models import ProviderAccount
from tracker.reconciliation.schemas import AccountSettings, DayRange

router = Router(tags=["reconciliation"], auth=admin_key)

_CSV_BODY = {"requestBody": {"required": True, "content": {"text/csv": {"schema": {"type": "string"}}}}}


class ProviderAccountOut(BaseModel):
    provider: str
    has_admin_key: bool
    time_zone: str
    delay_hours: int
    alert_percent: int
    alert_min_usd: str
    fetched_at: datetime | None
    fetch_error: str


class ProviderAccountListOut(BaseModel):
    results: list[ProviderAccountOut]


class ComparisonOut(BaseModel):
    billed_usd: str
    recorded_usd: str
    difference_usd: str = Field(description="Billed minus recorded, and the sum of the next four")
    untracked_usd: str = Field(description="Billed tokens that no step reports")
    inexact_usd: str = Field(description="Due to unpriced or estimated calls")
    rates_usd: str = Field(description="Due to different rates for the same tokens")
    unexplained_usd: str = Field(description="Not split, because the provider's token counts were not imported")


class ComparisonRowOut(ComparisonOut):
    day: date
    model: str = Field(description="Empty for charges that have no model")
    final: bool = Field(description="False while the provider may still revise the day")


class ReconciliationOut(BaseModel):
    totals: ComparisonOut = Field(description="Of the final days")
    results: list[ComparisonRowOut]


class ImportOut(BaseModel):
    since: date
    until: date


@router.get("/reconciliation", response=ProviderAccountListOut, auth=read_key)
def list_provider_accounts(request: ApiRequest) -> dict[str, Any]:
    accounts = ProviderAccount.objects.filter(project_id=request.auth.project.id).order_by("provider")
    return {"results": [_serialize_account(account) for account in accounts]}


@router.get("/reconciliation/{provider}", response=ReconciliationOut, auth=read_key)
def get_reconciliation(request: ApiRequest, provider: str, day_range: Query[DayRange]) -> dict[str, Any]:
    """Compare the provider's bill with the recorded spend, by day and model."""
    with read_snapshot():
        days = compare_days(request.auth.project, _get_account(request, provider), *day_range.bounds)
    return {
        "totals": serialize_comparison(sum_comparisons(day.total for day in days if day.is_final)),
        "results": [
            {"day": day.day, "model": model, "final": day.is_final, **serialize_comparison(comparison)}
            for day in days
            for model, comparison in day.by_model.items()
        ],
    }


@router.post("/reconciliation", response=ProviderAccountOut)
def configure_provider_account(request: ApiRequest, provider: str, body: AccountSettings) -> dict[str, Any]:
    """Create the account for `provider`, or change its settings."""
    return _serialize_account(services.configure_account(request.auth.project.id, provider, body, request.auth.name))


@router.post("/reconciliation-imports", response=ImportOut, openapi_extra=_CSV_BODY)
def import_provider_costs(request: ApiRequest, provider: str) -> dict[str, date]:
    """Import the CSV file in the body. It replaces the days that it covers."""
    days = services.import_file(request.auth.project.id, provider, request.read(MAX_FILE_BYTES + 1))
    return {"since": days[0], "until": days[-1]}


@router.delete("/reconciliation/{provider}", response={204: None})
def delete_provider_account(request: ApiRequest, provider: str) -> Status[None]:
    """Delete the account, its key and its imported costs."""
    services.delete_account(_get_account(request, provider), request.auth.name)
    return Status(204, None)


def serialize_comparison(comparison: Comparison) -> dict[str, str]:
    """Return the fields of `ComparisonOut`."""
    return {field: to_usd(getattr(comparison, field.removesuffix("_usd"))) for field in ComparisonOut.model_fields}


def _get_account(request: ApiRequest, provider: str) -> ProviderAccount:
    return get_object_or_404(ProviderAccount, project_id=request.auth.project.id, provider=provider.replace("\0", ""))


def _serialize_account(account: ProviderAccount) -> dict[str, Any]:
    return {
        "provider": account.provider,
        "has_admin_key": bool(account.admin_key),
        "time_zone": account.time_zone,
        "delay_hours": account.delay_hours,
        "alert_percent": account.alert_percent,
        "alert_min_usd": to_usd(account.alert_min_nanos),
        "fetched_at": to_datetime(account.fetched_us) if account.fetched_us else None,
        "fetch_error": account.fetch_error,
    }
