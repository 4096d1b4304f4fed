"""The pages that list, show, issue and send statements, and that schedule reports."""

from datetime import date, timedelta

from django.contrib import messages
from django.core.paginator import Paginator
from django.http import HttpResponse
from django.http.response import HttpResponseBase
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone
from django.views.decorators.http import require_POST

from tracker.common.page_urls import PageQuery, build_page_url
from tracker.common.timestamps import get_midnight_us, get_period_bounds, now_us, to_datetime
from tracker.dashboard.decorators import PageRequest, admin_view, read_only_view
from tracker.dashboard.forms.statements import RecipientForm, ScheduleForm, list_dimension_choices
from tracker.dashboard.statement_csv import export_statement
from tracker.runs.dimension_filters import NO_VALUE
from tracker.runs.time_range import InvalidQueryError
from tracker.statements import lines, schedules, services
from tracker.statements.lines import Line
from tracker.statements.models import Statement
from tracker.usage.groups import NAME_FIELDS
from tracker.usage.row_source import TAG_PREFIX

STATEMENTS_PER_PAGE = 50
LINES_PER_PAGE = 200
MONTH_CHOICE_COUNT = 25


@read_only_view
def statement_list(request: PageRequest) -> HttpResponse:
    project = request.project
    month_choices = {f"{month:%Y-%m}": f"{month:%B %Y}" for month in _list_recent_months()}
    page = Paginator(services.list_statements(project.id), STATEMENTS_PER_PAGE).get_page(request.GET.get("page"))
    context = {
        "page": page,
        "rows": [(statement, lines.format_group_by(statement.group_by)) for statement in page],
        "month_choices": month_choices,
        "last_month": list(month_choices)[1],
        "dimension_choices": list_dimension_choices(project.id),
        "schedules": [
            (schedule, lines.format_group_by(schedule.group_by), schedules.get_due_us(schedule, request.project_state))
            for schedule in project.report_schedules.select_related("channel").order_by("id")
        ],
        "form": ScheduleForm(None, project),
        "has_channels": project.channels.exists(),
    }
    return render(request, "statements/list.html", context)


@read_only_view
def statement_draft(request: PageRequest) -> HttpResponseBase:
    """Show the draft for `month` and `group_by`, or redirect to its statement if that has been issued."""
    month = services.parse_month(request.GET.get("month") or f"{_list_recent_months()[1]:%Y-%m}")
    group_by = services.normalize_group_by(",".join(request.GET.getlist("group_by")) or "agent")
    if statement := services.find_statement(request.project.id, month, group_by):
        return redirect("statement", request.project.id, statement.id)
    return _render_statement(request, services.build_draft(request.project_state, month, group_by))


@read_only_view
def statement_detail(request: PageRequest, statement_id: int) -> HttpResponseBase:
    return _render_statement(request, get_object_or_404(services.list_statements(request.project.id), id=statement_id))


@admin_view
@require_POST
def statement_issue(request: PageRequest) -> HttpResponse:
    try:
        statement, _ = services.issue_statement(
            request.project_state,
            services.parse_month(request.POST.get("month", "")),
            services.normalize_group_by(request.POST.get("group_by", "")),
            request.user.get_username(),
        )
    except InvalidQueryError as error:
        messages.error(request, str(error))
        return redirect("statements", request.project.id)
    return redirect("statement", request.project.id, statement.id)


@admin_view
@require_POST
def statement_send(request: PageRequest, statement_id: int) -> HttpResponse:
    statement = get_object_or_404(services.list_statements(request.project.id), id=statement_id)
    form = RecipientForm(request.POST, request.project)
    if form.is_valid():
        channel = form.cleaned_data["channel"]
        schedules.send_statement(request.project_state, statement, channel)
        messages.success(request, f"The statement is queued for {channel.name}.")
    else:
        messages.error(request, "Choose one of this project's channels.")
    return redirect("statement", request.project.id, statement.id)


@admin_view
@require_POST
def schedule_create(request: PageRequest) -> HttpResponse:
    form = ScheduleForm(request.POST, request.project)
    if form.is_valid():
        schedules.create_schedule(request.project_state, **form.cleaned_data)
        messages.success(request, "The report is scheduled.")
    else:
        messages.error(request, "Choose a report, a dimension and one of this project's channels.")
    return redirect("statements", request.project.id)


@admin_view
@require_POST
def schedule_delete(request: PageRequest, schedule_id: int) -> HttpResponse:
    schedules.delete_schedule(get_object_or_404(request.project.report_schedules, id=schedule_id))
    messages.success(request, "The report is no longer scheduled.")
    return redirect("statements", request.project.id)


def _render_statement(request: PageRequest, statement: Statement) -> HttpResponseBase:
    """Render one page of the lines. `?adjusted` selects the adjusted ones, and `?csv` exports all of them."""
    all_lines = services.query_lines(request.project_state, statement)
    if "csv" in request.GET:
        return export_statement(statement, all_lines)
    adjusted_lines = all_lines.select_adjusted()
    is_filtered = "adjusted" in request.GET
    page = Paginator(adjusted_lines if is_filtered else all_lines, LINES_PER_PAGE).get_page(request.GET.get("page"))
    total = all_lines.compute_total()
    context = {
        "statement": statement,
        "group_label": lines.format_group_by(statement.group_by),
        "has_ended": statement.until_us <= now_us(),
        "page": page,
        "rows": [(line, _build_runs_url(statement, line)) for line in page],
        "other_count": len(all_lines) - len(page),
        "other_line": lines.subtract_lines(total, page),
        "total": total,
        "adjusted_count": len(adjusted_lines),
        "is_filtered": is_filtered,
        "form": RecipientForm(None, request.project),
        "has_channels": request.project.channels.exists(),
    }
    return render(request, "statements/detail.html", context)


def _build_runs_url(statement: Statement, line: Line) -> str:
    """Return the URL of the runs that have the line's values, in its day or else in the statement's month."""
    zone = statement.zone
    bounds_us = (statement.since_us, statement.until_us)
    filters = {}
    tags = []
    for dimension, key in zip(statement.dimensions, line.keys, strict=True):
        if dimension.startswith(TAG_PREFIX):
            tags.append(f"{dimension.removeprefix(TAG_PREFIX)}:{key or NO_VALUE}")
        elif dimension in NAME_FIELDS:
            filters["involving" if dimension == "agent" else dimension] = key or NO_VALUE
        elif dimension == "day":
            bounds_us = get_period_bounds("day", get_midnight_us(date.fromisoformat(key), zone), zone)
    since, until = (to_datetime(bound_us, zone).isoformat(timespec="minutes") for bound_us in bounds_us)
    query: PageQuery = {"since": since, "until": until, "sort": "cost", **filters, "tag": tags}
    return build_page_url("runs", statement.project_id, query)


def _list_recent_months() -> list[date]:
    """Return the first day of the current month and of earlier ones, latest first."""
    months = [timezone.localdate().replace(day=1)]
    while len(months) < MONTH_CHOICE_COUNT:
        months.append((months[-1] - timedelta(days=1)).replace(day=1))
    return months
