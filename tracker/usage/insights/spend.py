"""Spend by one or two dimensions: ranked rows with their change, a time series, and a month-end forecast."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tracker.accounts.project_lock import ProjectState
from tracker.columnar.cache import get_cache
from tracker.columnar.segments import Bounds
from tracker.common.timestamps import get_period_bounds, now_us
from tracker.runs.time_range import TimeRange
from tracker.runs.totals import TOTALS_COLUMNS, Totals
from tracker.usage.forecast import forecast_period_total
from tracker.usage.frames import NameSearch, UsageFrame, concatenate_frames
from tracker.usage.groups import PERIOD_FIELDS, Ranking, rank_groups, sum_groups
from tracker.usage.insights.common import MAX_SERIES, Series, SpendChart, query_period, sum_aggregates
from tracker.usage.queries import NO_FILTER, GroupKey, UsageFilter, query_frame


class SpendRow(NamedTuple):
    key: GroupKey  # as `rank_groups` returns it
    usage: Totals
    previous_cost_nanos: int | None  # None for a day or a month


@dataclass(frozen=True)
class SpendQuery:
    """The usage of one period that matches `filters`. Call its methods inside a read snapshot."""

    project: ProjectState
    period: TimeRange
    filters: UsageFilter = NO_FILTER

    def sum_usage(self, period: TimeRange | None = None) -> Totals:
        return sum_aggregates(query_period(self.project, period or self.period, filters=self.filters).values())

    def rank_groups(self, group_by: Sequence[str], limit: int | None, offset: int = 0, search: str = "") -> Ranking:
        bounds = (self.period.since_us, self.period.until_us)
        return rank_groups(self.project, *bounds, group_by, self.filters, limit=limit, offset=offset, search=search)

    def list_costliest_names(self, field: str) -> list[str]:
        """Return the names that a chart has series for. Unlike `rank_groups`, this reads no free calls."""
        bounds = (self.period.since_us, self.period.until_us)
        groups = query_frame(self.project, *bounds, [field], ["cost_nanos"], filters=self.filters)
        sort_keys = groups.build_sort_keys(groups.amounts["cost_nanos"])
        return groups.sort_page(sort_keys, limit=MAX_SERIES).decode_field(field)

    def build_rows(self, group_by: Sequence[str], keys: Sequence[GroupKey]) -> list[SpendRow]:
        """Return the usage of each of `keys`, with its cost in the previous period."""

        def sum_period(period: TimeRange) -> dict[GroupKey, Totals]:
            return sum_groups(self.project, period.since_us, period.until_us, group_by, self.filters, keys)

        totals = sum_period(self.period)
        if any(name in PERIOD_FIELDS for name in group_by):
            return [SpendRow(key, totals[key], None) for key in keys]
        previous_totals = sum_period(self.period.get_previous_range())
        return [SpendRow(key, totals[key], previous_totals[key].cost_nanos) for key in keys]

    def iterate_all_rows(self, group_by: Sequence[str], search: str = "") -> Iterator[SpendRow]:
        """Return `build_rows` of every group, in the order of `rank_groups`. Iterating does not read the database."""
        cache = get_cache()

        def query_groups(period: TimeRange, columns: Sequence[str]) -> UsageFrame:
            bounds = (period.since_us, period.until_us)
            return query_frame(self.project, *bounds, group_by, columns, filters=self.filters, cache=cache)

        groups = query_groups(self.period, TOTALS_COLUMNS)
        has_previous = not any(name in PERIOD_FIELDS for name in group_by)
        if has_previous:
            previous = query_groups(self.period.get_previous_range(), ["cost_nanos"]).prefix_amounts("previous_")
            groups = concatenate_frames([groups, previous]).sum_groups().select_nonzero(TOTALS_COLUMNS)
        groups = groups.search(NameSearch(search))
        key_end = len(group_by)
        totals_end = key_end + len(TOTALS_COLUMNS)
        return (
            SpendRow(row[:key_end], Totals.from_columns(row[key_end:totals_end]), row[-1] if has_previous else None)
            for row in groups.sort_page(groups.build_sort_keys(groups.amounts["cost_nanos"])).iterate_rows()
        )

    def build_series(self, field: str, ranked_names: Sequence[str]) -> SpendChart:
        """Return the cost by hour or day: a series for each of the first `ranked_names`, and one for the rest."""
        period = self.period
        names = ranked_names[:MAX_SERIES]
        starts_us = period.get_bucket_starts()
        bounds = (period.since_us, period.until_us)
        total_costs = _query_costs(self.project, bounds, [period.grain], self.filters)
        remaining_costs = [total_costs.get((start_us,), 0) for start_us in starts_us]
        named_filters = self.filters._replace(value_sets={field: names})
        named_costs = _query_costs(self.project, bounds, [field, period.grain], named_filters) if names else {}
        series = []
        for name in names:
            costs = [named_costs.get((name, start_us), 0) for start_us in starts_us]
            remaining_costs = [remaining - cost for remaining, cost in zip(remaining_costs, costs, strict=True)]
            series.append(Series(name=name, costs_nanos=costs))
        series.append(Series(name=None, costs_nanos=remaining_costs))
        return SpendChart(
            grain=period.grain, starts_at_us=starts_us, series=[entry for entry in series if any(entry.costs_nanos)]
        )

    def forecast_month_end(self) -> int | None:
        """Return the projected cost of the current month, or None if it is too early in the month."""

        def query_cost(since_us: int, until_us: int) -> int:
            return sum(_query_costs(self.project, (since_us, until_us), [], self.filters).values())

        current_us = now_us()
        zone = self.project.zone
        spent_nanos = query_cost(*get_period_bounds("month", current_us, zone))
        return forecast_period_total(spent_nanos, "month", current_us, zone, query_cost)


def _query_costs(project: ProjectState, bounds: Bounds, by: Sequence[str], filters: UsageFilter) -> dict[GroupKey, int]:
    """Return each group's cost, if it has any. Reading one column is several times faster than reading all totals."""
    frame = query_frame(project, *bounds, by, ["cost_nanos"], filters=filters)
    return {row[:-1]: row[-1] for row in frame.iterate_rows()}
