"""Charts with a time axis: spend and tool calls per hour or day, and a budget's burn-down."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple
from urllib.parse import quote
from zoneinfo import ZoneInfo

from runtab.core.money import format_usd
from tracker.budgets.forecast import BurnDown, SpendPoint
from tracker.budgets.models import Budget
from tracker.budgets.status import BudgetStatus
from tracker.common.page_urls import PageQuery, build_page_url
from tracker.common.timestamps import DAY_US, to_datetime
from tracker.dashboard.charts import figures
from tracker.dashboard.charts.colors import NEUTRAL_COLOR
from tracker.runs.time_range import TimeRange
from tracker.usage.insights.common import SpendChart
from tracker.usage.insights.tools import ToolInsight

_MAX_DAYS_WITH_DAILY_TICKS = 7


class _TimeAxis(NamedTuple):
    times: Sequence[str]  # the start of each bucket
    query_strings: Sequence[str]  # the run list parameters that select each bucket
    options: dict[str, Any]  # Plotly's axis options


def build_spend_chart(
    project_id: int,
    time_range: TimeRange,
    spend: SpendChart,
    get_color: Callable[[str], str],
    get_run_filters: Callable[[str | None], PageQuery],
    get_label: Callable[[str], str] = str,
) -> figures.Figure:
    """Return stacked bars of spend, each linked to its runs. The callbacks take the name of a series."""
    axis = _build_time_axis(time_range)
    traces = [
        figures.build_bar_trace(
            name="Others" if series.name is None else get_label(series.name),
            x=axis.times,
            y=[figures.to_float_usd(nanos) or None for nanos in series.costs_nanos],
            color=NEUTRAL_COLOR if series.name is None else get_color(series.name),
            hover_texts=[format_usd(nanos) if nanos else "" for nanos in series.costs_nanos],
            urls=_build_bar_urls(project_id, axis, {**get_run_filters(series.name), "sort": "cost"}),
        )
        for series in spend.series
    ]
    return figures.build_figure(traces, "usd", axis.options)


def build_tool_calls_chart(
    project_id: int, time_range: TimeRange, tool: ToolInsight, agent_name: str
) -> figures.Figure:
    """Return stacked bars of a tool's failed and successful calls, each linked to its runs."""
    axis = _build_time_axis(time_range)
    failure_trace = figures.build_bar_trace(
        name="Failed",
        x=axis.times,
        y=tool.failures_trend,
        color="var(--error-fill)",
        urls=_build_bar_urls(project_id, axis, {"failed_tool": tool.name, "involving": agent_name}),
    )
    success_trace = figures.build_bar_trace(
        name="Succeeded",
        x=axis.times,
        y=[calls - failures for calls, failures in zip(tool.calls_trend, tool.failures_trend, strict=True)],
        color=NEUTRAL_COLOR,
        urls=_build_bar_urls(project_id, axis, {"tool": tool.name, "involving": agent_name}),
    )
    return figures.build_figure([failure_trace, success_trace], "count", axis.options)


def build_burn_down_chart(status: BudgetStatus, burn_down: BurnDown, zone: ZoneInfo) -> figures.Figure:
    """Return a line of the budget's remaining amount over its period, continued by a dotted forecast."""
    is_usd = status.budget.unit == Budget.Unit.USD

    def build_trace(name: str, points: Sequence[SpendPoint], color: str, dash: str) -> figures.Trace:
        remaining_amounts = [status.limit - point.spent for point in points]
        return figures.build_line_trace(
            name=name,
            x=[figures.format_axis_time(point.at_us, zone) for point in points],
            y=map(figures.to_float_usd, remaining_amounts) if is_usd else remaining_amounts,
            color=color,
            dash=dash,
            hover_texts=map(status.budget.format_amount, remaining_amounts),
        )

    points = burn_down.points
    traces = [build_trace("Left", points, "var(--accent)", "solid")]
    if burn_down.forecast and status.resets_us and status.spent < status.limit:
        if burn_down.runs_out_us:
            end_point = SpendPoint(burn_down.runs_out_us, status.limit)
            color = "var(--error)"
        else:
            end_point = SpendPoint(status.resets_us, burn_down.forecast)
            color = "var(--muted)"
        traces.append(build_trace("At this pace", [points[-1], end_point], color, "dot"))

    start_us = points[0].at_us
    end_us = status.resets_us or points[-1].at_us
    x_range = [figures.format_axis_time(start_us, zone), figures.format_axis_time(end_us, zone)]
    return figures.build_figure(traces, "usd" if is_usd else "count", {"range": x_range})


def _build_bar_urls(project_id: int, axis: _TimeAxis, run_filters: PageQuery) -> list[str]:
    run_list_url = build_page_url("runs", project_id, run_filters)
    return [f"{run_list_url}&{query_string}" for query_string in axis.query_strings]


@lru_cache(maxsize=64)
def _build_time_axis(time_range: TimeRange) -> _TimeAxis:
    zone = time_range.zone
    bucket_starts_us = time_range.get_bucket_starts()
    boundaries = [
        quote(to_datetime(boundary_us, zone).isoformat(timespec="minutes"), safe=":")
        for boundary_us in (time_range.since_us, *bucket_starts_us[1:], time_range.until_us)
    ]
    options: dict[str, Any] = {"type": "date", "tickangle": 0}
    if time_range.grain == "hour":
        options |= {"hoverformat": "%b %-d, %H:%M", "tickformat": "%H:%M\n%b %-d"}
    else:
        options |= {"hoverformat": "%a %b %-d", "tickformat": "%b %-d"}
        if len(bucket_starts_us) <= _MAX_DAYS_WITH_DAILY_TICKS:
            # Without `dtick`, Plotly also marks noon. The two-line label fits a phone's width.
            options |= {"dtick": DAY_US // 1000, "tickformat": "%-d\n%b"}
    return _TimeAxis(
        times=[figures.format_axis_time(start_us, zone) for start_us in bucket_starts_us],
        query_strings=[f"since={since}&until={until}" for since, until in pairwise(boundaries)],
        options=options,
    )
