"""Tracks the streams that have holds. A stream ends only when its caller reads it, so the caller never waits for it."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import ref

from runtab.budgets.io_driver import get_running_loop
from runtab.step_data import Scope, StepData

if TYPE_CHECKING:
    from asyncio import Task

type ReaderCheck = Callable[[int, bool], bool]  # takes a thread's id, and whether it is in the stream's run

# The streams of the current task, and those that its parent had open when it was created.
_context_stream_ids: ContextVar[tuple[str, ...]] = ContextVar("runtab_stream_ids", default=())


class PoolJob:
    """A function that is submitted to a thread pool. Use it as a context manager on the thread that runs it."""

    __slots__ = ("is_done", "submitter")

    def __init__(self, submitter: threading.Thread) -> None:
        self.submitter = submitter
        self.is_done = False

    def __enter__(self) -> None:
        _thread_state.pool_job = self

    def __exit__(self, *_: object) -> None:
        self.is_done = True
        _thread_state.pool_job = None


class _ThreadState(threading.local):
    pool_job: PoolJob | None = None


_thread_state = _ThreadState()


@dataclass(slots=True)
class _StreamHold:
    step: StepData
    thread: threading.Thread  # that opened the stream
    pool_job: PoolJob | None
    task_ref: ref[Task[object]] | None
    expire: Callable[[], None]
    may_be_read_by: ReaderCheck

    def is_read_by(self, task: Task[object] | None, scope: Scope) -> bool:
        """Return whether the current thread, in `task` and `scope`, is the one that may read this stream."""
        if self.step.id in _context_stream_ids.get():
            return True
        thread = threading.current_thread()
        if self.thread is not thread:
            return self._is_transferred_to(thread, scope)
        owner = self.task_ref() if self.task_ref else None
        if self.task_ref and (owner is None or owner.done()):  # a task opened it for another, as under `gather`
            return self.step.scope.trace_id == scope.trace_id
        return owner is task

    def _is_transferred_to(self, thread: threading.Thread, scope: Scope) -> bool:
        """Return whether `thread` may be reading this stream, or receive it from a job or a thread that has ended."""
        is_same_run = self.step.scope.trace_id == scope.trace_id
        if self.may_be_read_by(thread.ident or 0, is_same_run):
            return True
        if self.pool_job:
            return self.pool_job.is_done and (is_same_run or self.pool_job.submitter is thread)
        return is_same_run and self.thread not in threading.enumerate()  # `is_alive` can raise for a greenlet


class StreamHolds:
    def __init__(self) -> None:
        self._holds: dict[str, _StreamHold] = {}  # by step id

    def __bool__(self) -> bool:
        return bool(self._holds)

    def add_stream(self, step: StepData, expire: Callable[[], None], may_be_read_by: ReaderCheck) -> None:
        """Register a stream that the current task has opened. `expire` is called if it outlives its run."""
        task = _get_current_task()
        task_ref = ref(task) if task else None
        self._holds[step.id] = _StreamHold(
            step, threading.current_thread(), _thread_state.pool_job, task_ref, expire, may_be_read_by
        )
        _context_stream_ids.set((*filter(self._holds.__contains__, _context_stream_ids.get()), step.id))

    def remove_stream(self, step: StepData) -> None:
        self._holds.pop(step.id, None)

    def list_own_stream_ids(self, scope: Scope) -> list[str]:
        """Return the step ids of the streams that cannot end while the current task waits."""
        if not self._holds:
            return []
        task = _get_current_task()
        return [step_id for step_id, hold in self._holds.copy().items() if hold.is_read_by(task, scope)]

    def expire_streams(self, scope: Scope) -> None:
        """Expire the holds of the streams that are still open in `scope`, whose run has ended."""
        for hold in self._holds.copy().values():
            if hold.step.scope is scope:
                hold.expire()


def _get_current_task() -> Task[object] | None:
    if loop := get_running_loop():
        import asyncio

        return asyncio.current_task(loop)
    return None
