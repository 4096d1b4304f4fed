"""Runs one job. Both Celery and the embedded worker call `run_job`."""

import time
from collections.abc import Callable

from django.db import close_old_connections
from django.utils.module_loading import import_string

from tracker.operations import job_health
from tracker.operations.job_schedule import Job
from tracker.usage.rollups import is_ingest_bursting

MAX_DURATION_S = 5  # frees the worker for other jobs, even if this one has a backlog
MAX_DEFERRAL_S = 60  # a job that has had a backlog for this long no longer yields to ingest, until it has caught up

# By job name, the monotonic time since which each of this process's runs has left work undone.
_backlog_since_s: dict[str, float] = {}


def run_job(job: Job) -> None:
    """Call the job's function until it has no more work or `MAX_DURATION_S` has passed, then record a heartbeat."""
    process_batch: Callable[[], bool | None] = import_string(job.function_path)
    deadline = time.monotonic() + MAX_DURATION_S
    backlog_age_s = time.monotonic() - _backlog_since_s.setdefault(job.name, time.monotonic())
    may_yield = job.yields_to_ingest and backlog_age_s < MAX_DEFERRAL_S
    try:
        has_more: bool | None = True
        while has_more and time.monotonic() < deadline and not (may_yield and is_ingest_bursting()):
            has_more = process_batch()
        if not has_more:
            _backlog_since_s.pop(job.name, None)
        job_health.record_heartbeat(job)
    finally:
        close_old_connections()
