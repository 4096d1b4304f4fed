"""Runs the jobs on Celery: `celery -A tracker worker` and `celery -A tracker beat`.

Redis carries only the schedule's ticks. Jobs find their work in the database, so losing Redis's data loses nothing.
"""

import pkgutil
import sys
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlsplit

from celery import Celery
from celery.beat import Scheduler
from celery.signals import worker_init

from tracker import config
from tracker.operations.job_schedule import JOBS, Job
from tracker.server.process_entrypoints import set_up_job_process

MAX_QUEUED_TICKS = 1000
MIN_TICK_EXPIRY_S = 5

broker_url = config.get_redis_url()
if not broker_url:
    sys.exit("Celery needs RUNTAB_REDIS_URL. Without Redis, `runtab serve` does the background work itself.")


class InMemoryScheduler(Scheduler):  # type: ignore[misc]
    """A beat scheduler with no state file: the next tick makes up for a missed one."""

    def adjust(self, n: float, drift: float = 0) -> float:
        return n  # by default, Celery wakes 10 ms before each tick and spins until it is due

    def apply_async(self, *args: Any, **options: Any) -> Any:
        result = super().apply_async(*args, **options)
        # While no worker runs, ticks would fill Redis, and the next worker would have to discard them all.
        self.producer.channel.client.ltrim(self.app.conf.task_default_queue, 0, MAX_QUEUED_TICKS - 1)
        return result


# Celery's Django fixup would load Django in beat too, and would reconnect to the database for every tick.
app = Celery("runtab", broker=broker_url, fixups=[])
app.conf.update(
    # Celery's default for `rediss://` accepts any certificate. Any `ssl_*` parameters in the URL replace this.
    broker_use_ssl={"ssl_cert_reqs": "required"} if urlsplit(broker_url).scheme == "rediss" else False,
    task_ignore_result=True,
    task_default_queue="runtab",
    worker_prefetch_multiplier=1,
    broker_connection_retry_on_startup=True,
    broker_connection_max_retries=None,
    beat_scheduler="tracker.celery:InMemoryScheduler",
)


@worker_init.connect  # type: ignore[untyped-decorator]
def _set_up_worker(**_: object) -> None:
    set_up_job_process()


def _register_job(job: Job) -> None:
    """Define the Celery task of `job`, and add it to the beat schedule."""
    task_name = f"runtab.{job.name}"

    @app.task(name=task_name)  # type: ignore[untyped-decorator]
    def run_task() -> None:
        # Imported by name, because the runner needs Django, which only workers load.
        pkgutil.resolve_name("tracker.jobs.runner:run_job")(job)

    app.conf.beat_schedule[job.name] = {
        "task": task_name,
        "schedule": job.interval_s,
        "last_run_at": datetime.fromtimestamp(0, UTC),  # makes the first tick due immediately
        "options": {"expires": max(MIN_TICK_EXPIRY_S, 2 * job.interval_s)},
    }


for _job in JOBS:
    _register_job(_job)
