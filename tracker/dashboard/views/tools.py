"""The tool list and a tool's page, which share one URL."""

from collections.abc import Sequence

from django.http.response import HttpResponseBase
from django.shortcuts import render

from runtab.core.money import to_usd
from runtab.core.names import normalize_name
from tracker.dashboard.charts.time_series import build_tool_calls_chart
from tracker.dashboard.csv_export import build_csv_response
from tracker.dashboard.decorators import PageRequest, read_only_view
from tracker.dashboard.query_params import build_agent_filter_context, build_time_range_context, parse_time_range
from tracker.usage.insights.tools import CallStats, build_tool_insight, build_tools_insight

MAX_ROWS = 100
MAX_AGENT_ROWS = 20


@read_only_view
def tool_list_or_detail(request: PageRequest) -> HttpResponseBase:
    """Show the tool `?name=`, or without it every tool. `?agent=` restricts both pages to one agent's calls."""
    agent_name = normalize_name(request.GET.get("agent"))
    if tool_name := normalize_name(request.GET.get("name")):
        return _render_tool_detail(request, tool_name, agent_name)
    return _render_tool_list(request, agent_name)


def _render_tool_list(request: PageRequest, agent_name: str) -> HttpResponseBase:
    time_params, time_range = parse_time_range(request)
    tool_limit = None if "csv" in request.GET else MAX_ROWS
    insight = build_tools_insight(request.project_state, time_range, agent_name or None, tool_limit)
    if "csv" in request.GET:
        return _export_tool_metrics("tool", insight.tools)
    context = {
        **build_time_range_context(time_params, time_range),
        **build_agent_filter_context(request, agent_name),
        "tools": insight.tools,
        "tool_count": insight.tool_count,
    }
    return render(request, "dashboard/tools.html", context)


def _render_tool_detail(request: PageRequest, tool_name: str, agent_name: str) -> HttpResponseBase:
    time_params, time_range = parse_time_range(request)
    agent_limit = None if "csv" in request.GET else MAX_AGENT_ROWS
    tool = build_tool_insight(request.project_state, time_range, tool_name, agent_name or None, agent_limit)
    if "csv" in request.GET:
        return _export_tool_metrics("agent", tool.agents)
    context = {
        **build_time_range_context(time_params, time_range),
        **build_agent_filter_context(request, agent_name),
        "tool": tool,
        "agents": tool.agents,
        "figure": build_tool_calls_chart(request.project.id, time_range, tool, agent_name),
    }
    return render(request, "dashboard/tool.html", context)


def _export_tool_metrics(dimension: str, entries: Sequence[CallStats]) -> HttpResponseBase:
    header = [dimension, "calls", "failures", "p50_us", "p95_us", "cost_usd"]
    rows = (
        [entry.name, entry.calls, entry.failures, entry.p50_us, entry.p95_us, to_usd(entry.cost_nanos)]
        for entry in entries
    )
    return build_csv_response(f"{dimension}s", header, rows)
