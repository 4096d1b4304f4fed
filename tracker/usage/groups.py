"""Usage in ranked, paged groups. Groups are ranked by their cost alone, and only those of one page are then summed."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from runtab.core.names import normalize_name
from tracker.accounts.project_lock import ProjectState
from tracker.common.timestamps import get_period_bounds, to_datetime
from tracker.runs.time_range import InvalidQueryError
from tracker.runs.totals import TOTALS_COLUMNS, ZERO_TOTALS, Totals, sum_totals
from tracker.usage.cuboids import STEP_DIMENSIONS
from tracker.usage.frames import NameSearch
from tracker.usage.queries import NO_FILTER, GroupKey, UsageFilter, query_frame, query_usage
from tracker.usage.row_source import TAG_PREFIX

NAME_FIELDS = ("agent", "model", "provider", "tool", "user")
PERIOD_FIELDS = ("day", "month")
MAX_GROUP_FIELDS = 2

_MAX_FILTERED_KEYS = 100  # for a longer page, summing every group is faster than filtering by its keys
_PERIOD_FORMATS = {"day": "%Y-%m-%d", "month": "%Y-%m"}


class Group(NamedTuple):
    keys: tuple[str, ...]  # a value for each field: "" for the usage that has none, and an ISO date for a period
    totals: Totals


class GroupPage(NamedTuple):
    totals: Totals  # of all usage that matches the filters, on all pages
    groups: list[Group]
    group_count: int  # on all pages


class Ranking(NamedTuple):
    keys: list[GroupKey]
    group_count: int


def parse_group_by(text: str) -> list[str]:
    """Return the fields of a `group_by` parameter. Raise `InvalidQueryError` if it is invalid."""
    fields = [name for part in text.split(",") if (name := part.strip())]
    for index, name in enumerate(fields):
        key = normalize_name(name.removeprefix(TAG_PREFIX))
        if name.startswith(TAG_PREFIX) and key and ":" not in key and "\n" not in key:
            fields[index] = TAG_PREFIX + key
        elif name not in NAME_FIELDS + PERIOD_FIELDS:
            choices = ", ".join(NAME_FIELDS + PERIOD_FIELDS)
            raise InvalidQueryError(f"`group_by` takes {choices} or tag:KEY, got {name[:50]!r}.")
    if len(fields) > MAX_GROUP_FIELDS or len(set(fields)) < len(fields):
        raise InvalidQueryError(f"`group_by` takes one dimension or two different ones, got {text[:100]!r}.")
    return fields


def query_groups(
    project: ProjectState,
    since_us: int | None,
    until_us: int | None,
    group_by: Sequence[str],
    filters: UsageFilter = NO_FILTER,
    *,
    limit: int | None = None,
    offset: int = 0,
    dimensions: Sequence[str] = STEP_DIMENSIONS,
) -> GroupPage:
    """Return one page of the usage in [`since_us`, `until_us`), ordered by any period, then by descending cost.

    Call this inside a read snapshot.
    """
    usage = query_usage(project, since_us, until_us, dimensions=dimensions, filters=filters)
    totals = sum_totals(aggregate.totals for aggregate in usage.values())
    if not group_by or not usage:
        return GroupPage(totals, [], 0)
    if limit is None or limit > _MAX_FILTERED_KEYS:
        frame = query_frame(
            project, since_us, until_us, group_by, TOTALS_COLUMNS, dimensions=dimensions, filters=filters
        )
        group_count = len(frame)
        rows = frame.sort_page(frame.build_sort_keys(frame.amounts["cost_nanos"]), offset, limit).iterate_rows()
        totals_by_key = {row[: len(group_by)]: Totals.from_columns(row[len(group_by) :]) for row in rows}
    else:
        keys, group_count = rank_groups(
            project, since_us, until_us, group_by, filters, limit=limit, offset=offset, dimensions=dimensions
        )
        totals_by_key = sum_groups(project, since_us, until_us, group_by, filters, keys, dimensions=dimensions)
    groups = [Group(format_group_key(key, group_by, project.zone), sums) for key, sums in totals_by_key.items()]
    return GroupPage(totals, groups, group_count)


def rank_groups(
    project: ProjectState,
    since_us: int | None,
    until_us: int | None,
    group_by: Sequence[str],
    filters: UsageFilter = NO_FILTER,
    *,
    limit: int | None = None,
    offset: int = 0,
    search: str = "",
    dimensions: Sequence[str] = STEP_DIMENSIONS,
    sort_columns: Sequence[str] = ("cost_nanos",),
) -> Ranking:
    """Return the keys of one page of `query_groups`. A period's key is the timestamp of its start.

    After any period, groups are in descending order of their sums of `sort_columns`. A group matches `search` if one of
    its names contains it.
    """
    # The calls are summed too, because a group that has only free calls is listed.
    amount_columns = [*dict.fromkeys((*sort_columns, "cost_nanos", "model_calls", "tool_calls"))]
    groups = query_frame(
        project,
        since_us,
        until_us,
        group_by,
        amount_columns,
        dimensions=dimensions,
        filters=filters,
        search=NameSearch(search),
    )
    sort_keys = groups.build_sort_keys(*(groups.amounts[column] for column in sort_columns))
    page = groups.sort_page(sort_keys, offset, limit)
    return Ranking([row[: len(group_by)] for row in page.iterate_rows()], group_count=len(groups))


def sum_groups(
    project: ProjectState,
    since_us: int | None,
    until_us: int | None,
    group_by: Sequence[str],
    filters: UsageFilter,
    keys: Sequence[GroupKey],
    *,
    dimensions: Sequence[str] = STEP_DIMENSIONS,
) -> dict[GroupKey, Totals]:
    """Return the totals of each of `keys`, which are keys of `rank_groups`."""
    if not keys:
        return {}
    value_sets = dict(filters.value_sets)
    for name, values in zip(group_by, zip(*keys, strict=True), strict=True):
        if name in PERIOD_FIELDS:
            end_us = get_period_bounds(name, max(values), project.zone)[1]
            since_us = max(since_us or 0, min(values))
            until_us = end_us if until_us is None else min(until_us, end_us)
        else:
            value_sets[name] = set(values)
    filters = filters._replace(value_sets=value_sets)
    usage = query_usage(project, since_us, until_us, by=group_by, dimensions=dimensions, filters=filters)
    return {key: usage[key].totals if key in usage else ZERO_TOTALS for key in keys}


def format_group_key(key: tuple[Any, ...], group_by: Sequence[str], zone: ZoneInfo) -> tuple[str, ...]:
    return tuple(
        to_datetime(value, zone).strftime(_PERIOD_FORMATS[name]) if name in PERIOD_FIELDS else value
        for name, value in zip(group_by, key, strict=True)
    )
