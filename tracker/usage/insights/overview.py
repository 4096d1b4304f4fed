"""The project overview: spend and runs by agent, and the tools with the most failures."""

from collections.abc import Sequence

from tracker.accounts.project_lock import ProjectState
from tracker.runs.time_range import TimeRange
from tracker.usage.insights.common import (
    Activity,
    Comparison,
    NamedUsage,
    NanosOut,
    SpendChart,
    build_activity,
    get_comparison_bounds,
    group_by_first_field,
    query_period,
    rank_by_cost,
)
from tracker.usage.insights.spend import SpendQuery
from tracker.usage.queries import UsageFilter

MAX_FAILING_TOOLS = 6


class AgentActivity(Activity):
    name: str
    previous_cost_nanos: NanosOut


class Overview(Comparison):
    agents: list[AgentActivity]  # the costliest
    agent_count: int
    spend: SpendChart
    failing_tools: list[NamedUsage]


def build_overview(project: ProjectState, period: TimeRange, agent_limit: int | None) -> Overview:
    """Compare the project's usage in `period` with the previous period. List at most `agent_limit` agents."""
    query = SpendQuery(project, period)
    previous_period = period.get_previous_range()
    keys, agent_count = query.rank_groups(["agent"], agent_limit)
    names = [name for (name,) in keys]
    if agent_limit is None or agent_count < agent_limit:
        # An agent can start runs and have no usage of its own.
        starting_agents = {name for (name,) in query_period(project, period, by=["agent"], dimensions=["run"])}
        names += sorted(starting_agents.difference(names))
        agent_count = len(names)

    outcomes = query_period(project, period, by=["name"], dimensions=["run"])
    previous_outcomes = query_period(project, previous_period, by=["name"], dimensions=["run"])
    tools = rank_by_cost(query_period(project, period, by=["name"], dimensions=["tool"]))
    failing_tools = (tool for tool in tools if tool.usage.tool_failures)
    return Overview(
        **get_comparison_bounds(period),
        current=build_activity(query.sum_usage(), outcomes),
        previous=build_activity(query.sum_usage(previous_period), previous_outcomes),
        agents=build_agent_activities(query, names[:agent_limit]),
        agent_count=agent_count,
        spend=query.build_series("agent", names),
        failing_tools=sorted(failing_tools, key=lambda tool: -tool.usage.tool_failures)[:MAX_FAILING_TOOLS],
    )


def build_agent_activities(query: SpendQuery, names: Sequence[str]) -> list[AgentActivity]:
    """Return the usage and the runs of each agent in `names`. The filters of `query` do not apply to runs."""
    filters = UsageFilter(value_sets={"agent": names})
    outcomes = query_period(query.project, query.period, by=["agent", "name"], dimensions=["run"], filters=filters)
    outcomes_by_agent = group_by_first_field(outcomes)
    return [
        AgentActivity(
            name=name, previous_cost_nanos=previous_nanos or 0, **dict(build_activity(usage, outcomes_by_agent[name]))
        )
        for (name,), usage, previous_nanos in query.build_rows(["agent"], [(name,) for name in names])
    ]
