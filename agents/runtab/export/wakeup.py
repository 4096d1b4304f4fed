"""A wakeup signal that is safe to send from any code."""

import threading


class WakeupEvent:
    """An auto-reset event for one waiting thread.

    Unlike `threading.Event.set`, `set` cannot deadlock when it is called from a finalizer or a signal handler.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()  # locked while the event is not set
        self._lock.acquire()

    def set(self) -> None:
        try:
            self._lock.release()
        except RuntimeError:  # already set
            return

    def wait(self, timeout_s: float) -> bool:
        """Wait until the event is set, and reset it. Return False if `timeout_s` passed first."""
        return self._lock.acquire(timeout=max(0, timeout_s))
