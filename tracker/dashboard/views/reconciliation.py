"""The page that compares a provider's bill with the recorded spend."""

from functools import partial
from typing import Any

from django.contrib import messages
from django.http.response import HttpResponseBase
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST
from pydantic import ValidationError

from runtab.core.money import format_exact_usd
from tracker.accounts.forms import catch_validation_error
from tracker.common.page_urls import build_page_url
from tracker.dashboard.csv_export import build_csv_response
from tracker.dashboard.decorators import PageRequest, admin_view, project_view
from tracker.dashboard.forms.reconciliation import CostFileForm, ProviderAccountForm
from tracker.dashboard.validation_messages import describe_field_error
from tracker.db.transactions import read_snapshot
from tracker.reconciliation import services
from tracker.reconciliation.api import ComparisonOut, serialize_comparison
from tracker.reconciliation.comparison import DayComparison, compare_days, sum_comparisons
from tracker.reconciliation.importers.csv_file import MAX_FILE_BYTES
from tracker.reconciliation.models import ProviderAccount
from tracker.reconciliation.schemas import DEFAULT_DAYS, DayRange

DEFAULT_PROVIDER = "openai"


@project_view
def reconciliation_detail(request: PageRequest) -> HttpResponseBase:
    """Show one provider's comparison, import a file, or save an account's settings."""
    project = request.project
    accounts = list(project.provider_accounts.order_by("provider"))
    account = next((account for account in accounts if account.provider == request.GET.get("provider")), None)
    account = account or next(iter(accounts), None)
    provider = account.provider if account else DEFAULT_PROVIDER
    initial = {"provider": provider}
    is_import = "import" in request.POST
    file_form = CostFileForm(request.POST if is_import else None, request.FILES or None, "file_%s", initial=initial)
    account_data = None if is_import else request.POST or None
    account_form = ProviderAccountForm(account_data, partial(_load_form_values, project.id, provider))
    if file_form.is_valid():
        provider = file_form.cleaned_data["provider"]
        with catch_validation_error(file_form, "file"):
            days = services.import_file(project.id, provider, file_form.cleaned_data["file"].read(MAX_FILE_BYTES + 1))
            messages.success(request, f"Imported {days[0]} to {days[-1]}.")
            query = {"provider": provider, "since": str(days[-DEFAULT_DAYS:][0]), "until": str(days[-1])}
            return redirect(build_page_url("reconciliation", project.id, query))
    if account_form.is_valid():
        provider = account_form.cleaned_data["provider"]
        with catch_validation_error(account_form), account_form.lock_for_save(project.id):
            services.configure_account(project.id, provider, account_form.settings, request.user.get_username())
            messages.success(request, "Saved.")
            return redirect(build_page_url("reconciliation", project.id, {"provider": provider}))

    try:
        since, until = DayRange.model_validate(
            {name: request.GET.get(name) or None for name in ("since", "until")}
        ).bounds
    except ValidationError as error:
        message = describe_field_error(error.errors()[0])
        return render(request, "dashboard/invalid_query.html", {"error": f"{message}."}, status=400)
    with read_snapshot():
        compared_days = compare_days(request.project_state, account, since, until) if account else []
    if "csv" in request.GET:
        return _build_comparison_csv(compared_days)
    provider_names = services.get_provider_names()
    context = {
        "provider_names": {
            account.provider: provider_names.get(account.provider, account.provider) for account in accounts
        },
        "account": account,
        "since": since,
        "until": until,
        "days": compared_days,
        "total": sum_comparisons(day.total for day in compared_days if day.is_final),
        "file_form": file_form,
        "account_form": account_form,
    }
    return render(request, "reconciliation/detail.html", context)


@admin_view
@require_POST
def provider_account_delete(request: PageRequest, account_id: int) -> HttpResponseBase:
    account = get_object_or_404(request.project.provider_accounts, id=account_id)
    services.delete_account(account, request.user.get_username())
    return redirect("reconciliation", request.project.id)


def _load_form_values(project_id: int, provider: str) -> dict[str, Any]:
    stored_account = ProviderAccount.objects.filter(project_id=project_id, provider=provider).first()
    account = stored_account or ProviderAccount(provider=provider)
    return {
        "provider": account.provider,
        "time_zone": account.time_zone,
        "delay_hours": account.delay_hours,
        "alert_percent": account.alert_percent,
        "alert_min_usd": format_exact_usd(account.alert_min_nanos),
    }


def _build_comparison_csv(days: list[DayComparison]) -> HttpResponseBase:
    rows = (
        [day.day, model, day.is_final, *serialize_comparison(comparison).values()]
        for day in days
        for model, comparison in day.by_model.items()
    )
    return build_csv_response("reconciliation", ["day", "model", "final", *ComparisonOut.model_fields], rows)
