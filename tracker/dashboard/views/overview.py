"""The home redirect and a project's overview page."""

from django.conf import settings
from django.http import HttpRequest, HttpResponse
from django.http.response import HttpResponseBase
from django.shortcuts import redirect, render
from django_htmx.http import HttpResponseClientRefresh

from tracker.accounts.models import Member
from tracker.budgets.approvals import list_pending_approvals
from tracker.budgets.status import list_statuses_by_percent_used
from tracker.dashboard.agent_states import load_agent_states
from tracker.dashboard.charts.time_series import build_spend_chart
from tracker.dashboard.csv_export import USAGE_COLUMNS, build_csv_response, build_usage_cells
from tracker.dashboard.decorators import PageRequest, read_only_view
from tracker.dashboard.polling import render_polled_page
from tracker.dashboard.query_params import build_time_range_context, parse_time_range
from tracker.ingest.drops import list_drop_summaries
from tracker.runs.filters import RunSearchParams
from tracker.runs.search import find_costliest_runs, search_runs
from tracker.usage.insights.overview import build_overview

MAX_AGENT_ROWS = 20
MAX_RUN_ROWS = 6
MAX_NOTICES = 4


def home(request: HttpRequest) -> HttpResponse:
    """Redirect to the user's oldest project."""
    member = Member.objects.filter(user=request.user.pk).order_by("project").first()
    if member is None:
        return render(request, "dashboard/no_project.html")
    return redirect("overview", member.project_id)


@read_only_view
def overview(request: PageRequest) -> HttpResponseBase:
    """Show the project's spend and open issues, or setup instructions if it has no runs. `?csv` exports its agents."""
    project = request.project
    time_params, time_range = parse_time_range(request)
    runs = find_costliest_runs(request.project_state, time_params, MAX_RUN_ROWS)
    drops = list_drop_summaries(project.id, time_range.since_us)[:MAX_NOTICES]
    if not runs and not _has_runs(request):
        connect_context = {"public_url": settings.PUBLIC_URL, "is_waiting": True, "drops": drops}
        return render(request, "dashboard/connect.html", connect_context)
    insight = build_overview(request.project_state, time_range, None if "csv" in request.GET else MAX_AGENT_ROWS)
    if "csv" in request.GET:
        rows = (
            [agent.name, agent.runs, agent.failed_runs, *build_usage_cells(agent.usage)] for agent in insight.agents
        )
        return build_csv_response("agents", ["agent", "runs", "failed_runs", *USAGE_COLUMNS], rows)

    request.palette.assign_chart_colors([series.name for series in insight.spend.series if series.name])
    figure = build_spend_chart(
        project.id,
        time_range,
        insight.spend,
        get_color=request.palette.get_color,
        get_run_filters=lambda agent_name: {"involving": agent_name or ""},
    )
    context = {
        **build_time_range_context(time_params, time_range),
        "insight": insight,
        "agents": insight.agents,
        "agent_states": load_agent_states(project.id),
        "figure": figure,
        "runs": runs,
        "budget_statuses": list_statuses_by_percent_used(project.id, project.zone, MAX_NOTICES),
        "approvals": list_pending_approvals(project.id)[:MAX_NOTICES],
        "alerts": project.alerts.open().order_by_severity()[:MAX_NOTICES],
        "drops": drops,
    }
    return render_polled_page(request, "dashboard/overview.html", context)


@read_only_view
def connect_instructions(request: PageRequest) -> HttpResponse:
    """Show the setup instructions, whether or not the project has runs."""
    return render(request, "dashboard/connect.html", {"public_url": settings.PUBLIC_URL, "is_waiting": False})


@read_only_view
def first_run_poll(request: PageRequest) -> HttpResponse:
    """Tell htmx to reload the setup instructions page once the project has a run."""
    return HttpResponseClientRefresh() if _has_runs(request) else HttpResponse(status=204)


def _has_runs(request: PageRequest) -> bool:
    return bool(search_runs(request.project_state, RunSearchParams(limit=1)).runs)
