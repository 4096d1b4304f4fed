"""Records the heartbeats of background jobs, and detects stalled jobs."""

import threading

from django.db.models import Value
from django.db.models.functions import Greatest

from tracker.common.timestamps import SECOND_US, now_us
from tracker.db.transactions import write_transaction
from tracker.operations.job_schedule import JOBS, Job
from tracker.operations.models import JobHeartbeat

FLUSH_INTERVAL_US = 5 * SECOND_US
MAX_LAG_S = 60

# A web process counts lag from its own start at the earliest, which gives the workers time to start too.
PROCESS_STARTED_US = now_us()


class HeartbeatBuffer:
    """Collects a process's heartbeats, so that it writes them at most once per `FLUSH_INTERVAL_US`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._flushed_us = 0
        self._finished_us_by_job: dict[str, int] = {}

    def add(self, job_name: str) -> dict[str, int]:
        """Buffer a heartbeat. If a flush is due, empty the buffer and return its contents."""
        with self._lock:
            finished_us = now_us()
            self._finished_us_by_job[job_name] = finished_us
            if 0 <= finished_us - self._flushed_us < FLUSH_INTERVAL_US:
                return {}
            self._flushed_us = finished_us
            heartbeats = self._finished_us_by_job
            self._finished_us_by_job = {}
            return heartbeats


_buffer = HeartbeatBuffer()


def record_heartbeat(job: Job) -> None:
    """Record that `job` has just finished without an error."""
    heartbeats = _buffer.add(job.name)
    if not heartbeats:
        return
    with write_transaction():
        for name, finished_us in sorted(heartbeats.items()):  # a fixed order prevents deadlocks between workers
            stored = JobHeartbeat.objects.filter(job=name)
            if not stored.update(finished_us=Greatest("finished_us", Value(finished_us))):
                heartbeat = JobHeartbeat(job=name, finished_us=finished_us)
                JobHeartbeat.objects.bulk_create([heartbeat], ignore_conflicts=True)


def get_job_lags_s(since_us: int) -> dict[str, float]:
    """Return the seconds by which each job is overdue, by job name. Time before `since_us` is not counted."""
    finished_us_by_job = dict(JobHeartbeat.objects.values_list("job", "finished_us"))
    current_us = now_us()
    lags_s = {}
    for job in JOBS:
        idle_us = current_us - max(finished_us_by_job.get(job.name, 0), since_us)
        lags_s[job.name] = max(0, idle_us / SECOND_US - job.interval_s)
    return lags_s


def get_stalled_jobs(since_us: int) -> list[str]:
    """Return the names of the jobs that have stopped running or keep failing."""
    return [name for name, lag_s in get_job_lags_s(since_us).items() if lag_s > MAX_LAG_S]


def has_stalled_jobs() -> bool:
    """Return whether pages should show the warning about stalled jobs. It costs one small query."""
    return bool(get_stalled_jobs(PROCESS_STARTED_US))
