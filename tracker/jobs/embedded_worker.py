"""The worker that `runtab serve` uses without Redis. Each job has its own thread, so that none delays another."""

import logging
import signal
import threading

from django.utils.module_loading import import_string

from tracker.common.http import DATABASE_UNAVAILABLE_ERRORS
from tracker.jobs.runner import run_job
from tracker.operations.job_schedule import JOBS, Job

logger = logging.getLogger(__name__)

RETRY_DELAY_S = 2


def run_worker() -> None:
    """Run every job at its interval, until SIGTERM or SIGINT."""
    stopping = threading.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: stopping.set())
    for job in JOBS:  # threads that import a package with circular imports at once can fail with a deadlock error
        import_string(job.function_path)
    threads = [threading.Thread(target=_run_periodically, args=(job, stopping), name=job.name) for job in JOBS]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _run_periodically(job: Job, stopping: threading.Event) -> None:
    while not stopping.is_set():
        try:
            run_job(job)
        except DATABASE_UNAVAILABLE_ERRORS as error:
            logger.error("The %s job will be retried, because the database is unavailable: %s", job.name, error)
            stopping.wait(RETRY_DELAY_S)
        except Exception:
            logger.exception("The %s job failed, and will be retried.", job.name)
            stopping.wait(RETRY_DELAY_S)
        stopping.wait(job.interval_s)
