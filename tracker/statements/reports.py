"""Builds the messages for a statement and for a weekly digest. Each is an unsaved alert, which the outbox delivers."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date, timedelta
from heapq import nlargest
from typing import Any

from runtab.core.money import format_usd, to_usd
from tracker.accounts.project_lock import ProjectState
from tracker.alerts import outbox
from tracker.alerts.models import Alert, Severity
from tracker.budgets import status
from tracker.common import page_urls
from tracker.common.timestamps import get_midnight_us, to_datetime
from tracker.statements import lines, services
from tracker.statements.lines import ZERO_AMOUNTS, Amounts, Keys
from tracker.statements.models import Statement

MAX_LISTED_LINES = 10
MAX_LISTED_BUDGETS = 5
MIN_LISTED_BUDGET_PERCENT = 80

_WEEK = timedelta(weeks=1)


def build_statement_report(project: ProjectState, statement: Statement) -> Alert:
    """Describe `statement` as issued, with the adjustments to it and to the previous month's."""
    amounts = lines.decode_lines(statement.lines_json)
    detail_lines = list(_describe_amounts(amounts))
    previous_month = (statement.month - timedelta(days=1)).replace(day=1)
    for issued in filter(None, (statement, services.find_statement(project.id, previous_month, statement.group_by))):
        if adjustment_nanos := services.query_lines(project, issued).compute_total().adjustment.cost_nanos:
            detail_lines.append(
                f"Adjustment to {issued.month:%B} since it was issued: {_format_change(adjustment_nanos)}"
            )
    return Alert(
        kind="statement",
        title=f"Statement for {statement.month:%B %Y} by {lines.format_group_by(statement.group_by)}: "
        f"{format_usd(statement.cost_nanos)}",
        detail=_join_lines(detail_lines),
        link=f"{page_urls.build_page_url('statements', project.id)}/{statement.id}",
        facts={
            "statement_id": statement.id,
            "month": f"{statement.month:%Y-%m}",
            **_build_facts(statement.group_by, amounts),
        },
    )


def build_digest_report(project: ProjectState, monday: date, group_by: str) -> Alert:
    """Describe the week from `monday`, compared with the week before, and the budgets that are nearly used."""
    previous_us, since_us, until_us = (get_midnight_us(monday + count * _WEEK, project.zone) for count in (-1, 0, 1))
    amounts = lines.query_amounts(project, since_us, until_us, group_by.split(","))
    previous_amounts = lines.query_amounts(project, previous_us, since_us, group_by.split(","))
    cost_nanos = lines.sum_amounts(amounts.values()).cost_nanos
    previous_cost_nanos = lines.sum_amounts(previous_amounts.values()).cost_nanos
    alerts = Alert.objects.filter(
        project_id=project.id,
        created_at__gte=to_datetime(since_us),
        created_at__lt=to_datetime(until_us),
        severity=Severity.CRITICAL,
    )
    detail_lines = [*_describe_amounts(amounts, previous_amounts), *_describe_budgets(project)]
    if alert_count := alerts.count():
        detail_lines.append(f"Critical alerts in that week: {alert_count:,}")
    query = {"group_by": group_by, "since": f"{monday}T00:00", "until": f"{monday + _WEEK}T00:00"}
    return Alert(
        kind="digest",
        title=f"Week of {monday:%b} {monday.day} by {lines.format_group_by(group_by)}: {format_usd(cost_nanos)}, "
        f"{_format_change(cost_nanos - previous_cost_nanos)} from the week before",
        detail=_join_lines(detail_lines),
        link=page_urls.build_page_url("spend", project.id, query),
        facts={
            "week": str(monday),
            "previous_cost_usd": to_usd(previous_cost_nanos),
            **_build_facts(group_by, amounts),
        },
    )


def _describe_amounts(amounts: Mapping[Keys, Amounts], previous: Mapping[Keys, Amounts] | None = None) -> Iterator[str]:
    """Yield the costliest lines, the sum of the others, and why the total is inexact if it is."""
    total = lines.sum_amounts(amounts.values())
    other_nanos = total.cost_nanos
    for keys in _list_costliest_keys(amounts):
        cost_nanos = amounts[keys].cost_nanos
        other_nanos -= cost_nanos
        text = f"{lines.format_keys(keys)}: {format_usd(cost_nanos)}"
        if previous is not None:
            text += f" ({_format_change(cost_nanos - previous.get(keys, ZERO_AMOUNTS).cost_nanos)})"
        yield text
    if len(amounts) > MAX_LISTED_LINES:
        yield f"{len(amounts) - MAX_LISTED_LINES:,} more: {format_usd(other_nanos)}"
    if not amounts:
        yield "No call was recorded."
    if total.unpriced_calls or total.estimated_calls:
        yield f"Calls with no exact cost: {total.unpriced_calls:,} unpriced, {total.estimated_calls:,} estimated"


def _describe_budgets(project: ProjectState) -> Iterator[str]:
    for budget_status in status.list_statuses_by_percent_used(project.id, project.zone, MAX_LISTED_BUDGETS):
        if budget_status.percent >= MIN_LISTED_BUDGET_PERCENT:
            yield f"Budget at {int(budget_status.percent)}%: {budget_status.budget}"


def _build_facts(group_by: str, amounts: Mapping[Keys, Amounts]) -> dict[str, Any]:
    return {
        "group_by": group_by,
        "cost_usd": to_usd(lines.sum_amounts(amounts.values()).cost_nanos),
        "line_count": len(amounts),
        "lines": [
            {"keys": keys, "cost_usd": to_usd(amounts[keys].cost_nanos)} for keys in _list_costliest_keys(amounts)
        ],
    }


def _list_costliest_keys(amounts: Mapping[Keys, Amounts]) -> list[Keys]:
    return nlargest(MAX_LISTED_LINES, amounts, key=lambda keys: amounts[keys].cost_nanos)


def _format_change(nanos: int) -> str:
    return format_usd(nanos) if nanos < 0 else f"+{format_usd(nanos)}"


def _join_lines(detail_lines: Sequence[str]) -> str:
    return "\n".join(map(outbox.replace_unprintable, detail_lines))
