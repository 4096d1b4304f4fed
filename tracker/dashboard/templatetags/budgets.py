"""The filters and tags that display a budget's status: `{% load budgets %}`."""

from collections.abc import Iterable

from django import template
from django.template import RequestContext
from django.utils.html import format_html

from runtab.core.budget import EACH
from tracker.budgets.approvals import compute_minimum_grants
from tracker.budgets.conditions import Condition, ConditionCode
from tracker.budgets.models import Approval, Budget
from tracker.budgets.status import BudgetStatus
from tracker.common.page_urls import build_page_url, build_run_url
from tracker.common.timestamps import to_datetime
from tracker.dashboard import formatting
from tracker.dashboard.templatetags.ui import render_cost

register = template.Library()

_PERIOD_DATE_FORMATS = {"hour": "M j, H:i", "day": "D, M j", "week": r"\W\e\e\k \o\f M j", "month": "F Y"}
_WARNING_RATIO = 0.8
# The CSS class and the label of each condition.
_CONDITION_BADGES: dict[ConditionCode, tuple[str, str]] = {
    "no_agent": ("warning", "Matches no agent"),
    "no_user": ("warning", "Matches no end user"),
    "no_tag": ("warning", "Matches no tag"),
    "no_run": ("warning", "Matches no run"),
    "not_enforced": ("warning", "Not enforced"),
    "suspended": ("error", "Suspended"),
    "paused": ("warning", "Paused"),
    "denied": ("error", "Denied"),
}
CONDITION_LABELS = {code: label for code, (_, label) in _CONDITION_BADGES.items()}


@register.filter(name="amount")
def format_budget_amount(budget: Budget, amount: int) -> str:
    return budget.format_amount(amount)


@register.simple_tag(name="budget_decimal_places")
def choose_table_decimal_places(statuses: Iterable[BudgetStatus]) -> int:
    """Return the argument of `column_amount` and `spent_amount` for a table of `statuses`."""
    amounts_nanos = (
        amount
        for status in statuses
        if status.budget.unit == Budget.Unit.USD
        for amount in (status.spent, status.held, status.limit)
    )
    return formatting.choose_decimal_places(amounts_nanos, cents_from_usd=10)


@register.simple_tag(name="column_amount")
def format_column_amount(budget: Budget, amount: int, decimal_places: int) -> str:
    if budget.unit == Budget.Unit.USD:
        return formatting.format_dollars(amount, decimal_places)
    return budget.format_amount(amount)


@register.filter(name="spent_amount")
def render_spent_amount(status: BudgetStatus, decimal_places: int | None = None) -> str:
    if status.budget.unit == Budget.Unit.USD:
        return render_cost(status.totals, decimal_places)
    return status.budget.format_amount(status.spent)


@register.filter(name="period_name")
def format_period_name(status: BudgetStatus) -> str:
    date_format = _PERIOD_DATE_FORMATS.get(status.budget.period)
    return formatting.format_timestamp(status.partition.start_us, date_format) if date_format else "All time"


@register.filter(name="partition_name")
def format_partition_name(status: BudgetStatus) -> str:
    """Return the partition's agent, end user and tag, each only if the budget is partitioned by it."""
    return " · ".join(_get_partition_scope(status).values())


@register.simple_tag(name="new_exception_url", takes_context=True)
def build_new_exception_url(context: RequestContext, status: BudgetStatus) -> str:
    """Return the URL of the form for a budget that replaces that of `status` in its partition."""
    query = {"overrides": str(status.budget.id), **_get_partition_scope(status)}
    return build_page_url("budget_new", context["project"].id, query)


@register.filter(name="scope_name")
def format_scope_name(status: BudgetStatus) -> str:
    """Return the agent and end user whose spend the status counts."""
    names = [name for name in (status.partition.agent, status.partition.user, status.partition.tag) if name]
    if not names or any(name.endswith(EACH) for name in names):  # EACH means that no partition has any usage yet
        return status.budget.scope_label
    return " · ".join(names)


@register.filter(name="condition_badge")
def render_condition_badge(condition: Condition) -> str:
    return format_html('<span class="badge {}">{}</span>', *_CONDITION_BADGES[condition.code])


@register.simple_tag(name="with_minimum_grants", takes_context=True)
def pair_with_minimum_grants(context: RequestContext, approvals: Iterable[Approval]) -> list[tuple[Approval, int]]:
    pending = list(approvals)
    return list(zip(pending, compute_minimum_grants(pending, context["project"].zone), strict=True))


@register.simple_tag(name="meter")
def render_meter(status: BudgetStatus) -> str:
    """Render a bar of the spent and held fractions of the limit. It is amber from 80% spent, and red from 100%."""
    spent_ratio = status.spent / status.limit
    held_ratio = status.held / status.limit
    css_class = ""
    if spent_ratio >= 1:
        css_class = "error"
    elif spent_ratio >= _WARNING_RATIO:
        css_class = "warning"
    return format_html(
        '<span class="meter {css_class}" role="img" aria-label="{percent} used">'
        '<span style="width: {spent_width}%"></span><span class="held" style="width: {held_width}%"></span></span>',
        css_class=css_class,
        percent=formatting.format_percent(spent_ratio),
        spent_width=f"{min(spent_ratio, 1) * 100:.1f}",
        held_width=f"{min(held_ratio, 1) * 100:.1f}",
    )


@register.simple_tag(name="meter_with_percent")
def render_meter_with_percent(status: BudgetStatus) -> str:
    return format_html(
        '<span class="share">{meter}<span class="num muted desktop-only">{percent}</span></span>',
        meter=render_meter(status),
        percent=formatting.format_percent(status.spent / status.limit),
    )


@register.simple_tag(name="partition_runs_url", takes_context=True)
def build_partition_runs_url(context: RequestContext, status: BudgetStatus) -> str:
    """Return the URL of the run, or of the list of runs, whose spend the status counts."""
    project = context["project"]
    partition = status.partition
    if partition.trace_id:
        return build_run_url(project.id, partition.trace_id)
    scope = {"involving": partition.agent, "user": partition.user, "tag": partition.tag}
    query = {name: value for name, value in scope.items() if not value.endswith(EACH)}
    if status.resets_us:
        query["since"] = to_datetime(partition.start_us, project.zone).isoformat(timespec="minutes")
        query["until"] = to_datetime(status.resets_us, project.zone).isoformat(timespec="minutes")
    return build_page_url("runs", project.id, {**query, "sort": "cost"})


def _get_partition_scope(status: BudgetStatus) -> dict[str, str]:
    """Return the names that the partition has in place of its budget's patterns, by field."""
    scope = {field: getattr(status.partition, field) for field in ("agent", "user", "tag")}
    return {field: name for field, name in scope.items() if name and name != getattr(status.budget, field)}
