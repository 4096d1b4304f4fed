"""The job that turns queued runs into segments, and deletes the segments that are no longer valid."""

from collections.abc import Iterator
from compression import zstd
from itertools import batched, chain
from typing import NamedTuple

import orjson
from django.db.models import Sum

from tracker.accounts.project_lock import lock_project
from tracker.common.timestamps import now_us
from tracker.db import bulk
from tracker.runs.models import HAS_ERROR_SQL, Content, SearchQueueEntry, SearchSegment, SearchSlices, Step
from tracker.runs.search_index.queue import RUN_WEIGHT
from tracker.runs.search_index.signatures import MAX_SEGMENT_BYTES, build_signatures
from tracker.runs.text_matching import fold_non_ascii, format_error

SEGMENT_WEIGHT = 4 * 2**20  # a search scans this much queued content in about 0.1 s
READ_BATCH_SIZE = 64  # in chunks

type _SinceByRunId = dict[int, int]


class _Text(NamedTuple):
    """A chunk's or an error's folded text, and the row from which it could be erased."""

    run_id: int
    folded: bytes
    chunk_id: int = 0
    chunk_size: int = 0
    message_step_id: int = 0


def update_search_index() -> bool:
    """Delete one invalid segment, or else index one batch of each project's queue. Return whether more may remain."""
    if segment := SearchSegment.objects.filter(is_valid=False).first():
        with lock_project(segment.project_id):
            segment.delete()
        return True
    weights = SearchQueueEntry.objects.filter(due_us__lte=now_us()).values_list("project").annotate(Sum("weight"))
    project_ids = [project_id for project_id, weight in weights if weight >= SEGMENT_WEIGHT]
    for project_id in project_ids:
        _index_oldest_entries(project_id)
    return bool(project_ids)


def _index_oldest_entries(project_id: int) -> None:
    """Index `SEGMENT_WEIGHT` of the queue. The entries stay queued if some of their text is erased meanwhile."""
    queue = SearchQueueEntry.objects.filter(project=project_id, due_us__lte=now_us())
    entry_ids = []
    total_weight = 0
    for entry_id, weight in queue.order_by("id").values_list("id", "weight")[: SEGMENT_WEIGHT // RUN_WEIGHT + 1]:
        if total_weight < SEGMENT_WEIGHT:
            entry_ids.append(entry_id)
            total_weight += weight
    entries = bulk.select_by_keys(SearchQueueEntry, ("since_us", "run_ids"), ("id",), zip(entry_ids))
    since_by_run_id = {  # a run's earliest time comes last
        run_id: since_us for since_us, run_ids in sorted(entries, reverse=True) for run_id in orjson.loads(run_ids)
    }
    segments = _split_into_segments(chain(_read_chunks(since_by_run_id), _read_errors(since_by_run_id)))
    if all(_store_segment(project_id, texts) for texts in segments):
        with lock_project(project_id):
            bulk.delete_rows(SearchQueueEntry, entry_ids)


def _read_chunks(since_by_run_id: _SinceByRunId) -> Iterator[_Text]:
    rows = bulk.select_by_keys(Content, ("id", "run_id", "ended_us"), ("run_id",), zip(since_by_run_id))
    chunk_ids = [chunk_id for chunk_id, run_id, ended_us in rows if ended_us >= since_by_run_id[run_id]]
    for batch in batched(chunk_ids, READ_BATCH_SIZE, strict=False):
        for chunk_id, run_id, data in bulk.select_by_keys(Content, ("id", "run_id", "data"), ("id",), zip(batch)):
            yield _Text(run_id, fold_non_ascii(zstd.decompress(data)), chunk_id=chunk_id, chunk_size=len(data))


def _read_errors(since_by_run_id: _SinceByRunId) -> Iterator[_Text]:
    columns = ("id", "run_id", "ended_us", "error_type", "error_message")
    rows = bulk.select_by_keys(Step, columns, ("run_id",), zip(since_by_run_id), HAS_ERROR_SQL)
    for step_id, run_id, ended_us, error_type, message in rows:
        if ended_us >= since_by_run_id[run_id]:
            folded = fold_non_ascii(format_error(error_type, message).encode())
            yield _Text(run_id, folded, message_step_id=step_id if message else 0)


def _split_into_segments(texts: Iterator[_Text]) -> Iterator[list[_Text]]:
    segment_texts: list[_Text] = []
    size_bytes = 0
    for text in texts:
        if segment_texts and size_bytes + len(text.folded) > MAX_SEGMENT_BYTES:
            yield segment_texts
            segment_texts = []
            size_bytes = 0
        segment_texts.append(text)
        size_bytes += len(text.folded)
    if segment_texts:
        yield segment_texts


def _store_segment(project_id: int, texts: list[_Text]) -> bool:
    """Build and store the segment of `texts`. Return False, and store nothing, if any of them has been erased."""
    signatures = build_signatures((text.run_id, text.folded) for text in texts)
    segment = SearchSegment(
        project_id=project_id,
        min_run_id=min(text.run_id for text in texts),
        max_run_id=max(text.run_id for text in texts),
        content_size=sum(text.chunk_size for text in texts),
        run_ids_by_window=orjson.dumps(signatures.run_ids_by_window).decode(),
    )
    with lock_project(project_id):
        if _is_any_erased(texts):
            return False
        segment.save()
        rows = [(segment.id, number, data) for number, data in enumerate(signatures.rows)]
        bulk.insert_rows(SearchSlices, ("segment_id", "number", "data"), rows)
    return True


def _is_any_erased(texts: list[_Text]) -> bool:
    sizes_by_chunk_id = {text.chunk_id: text.chunk_size for text in texts if text.chunk_id}
    step_ids = [text.message_step_id for text in texts if text.message_step_id]
    stored_sizes = dict(bulk.select_by_keys(Content, ("id", "size"), ("id",), zip(sizes_by_chunk_id)))
    cleared_steps = bulk.select_by_keys(Step, ("id",), ("id",), zip(step_ids), "error_message = ''")
    return stored_sizes != sizes_by_chunk_id or bool(cleared_steps)
