"""An agent's page: its spend by model and end user, the causes of a change in spend, and its savings."""

from collections.abc import Sequence
from typing import NamedTuple

from django.http.response import HttpResponseBase
from django.shortcuts import get_object_or_404, render

from runtab.core.names import normalize_name
from tracker.dashboard.charts.colors import assign_series_colors
from tracker.dashboard.charts.time_series import build_spend_chart
from tracker.dashboard.csv_export import USAGE_COLUMNS, build_csv_response, build_usage_cells
from tracker.dashboard.decorators import PageRequest, read_only_view
from tracker.dashboard.query_params import build_time_range_context, parse_time_range
from tracker.dashboard.spend_change import build_cause_rows
from tracker.runs.search import find_costliest_runs
from tracker.runs.totals import Totals, sum_totals
from tracker.savings.report import build_savings_report
from tracker.savings.scope import build_scope
from tracker.usage.insights.agent import AgentInsight, build_agent_insight
from tracker.usage.insights.common import NamedUsage

MAX_USAGE_ROWS = 8
MAX_RUN_ROWS = 6


class CostRow(NamedTuple):
    """A model, a paid tool, or the sum of several."""

    name: str
    usage: Totals
    run_filters: dict[str, str]


@read_only_view
def agent_detail(request: PageRequest) -> HttpResponseBase:
    """Show the agent `?name=`, or export one of its tables with `?csv=models` or `?csv=users`."""
    agent = get_object_or_404(request.project.agents, name=normalize_name(request.GET.get("name")))
    time_params, time_range = parse_time_range(request)
    user_limit = None if request.GET.get("csv") == "users" else MAX_USAGE_ROWS
    insight = build_agent_insight(request.project_state, time_range, agent.name, user_limit)
    cost_rows = _build_cost_rows(insight)
    match request.GET.get("csv"):
        case "models":
            return _export_usage("model", cost_rows)
        case "users":
            return _export_usage("user", insight.users)

    # An agent's spend includes its calls in other agents' runs. If it has only such calls, those runs are listed.
    starts_runs = bool(insight.current.runs or not insight.current.usage.model_calls)
    spend_filters = {"involving": agent.name}
    run_filters = {"agent": agent.name} if starts_runs else spend_filters

    filters_by_name: dict[str | None, dict[str, str]] = {row.name: row.run_filters for row in cost_rows}
    series_names = [series.name for series in insight.spend.series if series.name is not None]
    series_colors = assign_series_colors(series_names, request.palette.get_color(agent.name))
    figure = build_spend_chart(
        request.project.id,
        time_range,
        insight.spend,
        get_color=lambda name: series_colors[name],
        get_run_filters=lambda name: filters_by_name.get(name, spend_filters),
        get_label=lambda name: name or "No model named",
    )
    context = {
        **build_time_range_context(time_params, time_range),
        "agent": agent,
        "starts_runs": starts_runs,
        "run_filters": run_filters,
        "spend_filters": spend_filters,
        "insight": insight,
        "figure": figure,
        "models": _truncate_cost_rows(cost_rows, spend_filters),
        "users": insight.users,
        "causes": build_cause_rows(insight.reasons),
        "savings": build_savings_report(build_scope(request.project_state, time_range, agent.name)),
        "runs": find_costliest_runs(request.project_state, time_params, MAX_RUN_ROWS, **run_filters),
    }
    return render(request, "dashboard/agent.html", context)


def _build_cost_rows(insight: AgentInsight) -> list[CostRow]:
    """Return the models and the paid tools by descending cost. Their costs sum to the agent's."""
    filters = {"involving": insight.name}
    rows = [CostRow(model.name, model.usage, {**filters, "model": model.name}) for model in insight.models]
    rows += [CostRow(f"{tool.name} (tool)", tool.usage, {**filters, "tool": tool.name}) for tool in insight.paid_tools]
    return sorted(rows, key=lambda row: -row.usage.cost_nanos)


def _truncate_cost_rows(rows: list[CostRow], run_filters: dict[str, str]) -> list[CostRow]:
    """Return at most `MAX_USAGE_ROWS` rows with the same sum as `rows`."""
    if len(rows) <= MAX_USAGE_ROWS:
        return rows
    others = rows[MAX_USAGE_ROWS - 1 :]
    remainder = CostRow(f"{len(others):,} others", sum_totals(row.usage for row in others), run_filters)
    return [*rows[: MAX_USAGE_ROWS - 1], remainder]


def _export_usage(dimension: str, entries: Sequence[NamedUsage | CostRow]) -> HttpResponseBase:
    rows = ([entry.name, *build_usage_cells(entry.usage)] for entry in entries)
    return build_csv_response(f"{dimension}s", [dimension, *USAGE_COLUMNS], rows)
