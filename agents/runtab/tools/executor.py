"""Runs the tool calls of one reply concurrently, enforces their timeouts, and returns the outcomes in request order."""

import asyncio
import concurrent.futures
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import copy_context
from typing import Self

from runtab.client import get_client
from runtab.errors import BudgetExceeded
from runtab.tools.invocation import Invocation, run_in_thread
from runtab.tools.result import Outcome

type _ThreadFuture = concurrent.futures.Future[Outcome]
type _OutcomeFuture = _ThreadFuture | asyncio.Task[Outcome]

MIN_WAIT_S = 0.005
MAX_WAIT_S = 3600
CLEANUP_TIMEOUT_S = 1  # how long a cancelled task has to run its `finally` blocks


def run_invocations(invocations: Sequence[Invocation], max_parallel: int) -> list[Outcome]:
    """Run `invocations`, at most `max_parallel` at a time, each on its own thread unless it can run inline."""
    is_serial = max_parallel == 1 or len(invocations) == 1

    def start_invocation(invocation: Invocation) -> _ThreadFuture:
        # Prefer the caller's thread, because database connections and transactions are bound to it.
        if is_serial and not invocation.timeout_s and not _has_running_loop():
            future: _ThreadFuture = concurrent.futures.Future()
            future.set_result(copy_context().run(invocation.run))
            return future
        return run_in_thread(invocation.run)

    with _Scheduler(invocations, max_parallel, start_invocation) as scheduler:
        while scheduler.poll_invocations():
            concurrent.futures.wait(scheduler.running, scheduler.wait_timeout_s, concurrent.futures.FIRST_COMPLETED)
    return scheduler.get_outcomes()


async def run_invocations_async(invocations: Sequence[Invocation], max_parallel: int) -> list[Outcome]:
    """Run `invocations` as tasks on the current event loop, at most `max_parallel` at a time."""
    tasks: list[asyncio.Task[Outcome]] = []

    def start_invocation(invocation: Invocation) -> asyncio.Task[Outcome]:
        task = asyncio.create_task(invocation.run_async())
        tasks.append(task)
        return task

    # An invalid call is checked against the policy on the event loop's thread, which must not block to fetch it.
    await get_client().budgets.refresh_policy_async()
    try:
        with _Scheduler(invocations, max_parallel, start_invocation) as scheduler:
            while scheduler.poll_invocations():
                await asyncio.wait(
                    scheduler.running, timeout=scheduler.wait_timeout_s, return_when=asyncio.FIRST_COMPLETED
                )
    finally:
        if unfinished_tasks := [task for task in tasks if not task.done()]:
            await asyncio.wait(unfinished_tasks, timeout=CLEANUP_TIMEOUT_S)
    return scheduler.get_outcomes()


class _Scheduler[F: _OutcomeFuture]:
    """Starts invocations and collects their outcomes. The caller waits on `running` between polls.

    After a `BudgetExceeded`, no further call starts. Running calls finish, because interrupting them could leave
    partial side effects. Any other exception that leaves the `with` block cancels them.
    """

    def __init__(
        self, invocations: Sequence[Invocation], max_parallel: int, start_invocation: Callable[[Invocation], F]
    ) -> None:
        self._invocations = invocations
        self._max_parallel = max_parallel
        self._start_invocation = start_invocation
        self._pending = deque(invocations)
        self._outcomes: dict[Invocation, Outcome] = {}
        self._budget_error: BudgetExceeded | None = None
        self.running: dict[F, Invocation] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if error:
            for future, invocation in self.running.items():
                invocation.cancel(error)
                _discard_future(future)

    @property
    def wait_timeout_s(self) -> float:
        """The time until the next timeout, clamped to `MIN_WAIT_S` and `MAX_WAIT_S`."""
        remaining_s = min(invocation.state.remaining_s for invocation in self.running.values())
        return max(MIN_WAIT_S, min(MAX_WAIT_S, remaining_s))

    def poll_invocations(self) -> bool:
        """Collect finished and timed-out calls, then start pending ones. Return whether any call is running."""
        for future, invocation in list(self.running.items()):
            if future.done():
                del self.running[future]
                self._store_outcome(invocation, future.result)
            elif invocation.state.remaining_s <= 0:
                del self.running[future]
                self._store_outcome(invocation, invocation.handle_timeout)
                _discard_future(future)
        while self._pending and not self._budget_error and len(self.running) < self._max_parallel:
            invocation = self._pending.popleft()
            self._store_outcome(invocation, invocation.prepare_call)
            if invocation not in self._outcomes and not self._budget_error:
                self.running[self._start_invocation(invocation)] = invocation
        return bool(self.running)

    def get_outcomes(self) -> list[Outcome]:
        """Return the outcomes in request order, or raise the first `BudgetExceeded`."""
        if self._budget_error:
            raise self._budget_error
        return [self._outcomes[invocation] for invocation in self._invocations]

    def _store_outcome(self, invocation: Invocation, get_outcome: Callable[[], Outcome | None]) -> None:
        """Store the outcome that `get_outcome` returns, or the `BudgetExceeded` that it raises."""
        try:
            if outcome := get_outcome():
                self._outcomes[invocation] = outcome
        except BudgetExceeded as error:
            self._budget_error = self._budget_error or error


def _discard_future(future: _OutcomeFuture) -> None:
    """Cancel `future` and retrieve its eventual exception, which asyncio would otherwise log."""
    future.cancel()
    future.add_done_callback(lambda finished: finished.cancelled() or finished.exception())


def _has_running_loop() -> bool:
    with suppress(RuntimeError):
        return bool(asyncio.get_running_loop())
    return False
