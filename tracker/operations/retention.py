"""Deletes content, on request or when it expires: inputs, outputs, attributes and error messages.

Steps and their costs are never deleted. Rows are selected outside the project's lock and changed in small batches,
so that hold requests wait only briefly.
"""

from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

from django.core.exceptions import ValidationError
from django.db.models import Exists, Min, OuterRef, QuerySet, Sum

from runtab.core.names import normalize_name
from tracker.accounts.models import Project
from tracker.accounts.project_lock import lock_ledger
from tracker.alerts import redaction
from tracker.audit.actions import Action
from tracker.audit.log import record_action
from tracker.common.timestamps import DAY_US, now_us
from tracker.db.transactions import write_transaction
from tracker.operations import deleted_bytes
from tracker.runs import content_deletion
from tracker.runs.models import Content, Run, RunUser, Status, Step

DELETE_BATCH_SIZE = 200


class ContentSize(NamedTuple):
    size_bytes: int  # compressed, as stored
    oldest_us: int | None


def get_content_size(project_id: int) -> ContentSize:
    chunks = Content.objects.filter(project_id=project_id)
    return ContentSize(**chunks.aggregate(size_bytes=Sum("size", default=0), oldest_us=Min("ended_us")))


def delete_expired_content() -> bool:
    """Delete one batch of each project's expired content. Return whether more may remain."""
    has_more = False
    for project_id, retention_days in Project.objects.values_list("id", "retention_days"):
        if retention_days:
            has_more |= _delete_batch_before(project_id, now_us() - retention_days * DAY_US)
    return has_more


def delete_content(project_id: int, actor: str, *, user: str = "", trace_id: str = "") -> int:
    """Delete the content of one end `user`, or of the run with `trace_id`. Return the number of matching runs."""
    user = normalize_name(user)
    trace_id = normalize_name(trace_id).lower()
    if bool(user) == bool(trace_id):
        raise ValidationError("Name either an end user or a run.")
    if user:
        run_ids = find_user_run_ids(project_id, user)
    else:
        run_ids = list(Run.objects.filter_by_trace_ids(project_id, trace_id).values_list("id", flat=True))
    if not run_ids:
        return 0
    summary = f"deleted the content of end user {user}" if user else "deleted the content of a run"
    with write_transaction():
        record_action(project_id, actor, Action.CONTENT_ERASED, summary, trace_id=trace_id)
    for run_id_batch in batched(run_ids, DELETE_BATCH_SIZE, strict=False):
        if user:
            delete_user_content(project_id, user, run_id_batch)
        else:
            _delete_run_content(project_id, run_id_batch)
    deleted_bytes.purge_deleted_bytes()
    return len(run_ids)


def find_user_run_ids(project_id: int, user: str, max_count: int | None = None) -> list[int]:
    """Return the runs that belong to `user`, or that have a step that does."""
    own_run_ids = Run.objects.filter(project_id=project_id, user=user).values_list("id", flat=True)
    other_run_ids = RunUser.objects.filter(project_id=project_id, user=user).values_list("run_id", flat=True)
    return sorted({*own_run_ids[:max_count], *other_run_ids[:max_count]})[:max_count]


def delete_user_content(project_id: int, user: str, run_ids: Sequence[int]) -> None:
    """Delete the content of `user` in some of their runs, but not that of other end users."""
    users_by_run_id = dict(Run.objects.filter(id__in=run_ids).values_list("id", "user"))
    owned_run_ids = {run_id for run_id, run_user in users_by_run_id.items() if run_user == user}
    steps_of_others = Step.objects.filter(run_id__in=run_ids).exclude(user__in=[user, ""])
    shared_run_ids = (set(run_ids) - owned_run_ids) | set(steps_of_others.values_list("run_id", flat=True).distinct())
    _delete_run_content(project_id, [run_id for run_id in run_ids if run_id not in shared_run_ids])
    for run_id in shared_run_ids:
        # A step without a user belongs to the user of its run.
        _delete_step_content(project_id, run_id, [user, ""] if run_id in owned_run_ids else [user])


def delete_error_messages(project_id: int, steps: QuerySet[Step]) -> None:
    while _clear_error_message_batch(project_id, steps):
        pass


def _delete_batch_before(project_id: int, cutoff_us: int) -> bool:
    """Delete one batch of the content that ended before `cutoff_us`. Return whether the batch was full."""
    deleted_count = _expire_chunk_batch(project_id, cutoff_us)
    if deleted_count < DELETE_BATCH_SIZE:
        steps = Step.objects.filter(project_id=project_id, billed_us__lt=cutoff_us, ended_us__lt=cutoff_us)
        deleted_count = max(deleted_count, _clear_error_message_batch(project_id, steps))
    if deleted_count:
        deleted_bytes.request_log_truncation()
    return deleted_count == DELETE_BATCH_SIZE


def _expire_chunk_batch(project_id: int, cutoff_us: int) -> int:
    """Remove the expired steps from one batch of chunks, and return its size."""
    recent_steps = Step.objects.filter(run_id=OuterRef("run_id"), content_key=OuterRef("key"), ended_us__gte=cutoff_us)
    chunks = Content.objects.filter(project_id=project_id, ended_us__lt=cutoff_us)
    rows = list(chunks.values_list("id", Exists(recent_steps))[:DELETE_BATCH_SIZE])
    _delete_chunks(project_id, [chunk_id for chunk_id, has_recent_step in rows if not has_recent_step])
    for chunk_id, has_recent_step in rows:
        if has_recent_step:
            with lock_ledger(project_id) as project:
                content_deletion.remove_expired_spans(project, chunk_id, cutoff_us)
    return len(rows)


def _delete_run_content(project_id: int, run_ids: Sequence[int]) -> None:
    chunk_ids = Content.objects.filter(run_id__in=run_ids).values_list("id", flat=True)
    for chunk_id_batch in batched(list(chunk_ids), DELETE_BATCH_SIZE, strict=False):
        _delete_chunks(project_id, chunk_id_batch)
    delete_error_messages(project_id, Step.objects.filter(run_id__in=run_ids))


def _delete_step_content(project_id: int, run_id: int, users: list[str]) -> None:
    """Delete the content of those steps of one run that belong to `users`."""
    steps = Step.objects.filter(run_id=run_id, user__in=users)
    span_ids = set(steps.values_list("span_id", flat=True))
    for chunk_id in list(Content.objects.filter(run_id=run_id).values_list("id", flat=True)):
        with lock_ledger(project_id) as project:
            content_deletion.remove_spans_from_chunk(project, chunk_id, span_ids)
    delete_error_messages(project_id, steps)


def _delete_chunks(project_id: int, chunk_ids: Sequence[int]) -> None:
    if chunk_ids:
        with lock_ledger(project_id) as project:
            content_deletion.delete_chunks(project, chunk_ids)


def _clear_error_message_batch(project_id: int, steps: QuerySet[Step]) -> int:
    """Clear the error messages of one batch of `steps`, and the alerts that quote them. Return the batch's size."""
    rows = list(steps.filter(error_message__gt="").values_list("id", "run_id", "status")[:DELETE_BATCH_SIZE])
    if rows:
        with lock_ledger(project_id) as project:
            content_deletion.clear_error_messages(project, [step_id for step_id, _, _ in rows])
            redaction.clear_stop_reasons(project, {run_id for _, run_id, status in rows if status == Status.STOPPED})
    return len(rows)
