"""Queues runs for indexing: when they get content or an error, and when the segment that had them is invalidated."""

from collections.abc import Collection, Set
from itertools import chain

import orjson

from tracker.accounts.project_lock import LockedProject
from tracker.common.timestamps import MINUTE_US, now_us
from tracker.db import bulk
from tracker.runs.models import SearchQueueEntry, SearchSegment

RUN_WEIGHT = 500  # reading a run takes about as long as reading this many bytes of compressed content
REBUILD_DELAY_US = MINUTE_US  # retention invalidates the oldest segment every few seconds


def enqueue_runs(project_id: int, run_ids: Collection[int], since_us: int, content_size: int, due_us: int = 0) -> None:
    """Queue the text of those steps of the runs that ended at or after `since_us`."""
    weight = content_size + RUN_WEIGHT * len(run_ids)
    row = (project_id, orjson.dumps(sorted(run_ids)).decode(), since_us, weight, due_us)
    bulk.insert_rows(SearchQueueEntry, ("project_id", "run_ids", "since_us", "weight", "due_us"), [row])


def invalidate_search_segments(project: LockedProject, run_ids: Set[int]) -> None:
    """Retire each segment that has text of `run_ids`, and queue all of its runs again.

    Deleting its slices would hold the lock for too long, so `builder.update_search_index` does that.
    """
    if not run_ids:
        return
    segments = SearchSegment.objects.filter(
        project=project.id, is_valid=True, min_run_id__lte=max(run_ids), max_run_id__gte=min(run_ids)
    )
    queued_run_ids: set[int] = set()  # an entry covers a whole run, so a run in many segments needs only one
    for segment_id, min_run_id, max_run_id in list(segments.values_list("id", "min_run_id", "max_run_id")):
        if not any(min_run_id <= run_id <= max_run_id for run_id in run_ids):
            continue
        segment = SearchSegment.objects.get(id=segment_id)
        indexed_run_ids = set(chain.from_iterable(orjson.loads(segment.run_ids_by_window)))
        if not indexed_run_ids.isdisjoint(run_ids):
            SearchSegment.objects.filter(id=segment_id).update(is_valid=False, run_ids_by_window="[]")
            due_us = now_us() + REBUILD_DELAY_US
            enqueue_runs(project.id, indexed_run_ids - queued_run_ids, 0, segment.content_size, due_us)
            queued_run_ids |= indexed_run_ids
