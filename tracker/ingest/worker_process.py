"""A child process that runs ingest tasks, one at a time.

`ProcessPoolExecutor` would pickle each body, which holds the GIL for as long as a copy of it takes, and delays holds.
"""

import multiprocessing
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

import django
from django.db import close_old_connections

from tracker.common.child_process import tune_garbage_collector


class WorkerExitedError(Exception):
    """The worker process exited before it had returned a result."""


class WorkerProcess:
    """The parent's handle of a worker. The worker exits when this is closed, or when the parent exits."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(target=_serve_tasks, args=[child_connection], daemon=True)
        with child_connection:
            self._process.start()

    def run_task[Result](self, task: Callable[[bytes], Result], body: bytes) -> Result:
        """Return the result of `task(body)`, or raise its exception. All three must be picklable."""
        try:
            self._connection.send(task)
            self._connection.send_bytes(body)
            outcome: Result | Exception = self._connection.recv()
        except (EOFError, OSError) as error:
            raise WorkerExitedError from error
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def close(self) -> None:
        self._connection.close()
        self._process.join()


def _serve_tasks(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C also reaches the web process, whose exit ends this one
    tune_garbage_collector()
    django.setup()
    with suppress(EOFError, ConnectionError):
        while True:
            connection.send(_run_task(connection.recv(), connection.recv_bytes()))


def _run_task(task: Callable[[bytes], object], body: bytes) -> object:
    """Return the result of `task`, or its exception."""
    try:
        return task(body)
    except Exception as error:
        error.add_note(f"In the ingest worker process:\n{traceback.format_exc()}")  # pickling drops the traceback
        return error.with_traceback(None)
    finally:
        close_old_connections()  # as Django does after a request, so that a failed connection is not reused
