"""Configures provider accounts, imports their costs, and flags the days whose gap exceeds the threshold."""

from collections.abc import Callable
from datetime import UTC, date, datetime, timedelta

from django.core.exceptions import ValidationError
from genai_prices.data_snapshot import get_snapshot

from tracker.accounts.project_lock import get_project_state
from tracker.audit.actions import Action
from tracker.audit.log import record_action
from tracker.common.timestamps import DAY_US, HOUR_US, get_period_start, now_us, to_datetime
from tracker.db.transactions import write_transaction
from tracker.reconciliation.comparison import compare_days
from tracker.reconciliation.importers import anthropic, csv_file, openai
from tracker.reconciliation.models import MONITORED_DAYS, BilledDay, ProviderAccount
from tracker.reconciliation.schemas import AccountSettings
from tracker.reconciliation.statement import Statement, StatementError
from tracker.runs.models import Step

FETCHED_DAYS = 35
MAX_GAP_NANOS = 2**63 - 1  # the range of the column

STATEMENT_FETCHERS: dict[str, Callable[[str, datetime], Statement]] = {
    "openai": openai.fetch_statement,
    "anthropic": anthropic.fetch_statement,
}


def get_provider_names() -> dict[str, str]:
    """Return the display name of each provider id in the price catalog."""
    return {provider.id: provider.name for provider in get_snapshot().providers}


def configure_account(project_id: int, provider: str, settings: AccountSettings, actor: str) -> ProviderAccount:
    """Create or update the account for `provider`, and schedule its import and comparison."""
    with write_transaction():
        account = _get_or_build_account(project_id, provider)
        previous_key = account.admin_key
        values = settings.model_dump(exclude_none=True)
        account.alert_min_nanos = values.pop("alert_min_usd", account.alert_min_nanos)
        for name, value in values.items():
            setattr(account, name, value)
        _validate_admin_key(account)
        if settings.admin_key is not None:
            account.fetched_us = 0
            account.fetch_error = ""
        account.next_run_us = 0
        account.save()
        _record_key_change(account, previous_key, account.admin_key, actor)
    return account


def delete_account(account: ProviderAccount, actor: str) -> None:
    with write_transaction():
        _record_key_change(account, account.admin_key, "", actor)
        account.delete()


def import_file(project_id: int, provider: str, data: bytes) -> list[date]:
    """Replace the days that a CSV file covers, and return them. An invalid file changes nothing."""
    try:
        statement = csv_file.parse_statement(data, _get_or_build_account(project_id, provider).zone)
    except StatementError as error:
        raise ValidationError(str(error)) from None
    with write_transaction():
        account = _get_or_build_account(project_id, provider)
        account.next_run_us = 0
        account.save()
        return _store_statement(account, statement)


def reconcile_next_account() -> bool:
    """The background job: for one account that is due, fetch its costs if they are a day old, and update its gaps."""
    current_us = now_us()
    account = ProviderAccount.objects.filter(next_run_us__lte=current_us).select_related("project").first()
    if account is None:
        return False
    with write_transaction():
        unclaimed = ProviderAccount.objects.filter(id=account.id, next_run_us=account.next_run_us)
        is_claimed = unclaimed.update(next_run_us=current_us + HOUR_US)
    if is_claimed:
        if account.admin_key and account.fetched_us <= current_us - DAY_US:
            _fetch_costs(account)
        _update_alert_gaps(account)
    return True


def _get_or_build_account(project_id: int, provider: str) -> ProviderAccount:
    provider = provider.strip().lower()
    if provider not in get_provider_names():
        raise ValidationError(f"provider must be an id such as openai, anthropic or google, got {provider[:60]!r}.")
    account = ProviderAccount.objects.filter(project_id=project_id, provider=provider).first()
    return account or ProviderAccount(project_id=project_id, provider=provider)


def _record_key_change(account: ProviderAccount, previous_key: str, new_key: str, actor: str) -> None:
    if new_key != previous_key:
        summary = f"{'set' if new_key else 'removed'} the admin key of the provider {account.provider}"
        record_action(account.project_id, actor, Action.PROVIDER_KEY_CHANGED, summary)


def _validate_admin_key(account: ProviderAccount) -> None:
    if not account.admin_key:
        return
    if account.provider not in STATEMENT_FETCHERS:
        raise ValidationError(
            f"admin_key applies only to {' and '.join(STATEMENT_FETCHERS)}. Import a CSV file instead."
        )
    if not (account.admin_key.isascii() and account.admin_key.isprintable()):
        raise ValidationError("admin_key must contain only printable ASCII characters.")
    if account.time_zone != "UTC":
        raise ValidationError(
            f"time_zone must be UTC with an admin_key, as the cost API's days are, got {account.time_zone}."
        )


def _fetch_costs(account: ProviderAccount) -> None:
    """Import the recent days from the provider's API. A failure is stored, and retried at the next hourly run."""
    since = to_datetime(get_period_start("day", now_us() - FETCHED_DAYS * DAY_US, UTC))
    unchanged_account = ProviderAccount.objects.filter(id=account.id, admin_key=account.admin_key)
    try:
        statement = STATEMENT_FETCHERS[account.provider](account.admin_key, since)
    except (StatementError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        message = str(error) if isinstance(error, StatementError) else "The provider's response has an unknown format."
        with write_transaction():
            unchanged_account.update(fetch_error=message)
        return
    with write_transaction():
        if unchanged_account.update(fetched_us=now_us(), fetch_error=""):
            _store_statement(account, statement)


def _store_statement(account: ProviderAccount, statement: Statement) -> list[date]:
    days = sorted(statement.costs.keys() | statement.tokens.keys())
    stored_days = {billed_day.day: billed_day for billed_day in account.days.filter(day__in=days)}
    for day in days:
        billed_day = stored_days.get(day) or BilledDay(account=account, day=day)
        if day in statement.costs:
            if billed_day.costs not in (None, statement.costs[day]):
                billed_day.tokens = {}  # they belong to the previous costs
            billed_day.costs = statement.costs[day]
            billed_day.imported_us = now_us()
        billed_day.tokens = statement.tokens.get(day, billed_day.tokens)
        billed_day.save()
    return days


def _update_alert_gaps(account: ProviderAccount) -> None:
    """Compare the recent final days. The day of the project's first step and earlier ones are not fully tracked."""
    first_step_us = (
        Step.objects.filter(project_id=account.project_id).order_by("billed_us").values_list("billed_us").first()
    )
    if first_step_us is None:
        return
    today = to_datetime(now_us(), account.zone).date()
    first_tracked_day = to_datetime(first_step_us[0], account.zone).date() + timedelta(days=1)
    since = max(today - timedelta(days=MONITORED_DAYS), first_tracked_day)
    gap_by_day = {}
    for comparison in compare_days(get_project_state(account.project), account, since, today):
        total = comparison.total
        threshold_nanos = max(account.alert_min_nanos, abs(total.billed) * account.alert_percent // 100)
        is_over = comparison.is_final and abs(total.difference) > threshold_nanos
        gap_by_day[comparison.day] = max(-MAX_GAP_NANOS, min(total.difference, MAX_GAP_NANOS)) if is_over else 0
    with write_transaction():
        for day, gap_nanos in gap_by_day.items():
            account.days.filter(day=day).update(alert_gap_nanos=gap_nanos)
