"""Orders the calls of this process that wait for other holds, so that only the first for each limit keeps asking."""

import itertools
import threading
from bisect import insort
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from time import monotonic

from runtab.budgets.denial import Delay
from runtab.budgets.io_driver import AsyncCapableOperation, get_running_loop

# A waiter that has not run for this long is passed over: its event loop is blocked or closed.
MAX_INACTIVE_S = 3


class Waiter(AsyncCapableOperation):
    """One call's position in a queue. As an operation, it sleeps for `timeout_s` or until `wake` is called."""

    def __init__(self, sequence_number: int) -> None:
        self.sequence_number = sequence_number
        self.queue: _Queue | None = None
        self.timeout_s = 0.0
        self.active_at = monotonic()
        self._is_woken = False
        self._interrupt_sleep: Callable[[], object] | None = None

    def wake(self) -> None:
        """End the current sleep, or else the next one. Any thread may call this."""
        self._is_woken = True
        if interrupt_sleep := self._interrupt_sleep:
            with suppress(RuntimeError):  # its event loop is closed
                interrupt_sleep()

    def run(self) -> None:
        event = threading.Event()
        self._interrupt_sleep = event.set
        if not self._is_woken:
            event.wait(self.timeout_s)
        self._end_sleep()

    async def run_async(self) -> None:
        import asyncio

        if not (loop := get_running_loop()):
            self.run()
            return
        event = asyncio.Event()
        self._interrupt_sleep = lambda: loop.call_soon_threadsafe(event.set)
        if not self._is_woken:
            with suppress(TimeoutError):
                await asyncio.wait_for(event.wait(), self.timeout_s)
        self._end_sleep()

    def _end_sleep(self) -> None:
        self._interrupt_sleep = None
        self._is_woken = False
        self.active_at = monotonic()


@dataclass
class _Queue:
    delay: Delay  # the latest reason to wait
    waiters: list[Waiter] = field(default_factory=list)  # by sequence number
    advanced_at: float = 0  # when a waiter last got its holds


class WaitQueues:
    """A queue for each limit that calls are waiting for, under the `queue_key` of their delay."""

    def __init__(self) -> None:
        self._queues: dict[Hashable, _Queue] = {}
        self._sequence_numbers = itertools.count()
        self._lock = threading.RLock()  # the garbage collector can end a step on a thread that holds the lock

    def __bool__(self) -> bool:
        return bool(self._queues)

    def create_waiter(self) -> Waiter:
        return Waiter(next(self._sequence_numbers))

    def find_earlier_delay(self, waiter: Waiter, keys: Iterable[Hashable]) -> Delay | None:
        """Return the delay of a queue among `keys` in which an active waiter precedes `waiter`, if there is one."""
        if not self._queues:
            return None
        active_since = monotonic() - MAX_INACTIVE_S
        with self._lock:
            for queue in filter(None, map(self._queues.get, keys)):
                for other in queue.waiters:
                    if other.sequence_number >= waiter.sequence_number:
                        break
                    if other.active_at > active_since:
                        return queue.delay
        return None

    def add_waiter(self, waiter: Waiter, delay: Delay) -> None:
        """Put `waiter` in the queue of `delay`, and take it out of any other."""
        with self._lock:
            if waiter.queue is None or waiter.queue.delay.queue_key != delay.queue_key:
                self.remove_waiter(waiter)
                waiter.queue = self._queues.setdefault(delay.queue_key, _Queue(delay))
                insort(waiter.queue.waiters, waiter, key=attrgetter("sequence_number"))
            waiter.queue.delay = delay

    def remove_waiter(self, waiter: Waiter, is_admitted: bool = False) -> None:
        """Take `waiter` out of its queue, if it is in one, and let the next waiter try."""
        with self._lock:
            if (queue := waiter.queue) is None:
                return
            waiter.queue = None
            queue.waiters.remove(waiter)
            if is_admitted:
                queue.advanced_at = monotonic()
            if queue.waiters:
                queue.waiters[0].wake()
            else:
                self._queues.pop(queue.delay.queue_key, None)

    def wake_first_waiters(self, keys: Iterable[Hashable]) -> None:
        """Let the first waiter of each queue among `keys` try again, because a hold has ended."""
        for queue in filter(None, map(self._queues.get, keys)):
            for waiter in queue.waiters[:1]:
                waiter.wake()
