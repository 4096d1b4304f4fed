"""The query behind every chart, table and usage endpoint."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from types import MappingProxyType
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from runtab.core.tags import Tags
from tracker.accounts.project_lock import ProjectState
from tracker.columnar.cache import ColumnCache, SegmentDeletedError, get_cache
from tracker.columnar.segments import Bounds, BuiltSegment, find_coverage
from tracker.common.timestamps import SLOT_US, get_period_bounds, get_period_start, now_us, round_up_to_slot
from tracker.db.transactions import read_snapshot
from tracker.runs.totals import TOTALS_COLUMNS
from tracker.usage import histogram
from tracker.usage.aggregate import UsageAggregate
from tracker.usage.cuboids import STEP_DIMENSIONS
from tracker.usage.frames import NameSearch, UsageFrame, concatenate_frames, sum_frames
from tracker.usage.row_source import MAX_TIMESTAMP_US, TAG_PREFIX, TIME_FIELDS, RowSource
from tracker.usage.step_columns import find_first_billed_us, read_step_tables

__all__ = ["NO_FILTER", "STEP_DIMENSIONS", "GroupField", "GroupKey", "UsageFilter", "query_frame", "query_usage"]

# "agent", "name", "dimension", "model", "provider", "tool", "user" or "tag:KEY", whose value is "" for the usage that
# has none. Or "slot", "hour", "day", "week" or "month", whose value is the timestamp of that local period's start.
type GroupField = str
type GroupKey = tuple[Any, ...]

_SUMMED_COLUMNS = ("runs", *TOTALS_COLUMNS)


class UsageFilter(NamedTuple):
    """The values that usage must have. None matches any value, and "" matches the usage that has none."""

    agent: str | None = None
    model: str | None = None
    provider: str | None = None
    tool: str | None = None
    user: str | None = None
    tags: Tags = MappingProxyType({})
    # Each of these fields must also have one of the listed values.
    value_sets: Mapping[GroupField, Collection[str]] = MappingProxyType({})

    def get_conditions(self) -> list[tuple[str, Collection[str]]]:
        """Return the `RowSource.conditions` of this filter."""
        values = {name: getattr(self, name) for name in ("agent", "model", "provider", "tool", "user")}
        values |= {TAG_PREFIX + key: value for key, value in self.tags.items()}
        return [*((name, [value]) for name, value in values.items() if value is not None), *self.value_sets.items()]


NO_FILTER = UsageFilter()
NO_SEARCH = NameSearch("")


def query_usage(
    project: ProjectState,
    since_us: int | None = None,
    until_us: int | None = None,
    *,
    by: Sequence[GroupField] = (),
    dimensions: Sequence[str] = STEP_DIMENSIONS,
    agent: str | None = None,
    name: str | None = None,
    filters: UsageFilter = NO_FILTER,
    histograms: bool = False,
) -> dict[GroupKey, UsageAggregate]:
    """Return the usage in [`since_us`, `until_us`), keyed by the values of the `by` fields.

    Run counts, histograms and the dimension "delegated" exist only in rollups, so request them only for ranges of whole
    slots.
    """
    conditions = filters.get_conditions()
    conditions += [(column, [value]) for column, value in (("agent", agent), ("name", name)) if value is not None]
    amount_columns = (*_SUMMED_COLUMNS, "histogram") if histograms else _SUMMED_COLUMNS
    source = RowSource(project=project, by=by, amount_columns=amount_columns, conditions=conditions)
    with read_snapshot():
        groups, gaps = _read_segments(get_cache(), source, since_us, until_us, dimensions, project.zone)
        rows = [row for gap in gaps for row in source.query_sums(*gap, dimensions)]
    if groups:
        rows += groups.iterate_rows()
    return _aggregate_rows(rows, by, project.zone)


def query_frame(
    project: ProjectState,
    since_us: int | None,
    until_us: int | None,
    by: Sequence[GroupField],
    amount_columns: Sequence[str],
    *,
    dimensions: Sequence[str] = STEP_DIMENSIONS,
    filters: UsageFilter = NO_FILTER,
    search: NameSearch = NO_SEARCH,
    zone: ZoneInfo | None = None,
    cache: ColumnCache | None = None,
) -> UsageFrame:
    """Like `query_usage`, for many groups. Those whose `amount_columns` are all zero are omitted.

    Days and months are those of `zone`, which is the project's by default. Frames that will be concatenated need the
    same `cache`. The arrays may be read-only.
    """
    zone = zone or project.zone
    cache = cache or get_cache()
    source = RowSource(project=project, by=by, amount_columns=amount_columns, conditions=filters.get_conditions())
    with read_snapshot():
        groups, gaps = _read_segments(cache, source, since_us, until_us, dimensions, zone, search)
        if zone.key != project.zone.key:  # the rollups of days and months follow the project's time zone
            source = replace(source, by=["slot" if field in TIME_FIELDS else field for field in by])
        rows = [row for gap in gaps for row in source.query_sums(*gap, dimensions)]
    gap_groups = sum_frames(
        [UsageFrame.from_rows(cache, by, amount_columns, rows).search(search)], amount_columns, zone
    )
    return (groups.add_groups(gap_groups) if groups else gap_groups).select_nonzero()


def _read_segments(
    cache: ColumnCache,
    source: RowSource,
    since_us: int | None,
    until_us: int | None,
    dimensions: Sequence[str],
    zone: ZoneInfo,
    search: NameSearch = NO_SEARCH,
) -> tuple[UsageFrame | None, list[Bounds]]:
    """Return the groups of `source` in segments, if reading those is faster, and the ranges that are left to read."""
    since_us = max(since_us or 0, 0)
    until_us = MAX_TIMESTAMP_US if until_us is None else until_us
    start_us = round_up_to_slot(since_us)
    end_us = until_us // SLOT_US * SLOT_US
    if start_us >= end_us or "histogram" in source.amount_columns or not set(dimensions).issubset(STEP_DIMENSIONS):
        return None, [(since_us, until_us)]
    if source.reads_few_rollups(since_us, until_us, dimensions):
        return None, [(since_us, until_us)]
    today_start_us, today_end_us = get_period_bounds("day", now_us(), source.project.zone)
    if start_us <= today_start_us and today_end_us <= end_us and source.has_small_day_cuboid(dimensions):
        end_us = today_start_us  # today has fewer rollups than the slots after its last segment have
    segments, gaps = find_coverage(source.project.id, start_us, end_us)
    if not segments or start_us == end_us:
        return None, [(since_us, until_us)]
    if start_us < segments[0].start_us <= find_first_billed_us(source.project.id):
        gaps = gaps[1:]  # the first has no usage, but a query with listed keys would probe the index for each day
    bounds = (max(start_us, segments[0].start_us), min(end_us, segments[-1].end_us))
    try:
        groups = _sum_segments(cache, segments, bounds, source, source.narrow_dimensions(dimensions), zone, search)
    except SegmentDeletedError:  # a write transaction on PostgreSQL has no snapshot
        return None, [(since_us, until_us)]
    return groups, [*gaps, *(edge for edge in ((since_us, start_us), (end_us, until_us)) if edge[0] < edge[1])]


def _sum_segments(
    cache: ColumnCache,
    segments: Sequence[BuiltSegment],
    bounds: Bounds,
    source: RowSource,
    dimensions: Sequence[str],
    zone: ZoneInfo,
    search: NameSearch,
) -> UsageFrame | None:
    """Return the groups of `source` in `segments`, or None if no table has its amounts.

    The result is cached. It cannot become stale, because a segment that is rebuilt has a new version.
    """
    fields = [*dict.fromkeys(source.by)]
    versions = [segment.version for segment in segments]
    conditions = [(field, sorted(values)) for field, values in source.conditions]
    query = [versions, bounds, fields, source.amount_columns, conditions, dimensions, zone.key, search]
    key = sha256(repr(query).encode()).digest()  # of a fixed size, however many values the conditions have
    if arrays := cache.results.get_result(key):
        keys = dict(zip(fields, arrays, strict=False))
        return UsageFrame(cache, keys, dict(zip(source.amount_columns, arrays[len(fields) :], strict=True)))
    frames = list(read_step_tables(cache, segments, bounds, source, dimensions))
    if not frames:
        return None
    if search.text:  # concatenated, so that each name is tested once
        frames = [concatenate_frames(frames).search(search)]
    groups = sum_frames(frames, source.amount_columns, zone)
    cache.results.add_result(key, [*groups.keys.values(), *groups.amounts.values()])
    return groups


def _aggregate_rows(
    rows: Iterable[tuple[Any, ...]], by: Sequence[GroupField], zone: ZoneInfo
) -> dict[GroupKey, UsageAggregate]:
    """Sum result rows by group. A row has its key, its run count and its totals, and may end with its histograms."""
    aggregates: defaultdict[GroupKey, UsageAggregate] = defaultdict(UsageAggregate)
    key_length = len(by)
    totals_end = key_length + len(_SUMMED_COLUMNS)
    periods = [(index, field) for index, field in enumerate(by) if field in TIME_FIELDS and field != "slot"]
    for row in rows:
        run_count = row[key_length]
        totals = row[key_length + 1 : totals_end]
        if not run_count and not any(totals):
            continue
        key = row[:key_length]
        for index, period in periods:
            key = (*key[:index], get_period_start(period, key[index], zone), *key[index + 1 :])
        aggregate = aggregates[key]
        aggregate.runs += run_count
        aggregate.parts.append(totals)
        if len(row) > totals_end:
            for encoded, occurrences in Counter(row[totals_end].split()).items():
                sign = -1 if encoded.startswith("-") else 1
                histogram.merge_encoded(aggregate.histogram, encoded.removeprefix("-"), sign * occurrences)
    # The rows of one period may cancel: a rollup and a pending delta, or a month and its subtracted days.
    return {
        key: aggregate
        for key, aggregate in aggregates.items()
        if len(aggregate.parts) == 1 or aggregate.runs or any(aggregate.totals)
    }
