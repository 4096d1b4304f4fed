"""Schemas and helpers that all insights share. Money is a `_nanos` integer in Python and a `_usd` string in JSON."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import AliasGenerator, BaseModel, ConfigDict, GetPydanticSchema, PlainSerializer, computed_field

from runtab.core.money import to_usd
from tracker.accounts.project_lock import ProjectState
from tracker.common.timestamps import to_datetime
from tracker.runs.models import Status
from tracker.runs.schemas import UsageOut, serialize_usage
from tracker.runs.time_range import TimeRange
from tracker.runs.totals import TOTALS_COLUMNS, Totals, sum_totals
from tracker.usage.aggregate import UsageAggregate
from tracker.usage.histogram import Histogram
from tracker.usage.outcomes import get_outcome_status
from tracker.usage.queries import GroupKey, query_usage

MAX_SERIES = 10
_COST_INDEX = TOTALS_COLUMNS.index("cost_nanos")

# Field types that define how a value is serialized. Pydantic would publish a `type` alias as a named schema.
NanosOut = Annotated[int, PlainSerializer(to_usd, return_type=str)]
TimestampOut = Annotated[int, PlainSerializer(lambda time_us: to_datetime(time_us).isoformat(), return_type=str)]
TotalsOut = Annotated[
    Totals,
    GetPydanticSchema(lambda _, handler: handler(Any)),
    PlainSerializer(lambda totals: UsageOut(**serialize_usage(totals)), return_type=UsageOut),
]

type GroupedUsage = Mapping[GroupKey, UsageAggregate]


def _get_json_name(field_name: str) -> str:
    if field_name.endswith(("since_us", "until_us", "at_us")):
        return field_name.removesuffix("_us")
    return field_name.replace("_nanos", "_usd")


class InsightSchema(BaseModel):
    """A schema whose JSON names drop `_us` from timestamps and replace `_nanos` with `_usd`."""

    model_config = ConfigDict(alias_generator=AliasGenerator(serialization_alias=_get_json_name))


class Activity(InsightSchema):
    """Usage counts for the agent and time at which it was billed. A run counts for its root agent and start time."""

    usage: TotalsOut
    runs: int
    failed_runs: int

    @computed_field  # type: ignore[prop-decorator]
    @property
    def failure_rate(self) -> float | None:
        return self.failed_runs / self.runs if self.runs else None


class NamedUsage(InsightSchema):
    """The usage of one agent, model, tool or end user."""

    name: str
    usage: TotalsOut


class Series(InsightSchema):
    """One name's cost in each bucket of a chart."""

    name: str | None  # None for the sum of all names after the first MAX_SERIES
    costs_nanos: list[NanosOut]


class SpendChart(InsightSchema):
    """Cost over time, with one series per name."""

    grain: Literal["hour", "day"]
    starts_at_us: list[TimestampOut]
    series: list[Series]


class Comparison(InsightSchema):
    """The activity of a period and of the previous period."""

    since_us: TimestampOut
    until_us: TimestampOut
    previous_since_us: TimestampOut
    previous_until_us: TimestampOut
    current: Activity
    previous: Activity


def query_period(project: ProjectState, period: TimeRange, **options: Any) -> GroupedUsage:
    return query_usage(project, period.since_us, period.until_us, **options)


def get_comparison_bounds(period: TimeRange) -> dict[str, Any]:
    """Return the timestamp fields of a Comparison."""
    previous_period = period.get_previous_range()
    return {
        "since_us": period.since_us,
        "until_us": period.until_us,
        "previous_since_us": previous_period.since_us,
        "previous_until_us": previous_period.until_us,
    }


def sum_aggregates(aggregates: Iterable[UsageAggregate]) -> Totals:
    return sum_totals(part for aggregate in aggregates for part in aggregate.parts)


def merge_histograms(aggregates: Iterable[UsageAggregate]) -> Histogram:
    merged: Counter[str] = Counter()
    for aggregate in aggregates:
        merged.update(aggregate.histogram)
    return merged


def group_by_first_field(usage: GroupedUsage) -> defaultdict[Any, dict[GroupKey, UsageAggregate]]:
    """Partition `usage` by the first field of its keys. Each partition is keyed by the remaining fields."""
    groups: defaultdict[Any, dict[GroupKey, UsageAggregate]] = defaultdict(dict)
    for key, aggregate in usage.items():
        groups[key[0]][key[1:]] = aggregate
    return groups


def build_activity(totals: Totals, outcomes: GroupedUsage) -> Activity:
    """Combine `totals` with the run counts of `outcomes`: rows of the `run` dimension whose keys end with `name`."""
    failed = (aggregate for key, aggregate in outcomes.items() if get_outcome_status(key[-1]) == Status.ERROR)
    return Activity(
        usage=totals,
        runs=sum(aggregate.runs for aggregate in outcomes.values()),
        failed_runs=sum(aggregate.runs for aggregate in failed),
    )


def rank_by_cost(usage: GroupedUsage) -> list[NamedUsage]:
    """Sum `usage` by the first field of its keys, in descending order of cost."""
    entries = [
        NamedUsage(name=name, usage=sum_aggregates(rows.values())) for name, rows in group_by_first_field(usage).items()
    ]
    return sorted(entries, key=lambda entry: (-entry.usage.cost_nanos, -entry.usage.tokens, entry.name))


def build_spend_series(period: TimeRange, usage: GroupedUsage, ranking: list[NamedUsage]) -> SpendChart:
    """Chart `usage`, which is keyed by name and bucket start. The first names of `ranking` get their own series."""
    bucket_starts_us = period.get_bucket_starts()
    bucket_indexes = {start_us: index for index, start_us in enumerate(bucket_starts_us)}
    series_names = [entry.name for entry in ranking if entry.usage.cost_nanos][:MAX_SERIES]
    costs_by_name: dict[str | None, list[int]] = {name: [0] * len(bucket_starts_us) for name in [*series_names, None]}
    for (name, start_us), aggregate in usage.items():
        costs = costs_by_name.get(name, costs_by_name[None])
        costs[bucket_indexes[start_us]] += sum(part[_COST_INDEX] for part in aggregate.parts)
    series = [Series(name=name, costs_nanos=costs) for name, costs in costs_by_name.items() if any(costs)]
    return SpendChart(grain=period.grain, starts_at_us=bucket_starts_us, series=series)
