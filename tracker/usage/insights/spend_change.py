"""Why an agent's spend changed from the previous period."""

from collections.abc import Mapping

from django.db.models import Q, Sum

from tracker.accounts.project_lock import ProjectState
from tracker.db.planner_hints import force_row_filter
from tracker.prices.price_list_cache import get_price_list
from tracker.runs.filters import build_time_filter
from tracker.runs.models import Run, Step
from tracker.runs.time_range import TimeRange
from tracker.usage.insights.common import (
    GroupedUsage,
    InsightSchema,
    NanosOut,
    group_by_first_field,
    query_period,
    sum_aggregates,
)
from tracker.usage.insights.cost_attribution import Cause, PeriodSpend, TokenRates, attribute_cost_change


class Reason(InsightSchema):
    """The part of a change in spend that one cause explains.

    In the order of `cause`, `before` and `after` are runs, calls per run, calls in other agents' runs, the unpriced
    fraction of calls, input tokens per call, output tokens per call, list price in USD per million tokens, the fraction
    of the list price that caching saved, and tool calls.
    """

    cause: Cause
    change_nanos: NanosOut
    before: float | None
    after: float | None


type UsageByDimension = Mapping[str, GroupedUsage]  # has "model", "tool" and "run", whose keys start with `name`


def explain_spend_change(
    project: ProjectState, period: TimeRange, agent: str, usage: UsageByDimension, previous_usage: UsageByDimension
) -> list[Reason]:
    """Return reasons that sum to the change in the spend of `agent` from `previous_usage` to `usage` in `period`."""
    before = _load_period_spend(project, period.get_previous_range(), agent, previous_usage)
    after = _load_period_spend(project, period, agent, usage)
    rates_by_model = _get_rates(project, {**before.totals_by_model, **after.totals_by_model}, period.since_us)
    effects = attribute_cost_change(before, after, rates_by_model)
    return [Reason(cause=cause, **effect._asdict()) for cause, effect in effects.items()]


def _load_period_spend(project: ProjectState, period: TimeRange, agent: str, usage: UsageByDimension) -> PeriodSpend:
    runs = usage["run"].values()
    delegated = query_period(project, period, agent=agent, dimensions=["delegated"]).values()
    # Rollups do not have the agent that started a call's run. But the calls of an agent's runs, less those of its
    # sub-agents, are its own calls in them.
    own_run_calls = sum_aggregates(runs).model_calls - sum_aggregates(delegated).model_calls
    sub_agent_calls = sum_aggregates(usage["model"].values()).model_calls - own_run_calls
    if sub_agent_calls > 0:
        sub_agent_calls -= _count_calls_of_earlier_runs(project.id, period, agent)
    return PeriodSpend(
        run_count=sum(aggregate.runs for aggregate in runs),
        sub_agent_calls=max(0, sub_agent_calls),
        totals_by_model={
            model: sum_aggregates(rows.values()) for model, rows in group_by_first_field(usage["model"]).items()
        },
        tool_totals=sum_aggregates(usage["tool"].values()),
    )


def _count_calls_of_earlier_runs(project_id: int, period: TimeRange, agent: str) -> int:
    """Return the number of calls in `period` that belong to runs that `agent` started before it."""
    is_in_progress = build_time_filter(project_id, period.since_us, period.since_us)
    run_ids = list(Run.objects.filter(is_in_progress, project=project_id, agent=agent).values_list("id", flat=True))
    is_in_period = force_row_filter(Q(billed_us__gte=period.since_us, billed_us__lt=period.until_us))
    steps = Step.objects.filter(is_in_period, run__in=run_ids)
    call_count: int = steps.aggregate(count=Sum("model_calls", default=0))["count"]
    return call_count


def _get_rates(project: ProjectState, models: Mapping[str, object], at_us: int) -> dict[str, TokenRates]:
    """Return the token rates of those `models` that have any."""
    prices = get_price_list(project)
    rates_by_model = {}
    for model in models:
        if quote := prices.get_quote({"model": model}, at_us):
            keys = ("input_tokens", "output_tokens")
            rates = TokenRates(*(quote.rate_table.get_nanos_per_million(key, 0) / 10**6 for key in keys))
            if any(rates):
                rates_by_model[model] = rates
    return rates_by_model
