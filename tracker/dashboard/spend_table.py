"""The labels and the links of grouped spend."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tracker.common.page_urls import PageQuery, build_page_url
from tracker.common.timestamps import get_period_bounds, to_datetime
from tracker.dashboard.formatting import format_timestamp
from tracker.runs.dimension_filters import NO_VALUE
from tracker.runs.totals import Totals
from tracker.usage.groups import NAME_FIELDS, PERIOD_FIELDS
from tracker.usage.insights.spend import SpendQuery, SpendRow
from tracker.usage.params import UsageFilterParams
from tracker.usage.row_source import TAG_PREFIX

FIELD_LABELS = {
    "agent": "Agent",
    "model": "Model",
    "provider": "Provider",
    "tool": "Tool",
    "user": "End user",
    "day": "Day",
    "month": "Month",
}

_NO_VALUE_LABELS = {"model": "No model (tools)", "provider": "No provider", "tool": "No tool (models)"}
_PERIOD_PATTERNS = {"day": "D M j, Y", "month": "F Y"}


class NameCell(NamedTuple):
    text: str
    url: str
    is_remainder: bool


class TableRow(NamedTuple):
    names: list[NameCell]
    usage: Totals
    previous_cost_nanos: int | None
    runs_url: str  # it has a query string, to which a link appends its sort order
    previous_runs_url: str
    color: str


def get_field_label(field: str) -> str:
    return FIELD_LABELS.get(field) or field.removeprefix(TAG_PREFIX)


def format_group_name(field: str, value: Any) -> str:
    if field in PERIOD_FIELDS:
        return format_timestamp(value, _PERIOD_PATTERNS[field])
    no_value_label = "No end user" if field == "user" else _NO_VALUE_LABELS.get(field, f"No {get_field_label(field)}")
    return value or no_value_label


@dataclass(frozen=True)
class SpendLinks:
    """Builds the URLs that narrow one page's period and filters to a group."""

    query: SpendQuery
    params: UsageFilterParams
    time_query: dict[str, str]

    def get_filters(self, fields: Sequence[str] = (), key: Sequence[Any] = ()) -> dict[str, Any]:
        """Return the page's filter parameters, narrowed to the group `key` of `fields`. None is any name."""
        filters: dict[str, Any] = {name: getattr(self.params, name) for name in NAME_FIELDS}
        tags = [*self.params.tag]
        for field, value in zip(fields, key, strict=True):
            if value is None:
                continue
            if field.startswith(TAG_PREFIX):
                tags.append(f"{field.removeprefix(TAG_PREFIX)}:{value or NO_VALUE}")
            elif field in NAME_FIELDS:
                filters[field] = value or NO_VALUE
        return {**filters, "tag": [*dict.fromkeys(tags)]}

    def get_run_filters(self, fields: Sequence[str] = (), key: Sequence[Any] = ()) -> dict[str, Any]:
        """Like `get_filters`, for the run list. An agent's spend includes its calls in other agents' runs."""
        filters = self.get_filters(fields, key)
        return {"involving": filters.pop("agent"), **filters}

    def build_row(self, group_by: Sequence[str], row: SpendRow, color: str) -> TableRow:
        names = [
            NameCell(format_group_name(field, value), self._build_name_url(field, value), is_remainder=value == "")
            for field, value in zip(group_by, row.key, strict=True)
        ]
        run_query = {**self.get_run_filters(group_by, row.key), **self._get_time_query(group_by, row.key)}
        runs_url = build_page_url("runs", self.query.project.id, run_query)
        return TableRow(
            names, row.usage, row.previous_cost_nanos, runs_url, self.build_previous_runs_url(group_by, row.key), color
        )

    def build_previous_runs_url(self, fields: Sequence[str] = (), key: Sequence[Any] = ()) -> str:
        run_query = {**self.get_run_filters(fields, key), **self._previous_time_query, "sort": "cost"}
        return build_page_url("runs", self.query.project.id, run_query)

    @cached_property
    def _previous_time_query(self) -> dict[str, str]:
        period = self.query.period.get_previous_range()
        return self._format_bounds(period.since_us, period.until_us)

    def _build_name_url(self, field: str, value: Any) -> str:
        """Return the URL of an agent's page, or else of the group's spend by agent."""
        project_id = self.query.project.id
        if field == "agent":
            return build_page_url("agent", project_id, {"name": value, **self.time_query})
        time_query = self._get_time_query([field], [value])
        return build_page_url(
            "spend", project_id, {"group_by": "agent", **self.get_filters([field], [value]), **time_query}
        )

    def _get_time_query(self, fields: Sequence[str], key: Sequence[Any]) -> PageQuery:
        """Return the parameters of the page's period, or of its part in the group's day or month."""
        period = self.query.period
        bounds = [
            get_period_bounds(field, value, period.zone)
            for field, value in zip(fields, key, strict=True)
            if field in PERIOD_FIELDS
        ]
        if not bounds:
            return self.time_query
        starts_us, ends_us = zip((period.since_us, period.until_us), *bounds, strict=True)
        return self._format_bounds(max(starts_us), min(ends_us))

    def _format_bounds(self, since_us: int, until_us: int) -> dict[str, str]:
        zone = self.query.period.zone
        return {"since": to_datetime(since_us, zone).isoformat(), "until": to_datetime(until_us, zone).isoformat()}
