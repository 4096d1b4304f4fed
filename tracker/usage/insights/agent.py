"""One agent's report: spend by model and end user, the causes of its change, and wasted spend."""

from tracker.accounts.project_lock import ProjectState
from tracker.runs.models import Status
from tracker.runs.time_range import TimeRange
from tracker.runs.totals import sum_totals
from tracker.usage.groups import rank_groups, sum_groups
from tracker.usage.insights.common import (
    Comparison,
    GroupedUsage,
    InsightSchema,
    NamedUsage,
    NanosOut,
    SpendChart,
    build_activity,
    build_spend_series,
    get_comparison_bounds,
    group_by_first_field,
    merge_histograms,
    query_period,
    rank_by_cost,
    sum_aggregates,
)
from tracker.usage.insights.run_costs import compute_run_costs
from tracker.usage.insights.spend_change import Reason, explain_spend_change
from tracker.usage.outcomes import build_outcome
from tracker.usage.queries import STEP_DIMENSIONS, UsageFilter


class WastedRuns(InsightSchema):
    runs: int
    cost_nanos: NanosOut


class Waste(InsightSchema):
    """The cost of whole runs, including sub-agents. A run that looped counts only under `looping`."""

    looping: WastedRuns
    failed: WastedRuns
    abandoned: WastedRuns


class AgentInsight(Comparison):
    name: str
    median_run_cost_nanos: NanosOut | None
    p95_run_cost_nanos: NanosOut | None
    are_percentiles_exact: bool  # otherwise they are accurate to about 5%
    models: list[NamedUsage]
    paid_tools: list[NamedUsage]  # with `models`, they make up the agent's cost
    users: list[NamedUsage]  # the costliest
    user_count: int
    spend: SpendChart
    change_nanos: NanosOut
    reasons: list[Reason]
    waste: Waste


def build_agent_insight(project: ProjectState, period: TimeRange, name: str, user_limit: int | None) -> AgentInsight:
    """Compare the usage of the agent `name` in `period` with the previous period. List `user_limit` end users."""
    previous_period = period.get_previous_range()
    by = ["dimension", "name"]
    step_usage = group_by_first_field(query_period(project, period, agent=name, by=[*by, period.grain]))
    outcomes = query_period(project, period, agent=name, by=["name"], dimensions=["run"], histograms=True)
    users, user_count = _rank_users(project, period, name, user_limit)
    previous_usage = group_by_first_field(
        query_period(project, previous_period, agent=name, by=by, dimensions=[*STEP_DIMENSIONS, "run"])
    )

    model_totals = sum_aggregates(step_usage["model"].values())
    tool_totals = sum_aggregates(step_usage["tool"].values())
    current = build_activity(sum_totals([model_totals, tool_totals]), outcomes)
    previous_model_totals = sum_aggregates(previous_usage["model"].values())
    previous_tool_totals = sum_aggregates(previous_usage["tool"].values())
    previous = build_activity(sum_totals([previous_model_totals, previous_tool_totals]), previous_usage["run"])

    chart_usage = dict(step_usage["model"])
    for (tool, start_us), aggregate in step_usage["tool"].items():
        chart_usage[f"{tool} (tool)", start_us] = aggregate
    usage = {"model": step_usage["model"], "tool": step_usage["tool"], "run": outcomes}
    run_costs = compute_run_costs(project.id, period, name, merge_histograms(outcomes.values()))
    return AgentInsight(
        **get_comparison_bounds(period),
        name=name,
        current=current,
        previous=previous,
        median_run_cost_nanos=run_costs.median_nanos,
        p95_run_cost_nanos=run_costs.p95_nanos,
        are_percentiles_exact=run_costs.is_exact,
        models=rank_by_cost(step_usage["model"]),
        paid_tools=[tool for tool in rank_by_cost(step_usage["tool"]) if tool.usage.cost_nanos],
        users=users,
        user_count=user_count,
        spend=build_spend_series(period, chart_usage, rank_by_cost(chart_usage)),
        change_nanos=current.usage.cost_nanos - previous.usage.cost_nanos,
        reasons=explain_spend_change(project, period, name, usage, previous_usage),
        waste=Waste(
            looping=_sum_wasted_runs(outcomes, *(build_outcome(status, is_looping=True) for status in Status)),
            failed=_sum_wasted_runs(outcomes, Status.ERROR),
            abandoned=_sum_wasted_runs(outcomes, Status.ABANDONED),
        ),
    )


def _rank_users(
    project: ProjectState, period: TimeRange, agent: str, limit: int | None
) -> tuple[list[NamedUsage], int]:
    """Return the usage of the agent's `limit` costliest end users, and how many end users it has."""
    bounds = (period.since_us, period.until_us)
    filters = UsageFilter(agent=agent)
    keys, group_count = rank_groups(project, *bounds, ["user"], filters, limit=limit and limit + 1)
    user_keys = [key for key in keys if key != ("",)][:limit]
    totals = sum_groups(project, *bounds, ["user"], filters, [*user_keys, ("",)])
    return [NamedUsage(name=key[0], usage=totals[key]) for key in user_keys], group_count - any(totals["",])


def _sum_wasted_runs(outcomes: GroupedUsage, *wasted_outcomes: str) -> WastedRuns:
    aggregates = [aggregate for (outcome,), aggregate in outcomes.items() if outcome in wasted_outcomes]
    return WastedRuns(
        runs=sum(aggregate.runs for aggregate in aggregates), cost_nanos=sum_aggregates(aggregates).cost_nanos
    )
