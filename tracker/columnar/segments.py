"""Finds, stores and invalidates segments."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import orjson

from tracker.accounts.project_lock import LockedProject, lock_project
from tracker.columnar.arrays import Array, encode_integers, np
from tracker.columnar.models import Column, Segment
from tracker.common.timestamps import MINUTE_US, SLOT_US, now_us
from tracker.db import sql
from tracker.db.transactions import cache_per_snapshot

# No segment ends later than this long ago, so a batch of current steps does not have to look for one.
MIN_AGE_US = 30 * MINUTE_US

type Bounds = tuple[int, int]  # a start, and an exclusive end


class BuiltSegment(NamedTuple):
    id: int
    version: str
    start_us: int
    end_us: int


class Coverage(NamedTuple):
    segments: Sequence[BuiltSegment]  # the first and the last may extend past the range
    gaps: Sequence[Bounds]  # the rest of the range


class ColumnData(NamedTuple):
    integers: Array
    strings: Sequence[str] = ()  # for a text column: what its integers stand for, starting with ""


type Tables = Mapping[str, Mapping[str, ColumnData]]  # by table name, then by column name


@cache_per_snapshot
def find_coverage(project_id: int, start_us: int, end_us: int) -> Coverage:
    """Return the built segments that overlap a range, in order, and the parts of the range that are in none."""
    rows = sql.run_recurring_query(
        "SELECT id, version, start_us, end_us FROM columnar_segment "
        "WHERE project_id = %(project_id)s AND start_us < %(end_us)s AND end_us > %(start_us)s AND is_built "
        "ORDER BY start_us",
        {"project_id": project_id, "start_us": start_us, "end_us": end_us},
    )
    segments = tuple(map(BuiltSegment._make, rows))
    gap_starts_us = [start_us, *(segment.end_us for segment in segments)]
    gap_ends_us = [*(segment.start_us for segment in segments), end_us]
    gaps = zip(gap_starts_us, gap_ends_us, strict=True)
    return Coverage(segments, tuple(gap for gap in gaps if gap[0] < gap[1]))


def list_built_segments() -> list[BuiltSegment]:
    """Return the built segments of every project, latest first."""
    segments = Segment.objects.filter(is_built=True).order_by("-start_us")
    return [*map(BuiltSegment._make, segments.values_list(*BuiltSegment._fields))]


def invalidate_segments(project: LockedProject, times_us: Iterable[int]) -> None:
    """Delete the segments that contain one of `times_us`. Call this in the transaction that changes a step or a run."""
    # A segment's last slot starts before its end, which leaves the length of a slot as a margin for clock skew.
    cutoff_us = now_us() - MIN_AGE_US
    slots_us = sorted({slot_us for time_us in times_us if (slot_us := time_us // SLOT_US * SLOT_US) < cutoff_us})
    if not slots_us:
        return
    rows = sql.run_prepared_query(
        "SELECT id, start_us, end_us FROM columnar_segment WHERE project_id = %s AND start_us <= %s AND end_us > %s",
        [project.id, slots_us[-1], slots_us[0]],
    )
    stale_ids = [row_id for row_id, start_us, end_us in rows if slots_us[bisect_left(slots_us, start_us)] < end_us]
    if stale_ids:
        Segment.objects.filter(id__in=stale_ids).delete()


def encode_columns(segment: Segment, tables: Tables) -> list[Column]:
    """Return the unsaved columns of `segment`."""
    return [
        Column(
            segment=segment,
            table=table,
            name=name,
            data=encode_integers(integers),
            strings_json=orjson.dumps(strings).decode() if strings else "",
        )
        for table, columns in tables.items()
        for name, (integers, strings) in columns.items()
        if np.any(integers)
    ]


def save_columns(segment: Segment, columns: list[Column]) -> None:
    """Store `columns`, and delete the segments that `segment` overlaps. Do nothing if it has been invalidated."""
    with lock_project(segment.project_id):
        segments = Segment.objects.filter(project_id=segment.project_id)
        if segments.filter(id=segment.id, is_built=False).update(is_built=True):
            segments.filter(start_us__lt=segment.end_us, end_us__gt=segment.start_us).exclude(id=segment.id).delete()
            Column.objects.bulk_create(columns)
