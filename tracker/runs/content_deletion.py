"""Deletes stored content and error messages. `tracker.operations.retention` selects the rows."""

from collections.abc import Callable, Collection, Sequence

import orjson

from tracker.accounts.project_lock import LockedProject
from tracker.db import bulk
from tracker.runs import content
from tracker.runs.models import Content, Step
from tracker.runs.search_index.queue import invalidate_search_segments


def delete_chunks(project: LockedProject, chunk_ids: Sequence[int]) -> None:
    invalidate_search_segments(project, set(Content.objects.filter(id__in=chunk_ids).values_list("run", flat=True)))
    bulk.delete_rows(Content, chunk_ids)


def clear_error_messages(project: LockedProject, step_ids: Sequence[int]) -> None:
    steps = Step.objects.filter(id__in=step_ids)
    invalidate_search_segments(project, set(steps.values_list("run", flat=True)))
    steps.update(error_message="")


def remove_spans_from_chunk(project: LockedProject, chunk_id: int, span_ids: Collection[str]) -> None:
    """Rewrite a chunk without the content of `span_ids`, or delete it if nothing else remains."""
    _filter_chunk(project, chunk_id, lambda span_id: span_id not in span_ids)


def remove_expired_spans(project: LockedProject, chunk_id: int, cutoff_us: int) -> None:
    """Rewrite a chunk with only the steps that ended at or after `cutoff_us`, or delete it if it has none."""
    chunk = Content.objects.filter(id=chunk_id)
    for run_id, key in chunk.values_list("run_id", "key"):
        steps = Step.objects.filter(run_id=run_id, content_key=key, ended_us__gte=cutoff_us)
        ended_us_by_span_id = dict(steps.values_list("span_id", "ended_us"))
        _filter_chunk(project, chunk_id, ended_us_by_span_id.__contains__)
        chunk.update(ended_us=min(ended_us_by_span_id.values(), default=cutoff_us))


def _filter_chunk(project: LockedProject, chunk_id: int, is_retained: Callable[[str], bool]) -> None:
    chunk = Content.objects.filter(id=chunk_id)
    invalidate_search_segments(project, set(chunk.values_list("run", flat=True)))
    stored_data = chunk.values_list("data", flat=True).first()
    content_by_span = content.decompress_content(stored_data) if stored_data else {}
    remaining_members = [
        orjson.dumps({span_id: fields})[1:-1] for span_id, fields in content_by_span.items() if is_retained(span_id)
    ]
    if not remaining_members:
        chunk.delete()
    elif len(remaining_members) < len(content_by_span):
        data = content.compress_content(remaining_members)
        chunk.update(data=data, size=len(data))
