"""Finds the runs that may contain a text."""

from collections import defaultdict
from itertools import chain, product

import orjson

from tracker.db import bulk
from tracker.runs.models import SearchQueueEntry, SearchSegment, SearchSlices
from tracker.runs.search_index.signatures import SLICES_PER_ROW, choose_slice_numbers, find_matching_windows
from tracker.runs.text_matching import TextQuery

MAX_QUEUE_ENTRIES = 50_000  # reading a longer queue would use much of a request's time


def find_candidate_run_ids(project_id: int, query: TextQuery) -> set[int] | None:
    """Return a superset of the runs that contain `query`, or None if the index cannot rule out any.

    Call it on a read snapshot, because runs move between the queue and the segments.
    """
    slice_groups = choose_slice_numbers(query.fragments)
    if not slice_groups:
        return None
    entries = SearchQueueEntry.objects.filter(project=project_id).values_list("run_ids", flat=True)[:MAX_QUEUE_ENTRIES]
    if len(entries) == MAX_QUEUE_ENTRIES:
        return None
    run_ids = {run_id for entry in entries for run_id in orjson.loads(entry)}
    windows_by_segment_id = _find_windows(project_id, slice_groups)
    segments = bulk.select_by_keys(SearchSegment, ("id", "run_ids_by_window"), ("id",), zip(windows_by_segment_id))
    for segment_id, run_ids_json in segments:
        run_ids_by_window = orjson.loads(run_ids_json)
        for window in windows_by_segment_id[segment_id]:
            run_ids.update(run_ids_by_window[window])
    return run_ids


def _find_windows(project_id: int, slice_groups: list[set[int]]) -> dict[int, list[int]]:
    """Return the matching windows of each segment that has any."""
    segment_ids = SearchSegment.objects.filter(project=project_id, is_valid=True).values_list("id", flat=True)
    keys = product(segment_ids, {slice_number // SLICES_PER_ROW for slice_number in chain(*slice_groups)})
    rows_by_segment_id: defaultdict[int, dict[int, bytes]] = defaultdict(dict)
    key_columns = ("segment_id", "number")
    for segment_id, number, data in bulk.select_by_keys(SearchSlices, (*key_columns, "data"), key_columns, keys):
        rows_by_segment_id[segment_id][number] = data
    return {
        segment_id: windows
        for segment_id, rows in rows_by_segment_id.items()
        if (windows := find_matching_windows(rows, slice_groups))
    }
