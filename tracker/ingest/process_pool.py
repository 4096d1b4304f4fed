"""Offloads large ingest batches to a second process, so that ingest uses two cores and does not delay holds."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from tracker.common.child_process import tune_garbage_collector
from tracker.common.http import OverloadedError
from tracker.common.locks import try_acquire
from tracker.ingest.request_body import check_container_count
from tracker.ingest.worker_process import WorkerExitedError, WorkerProcess

MIN_OFFLOAD_BYTES = 64 * 1024
# Parsing a larger body holds the GIL for too long, and can take a hundred times its size in memory.
MAX_IN_PROCESS_BYTES = 4 * 2**20
MAX_WORKER_ONLY_TASKS = 2  # one runs and one waits, which leaves ingest threads for smaller batches
IDLE_TIMEOUT_S = 20

type Task[Result] = Callable[[bytes], Result]


class IngestProcessPool:
    """Runs ingest tasks in the calling thread or in one worker process.

    The worker starts when two batches are in progress at once, or when one is too large for the web process. It exits
    after `IDLE_TIMEOUT_S` without a task, so that an idle tracker does not use the memory of a second process.
    """

    def __init__(self) -> None:
        self._is_enabled = False
        self._worker: WorkerProcess | None = None
        self._worker_lock = threading.Lock()  # held while the worker starts or has a task
        self._local_task_lock = threading.Lock()  # held while a task that could be offloaded runs in this process
        self._worker_only_slots = threading.Semaphore(MAX_WORKER_ONLY_TASKS)
        self._last_used_s = 0.0

    def enable(self) -> None:
        """Allow the worker to start. Until then, as under a third-party WSGI server, every task runs in-process."""
        self._is_enabled = True

    def run_or_offload[Result](self, task: Task[Result], body: bytes) -> Result:
        """Run `task(body)` in the worker or in the calling thread, depending on its size and on which one is idle.

        `task` must be picklable. It must also be idempotent, because it is run again if the worker dies.
        """
        task = partial(_check_and_run, task)
        if len(body) < MIN_OFFLOAD_BYTES or not self._is_enabled:
            return task(body)
        if len(body) > MAX_IN_PROCESS_BYTES:
            return self._wait_for_worker(task, body)
        with try_acquire(self._worker_lock) as is_worker_idle, suppress(WorkerExitedError):
            if is_worker_idle and self._worker:
                return self._run_in_worker(task, body)
        with try_acquire(self._local_task_lock) as is_only_task:
            if not is_only_task and not self._worker and (os.process_cpu_count() or 1) > 1:
                threading.Thread(target=self._start_worker, args=[task], daemon=True).start()
            return task(body)

    def _wait_for_worker[Result](self, task: Task[Result], body: bytes) -> Result:
        """Run `task` in the worker when it is idle. Raise `OverloadedError` if too many tasks wait, or if it dies."""
        with try_acquire(self._worker_only_slots) as has_slot, suppress(WorkerExitedError):
            if has_slot:
                with self._worker_lock:
                    return self._run_in_worker(task, body)
        raise OverloadedError(
            f"The tracker has no capacity free for a body of over {MAX_IN_PROCESS_BYTES // 2**20} MiB. "
            "Retry, or send smaller batches."
        )

    def _start_worker(self, task: Task[object]) -> None:
        """Start the worker and let it import `task`, so that no batch waits for either."""
        with self._worker_lock, suppress(WorkerExitedError):
            self._run_in_worker(partial(_finish_startup, task), b"")

    def _run_in_worker[Result](self, task: Task[Result], body: bytes) -> Result:
        """Run `task` in the worker, and start that if it is not running. The caller holds `_worker_lock`."""
        if not self._worker:
            self._worker = WorkerProcess()
            threading.Thread(target=self._stop_when_idle, args=[self._worker], daemon=True).start()
        try:
            return self._worker.run_task(task, body)
        except WorkerExitedError:
            self._worker = None
            raise
        finally:
            self._last_used_s = time.monotonic()

    def _stop_when_idle(self, worker: WorkerProcess) -> None:
        """Close `worker` after the idle timeout, or after it has been replaced."""
        while True:
            with self._worker_lock:
                remaining_s = self._last_used_s + IDLE_TIMEOUT_S - time.monotonic()
                if self._worker is not worker:
                    break
                if remaining_s <= 0:
                    self._worker = None
                    break
            time.sleep(remaining_s)
        worker.close()


def _check_and_run[Result](task: Task[Result], body: bytes) -> Result:
    """The check is part of the task, because it holds the GIL for up to 100 ms."""
    check_container_count(body)
    return task(body)


def _finish_startup(_imported_task: Task[object], _body: bytes) -> None:
    """Run in the worker, which has imported the modules of `_imported_task` in order to unpickle it."""
    tune_garbage_collector()


ingest_pool = IngestProcessPool()
