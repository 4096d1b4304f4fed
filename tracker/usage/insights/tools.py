"""Tool reports: call counts, failure rates, latency and grouped errors."""

from typing import Literal

from pydantic import computed_field

from tracker.accounts.project_lock import ProjectState
from tracker.runs.time_range import TimeRange
from tracker.runs.totals import ZERO_TOTALS
from tracker.usage.groups import rank_groups
from tracker.usage.histogram import get_percentile
from tracker.usage.insights.common import (
    GroupedUsage,
    InsightSchema,
    NanosOut,
    TimestampOut,
    group_by_first_field,
    merge_histograms,
    query_period,
    sum_aggregates,
)
from tracker.usage.insights.tool_failures import FailureClass, FailureGroup, group_tool_failures
from tracker.usage.queries import UsageFilter

_SORT_COLUMNS = ("tool_failures", "tool_calls")


class CallStats(InsightSchema):
    """Metrics of a set of tool calls. Durations are accurate to within 5%."""

    name: str
    calls: int
    failures: int
    p50_us: int | None
    p95_us: int | None
    cost_nanos: NanosOut

    @computed_field  # type: ignore[prop-decorator]
    @property
    def failure_rate(self) -> float | None:
        return self.failures / self.calls if self.calls else None


class ToolStats(CallStats):
    """One tool's metrics, with its call and failure counts in each time bucket."""

    calls_trend: list[int]
    failures_trend: list[int]


class ToolsInsight(InsightSchema):
    grain: Literal["hour", "day"]
    starts_at_us: list[TimestampOut]
    tools: list[ToolStats]  # those with the most failures
    tool_count: int


class ToolInsight(ToolStats):
    grain: Literal["hour", "day"]
    starts_at_us: list[TimestampOut]
    agents: list[CallStats]  # those with the most failures
    agent_count: int
    failures_read: int  # the number of latest failures that `failure_groups` is computed from
    failure_class_count: int
    failure_classes: list[FailureClass]  # the largest
    failure_groups: list[FailureGroup]


def build_tools_insight(
    project: ProjectState, period: TimeRange, agent: str | None, tool_limit: int | None
) -> ToolsInsight:
    """Report the tools that were called in `period`, by `agent` or by any agent. List at most `tool_limit`."""
    filters = UsageFilter(agent=agent)
    bounds = (period.since_us, period.until_us)
    keys, tool_count = rank_groups(
        project, *bounds, ["tool"], filters, limit=tool_limit, dimensions=["tool"], sort_columns=_SORT_COLUMNS
    )
    filters = filters._replace(value_sets={"tool": [name for (name,) in keys]})
    # Two queries, so that histograms come from the few daily rollups even when the trend is hourly.
    usage = query_period(project, period, dimensions=["tool"], filters=filters, by=["name"], histograms=True)
    trends = query_period(project, period, dimensions=["tool"], filters=filters, by=["name", period.grain])
    trends_by_tool = group_by_first_field(trends)
    bucket_starts_us = period.get_bucket_starts()
    tools = [
        _build_tool_stats(name, tool_usage, trends_by_tool[name], bucket_starts_us)
        for name, tool_usage in group_by_first_field(usage).items()
    ]
    return ToolsInsight(
        grain=period.grain, starts_at_us=bucket_starts_us, tools=sorted(tools, key=_get_sort_key), tool_count=tool_count
    )


def build_tool_insight(
    project: ProjectState, period: TimeRange, name: str, agent: str | None, agent_limit: int | None
) -> ToolInsight:
    """Report the calls to the tool `name` in `period`, by `agent` or by any agent."""
    usage = query_period(project, period, dimensions=["tool"], agent=agent, name=name, histograms=True)
    trend = query_period(project, period, dimensions=["tool"], agent=agent, name=name, by=[period.grain])
    bucket_starts_us = period.get_bucket_starts()
    filters = UsageFilter(agent=agent, tool=name)
    bounds = (period.since_us, period.until_us)
    keys, agent_count = rank_groups(project, *bounds, ["agent"], filters, limit=agent_limit, sort_columns=_SORT_COLUMNS)
    filters = filters._replace(value_sets={"agent": [agent_name for (agent_name,) in keys]})
    agent_usage = query_period(project, period, filters=filters, by=["agent"], histograms=True)
    agents = [_build_call_stats(agent_name, rows) for agent_name, rows in group_by_first_field(agent_usage).items()]
    failures = group_tool_failures(project.id, period, name, agent)
    return ToolInsight(
        **dict(_build_tool_stats(name, usage, trend, bucket_starts_us)),
        grain=period.grain,
        starts_at_us=bucket_starts_us,
        agents=sorted(agents, key=_get_sort_key),
        agent_count=agent_count,
        failures_read=failures.read_count,
        failure_class_count=failures.class_count,
        failure_classes=failures.classes,
        failure_groups=failures.groups,
    )


def _get_sort_key(stats: CallStats) -> tuple[int, int, str]:
    return -stats.failures, -stats.calls, stats.name


def _build_call_stats(name: str, usage: GroupedUsage) -> CallStats:
    totals = sum_aggregates(usage.values())
    durations = merge_histograms(usage.values())
    return CallStats(
        name=name,
        calls=totals.tool_calls,
        failures=totals.tool_failures,
        p50_us=get_percentile(durations, 50),
        p95_us=get_percentile(durations, 95),
        cost_nanos=totals.cost_nanos,
    )


def _build_tool_stats(name: str, usage: GroupedUsage, trend: GroupedUsage, bucket_starts_us: list[int]) -> ToolStats:
    buckets = [trend[start_us,].totals if (start_us,) in trend else ZERO_TOTALS for start_us in bucket_starts_us]
    return ToolStats(
        **dict(_build_call_stats(name, usage)),
        calls_trend=[bucket.tool_calls for bucket in buckets],
        failures_trend=[bucket.tool_failures for bucket in buckets],
    )
