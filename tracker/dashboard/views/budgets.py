"""The pages that list, show, edit and export budgets."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count
from typing import Any
from zoneinfo import ZoneInfo

from django.contrib import messages
from django.core.exceptions import ValidationError
from django.core.paginator import Paginator
from django.http import HttpResponse
from django.http.response import HttpResponseBase
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from runtab.core.budget import EACH
from runtab.core.names import normalize_name
from tracker.accounts.project_lock import ProjectState
from tracker.audit.actions import Category
from tracker.budgets import forecast, search, services, status, validation
from tracker.budgets.approvals import list_active_denials, list_pending_approvals
from tracker.budgets.conditions import find_conditions
from tracker.budgets.models import Budget
from tracker.budgets.period_history import list_period_statuses
from tracker.budgets.status import BudgetStatus
from tracker.common import amount_parser
from tracker.common.timestamps import to_datetime
from tracker.dashboard.charts.time_series import build_burn_down_chart
from tracker.dashboard.csv_export import build_csv_response
from tracker.dashboard.decorators import PageRequest, admin_view, read_only_view
from tracker.dashboard.forms.budgets import BudgetForm
from tracker.dashboard.forms.common import format_amount_input
from tracker.dashboard.templatetags.budgets import CONDITION_LABELS
from tracker.usage.tags import list_narrow_tags, list_tag_keys

MAX_ROWS = 30
BUDGETS_PER_PAGE = 50
MAX_PROJECT_AUDIT_ENTRIES = 10
MAX_AGENT_SUGGESTIONS = 500
MAX_SUGGESTED_TAG_KEYS = 10
CSV_BATCH_SIZE = 2000
CSV_HEADER = ("budget", "period_start", "agent", "user", "run", "unit", "limit", "spent", "held", "left", "tag")


@read_only_view
def budget_list(request: PageRequest) -> HttpResponseBase:
    """List the budgets that match `q` and `state`, closest to their limit first."""
    project = request.project
    search_text = normalize_name(request.GET.get("q"))
    state = request.GET.get("state", "")
    all_budgets = services.load_budgets(project.id)
    budget_statuses = status.list_most_used_partitions(search.filter_budgets(all_budgets, search_text), project.zone)
    budget_statuses.sort(key=lambda budget_status: -budget_status.percent)
    conditions = find_conditions(budget_statuses, request.project_state)
    if state:
        budget_statuses = [
            budget_status
            for budget_status in budget_statuses
            if any(condition.code == state for condition in conditions[budget_status.budget.id])
        ]
    if "csv" in request.GET:
        return _export_statuses("budgets", budget_statuses, project.zone)
    page = Paginator(budget_statuses, BUDGETS_PER_PAGE).get_page(request.GET.get("page"))
    exception_counts = Counter(budget.overrides_id for budget in all_budgets)
    context = {
        "has_budgets": bool(all_budgets),
        "search_text": search_text,
        "state": state,
        "state_choices": CONDITION_LABELS,
        "page": page,
        "rows": [(item, conditions[item.budget.id], exception_counts[item.budget.id]) for item in page],
        "denials": list_active_denials(request.project_state)[:MAX_ROWS],
        "approvals": list_pending_approvals(project.id)[:MAX_ROWS],
        "audit_entries": project.audit_entries.in_category(Category.BUDGETS)[:MAX_PROJECT_AUDIT_ENTRIES],
    }
    return render(request, "budgets/list.html", context)


@read_only_view
def budget_detail(request: PageRequest, budget_id: int) -> HttpResponseBase:
    """Show the budget's most used partition, its burn-down and its recent periods. `?csv` exports every period."""
    project = request.project
    budget = get_object_or_404(Budget.with_deleted, ~Budget.IS_PLACEHOLDER, project=project, id=budget_id)
    audit_entries = project.audit_entries.filter(budget_id=budget.id)[:MAX_ROWS]
    if budget.deleted_at:  # alerts that were delivered link here
        return render(request, "budgets/deleted.html", {"budget": budget, "audit_entries": audit_entries})
    if "csv" in request.GET:
        return _export_statuses("budget", _iterate_periods(budget, request.project_state), project.zone)
    current_status = status.get_most_used_partition(budget, project.zone)
    burn_down = None
    figure = None
    if budget.period != Budget.Period.RUN and current_status.spent:
        burn_down = forecast.build_burn_down(current_status, request.project_state)
        figure = build_burn_down_chart(current_status, burn_down, project.zone)
    search_text = normalize_name(request.GET.get("q"))
    offset = _parse_offset(request.GET.get("offset", ""))
    period_statuses = list_period_statuses(budget, request.project_state, MAX_ROWS + 1, offset, search_text)
    exceptions = Budget.objects.filter(overrides=budget).order_by("id")
    context = {
        "budget": budget,
        "exception_count": exceptions.count(),
        "exception_statuses": status.list_most_used_partitions(exceptions[:MAX_ROWS], project.zone),
        "search_text": search_text,
        "previous_offset": max(0, offset - MAX_ROWS) if offset else None,
        "next_offset": offset + MAX_ROWS if len(period_statuses) > MAX_ROWS else None,
        "current": current_status,
        "burn_down": burn_down,
        "figure": figure,
        "period_statuses": period_statuses[:MAX_ROWS],
        "conditions": find_conditions([current_status], request.project_state)[budget.id],
        "approvals": list_pending_approvals(project.id).filter(budget=budget)[:MAX_ROWS],
        "denials": [denial for denial in list_active_denials(request.project_state) if denial.budget == budget][
            :MAX_ROWS
        ],
        "audit_entries": audit_entries,
    }
    return render(request, "budgets/detail.html", context)


@admin_view
def budget_edit(request: PageRequest, budget_id: int | None = None) -> HttpResponse:
    """Edit a budget. Without `budget_id`, create one, with initial values from the query string."""
    project = request.project
    budget = None if budget_id is None else get_object_or_404(project.budgets, id=budget_id)
    defaults = [other for other in project.budgets.order_by("id") if other.allows_exceptions and other != budget]
    if budget:
        form = BudgetForm(request.POST or None, partial(_load_form_values, budget.id), defaults=defaults)
    else:
        form = BudgetForm(request.POST or None, initial=_build_new_budget_initial(request, defaults), defaults=defaults)
    if form.is_valid():
        actor = request.user.get_username()
        try:
            if budget:
                form_lock = form.lock_for_save(project.id)
                saved_budget = services.update_budget(budget, actor, form_lock, **form.cleaned_data)
            else:
                saved_budget = services.create_budget(project.id, actor, **form.cleaned_data)
        except validation.InvalidBudgetError as error:
            form.add_problems(error)
        except (validation.TooManyBudgetsError, Budget.DoesNotExist) as error:
            form.add_error(None, str(error))
        except ValidationError as error:
            form.add_error(None, error)
        else:
            messages.success(request, "Saved. Running agents learn of it within two seconds.")
            return redirect("budget", project.id, saved_budget.id)
    agent_names = project.agents.order_by("name").values_list("name", flat=True)[:MAX_AGENT_SUGGESTIONS]
    context = {"form": form, "budget": budget, "agent_names": agent_names, "tags": _list_tag_suggestions(project.id)}
    return render(request, "budgets/form.html", context)


@admin_view
def budget_limit_suggestion(request: PageRequest) -> HttpResponse:
    """Render the fragment that suggests a limit for the partly completed budget form in the query string."""
    draft = BudgetForm(request.GET).build_draft(request.project.id)
    suggestion = forecast.suggest_limit(draft, request.project_state) if draft else None
    context = {
        "draft": draft,
        "suggestion": suggestion,
        "suggested_limit": format_amount_input(suggestion.suggested, draft.unit) if draft and suggestion else "",
    }
    return render(request, "budgets/limit_suggestion.html", context)


@admin_view
@require_POST
def budget_delete(request: PageRequest, budget_id: int) -> HttpResponse:
    services.delete_budget(get_object_or_404(request.project.budgets, id=budget_id), request.user.get_username())
    messages.success(request, "The budget is deleted.")
    return redirect("budgets", request.project.id)


def _parse_offset(text: str) -> int:
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else 0


def _load_form_values(budget_id: int) -> dict[str, Any]:
    return BudgetForm.build_initial(Budget.with_deleted.get(id=budget_id))


def _build_new_budget_initial(request: PageRequest, defaults: Iterable[Budget]) -> dict[str, Any]:
    """Return the query string's values, over those of the default that its `overrides` names."""
    default = next((budget for budget in defaults if str(budget.id) == request.GET.get("overrides")), None)
    return (BudgetForm.build_exception_initial(default) if default else {}) | request.GET.dict()


def _list_tag_suggestions(project_id: int) -> list[str]:
    values_by_key = list_narrow_tags(project_id, MAX_SUGGESTED_TAG_KEYS)
    return [f"{key}:{value}" for key in list_tag_keys(project_id) for value in (EACH, *values_by_key.get(key, ()))]


def _iterate_periods(budget: Budget, project: ProjectState) -> Iterator[BudgetStatus]:
    for offset in count(0, CSV_BATCH_SIZE):
        batch = list_period_statuses(budget, project, CSV_BATCH_SIZE, offset)
        if not batch:
            return
        yield from batch


def _export_statuses(file_stem: str, budget_statuses: Iterable[BudgetStatus], zone: ZoneInfo) -> HttpResponseBase:
    rows = (_build_csv_row(budget_status, zone) for budget_status in budget_statuses)
    return build_csv_response(file_stem, CSV_HEADER, rows)


def _build_csv_row(budget_status: BudgetStatus, zone: ZoneInfo) -> list[object]:
    partition = budget_status.partition
    unit = budget_status.budget.unit
    amounts: list[int | None] = [budget_status.limit, budget_status.spent, budget_status.held, budget_status.remaining]
    if not budget_status.has_limit:
        amounts = [None, budget_status.spent, budget_status.held, None]
    return [
        str(budget_status.budget),
        to_datetime(partition.start_us, zone).isoformat() if partition.start_us else "",
        partition.agent,
        partition.user,
        partition.trace_id,
        unit,
        *("" if amount is None else amount_parser.serialize_amount(amount, unit) for amount in amounts),
        partition.tag,
    ]
