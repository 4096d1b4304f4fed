"""Sends or spools the recorded steps when the process exits: normally, by `os._exit`, or by SIGTERM."""

import atexit
import os
import signal
import sys
import threading
from typing import NoReturn

from runtab.client import EXIT_TIMEOUT_S, get_client
from runtab.integrations.base import Integration

SIGNAL_FLUSH_TIMEOUT_S = 5  # Docker sends SIGKILL 10 s after SIGTERM
LOCK_POLL_INTERVAL_S = 0.5


class AtexitIntegration(Integration):
    name = "atexit"
    requires_tracker = True

    def install(self) -> None:
        atexit.register(self._on_exit)

    def _on_exit(self) -> None:
        if self.is_enabled:
            get_client().shutdown()


class OsExitIntegration(Integration):
    """The workers of multiprocessing, Celery and RQ exit through `os._exit`, which runs no atexit hook."""

    name = "os_exit"
    requires_tracker = True

    def install(self) -> None:
        original_exit = os._exit

        def _exit(status: int) -> NoReturn:
            try:
                if self.is_enabled:
                    get_client().shutdown(SIGNAL_FLUSH_TIMEOUT_S if status else EXIT_TIMEOUT_S)
            finally:
                original_exit(status)

        # Pickle finds a function by these two attributes.
        _exit.__module__ = "os"
        _exit.__qualname__ = "_exit"
        os._exit = _exit


class SigtermIntegration(Integration):
    """Handles SIGTERM unless the host does. A host with its own handler exits in one of the other two ways."""

    name = "sigterm"
    requires_tracker = True

    def __init__(self) -> None:
        super().__init__()
        self._fork_state = threading.local()

    def enable(self) -> None:
        is_available = signal.getsignal(signal.SIGTERM) in (signal.SIG_DFL, self._on_sigterm)
        if is_available and threading.current_thread() is threading.main_thread():
            super().enable()

    def install(self) -> None:
        signal.signal(signal.SIGTERM, self._on_sigterm)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._block_sigterm, after_in_parent=self._unblock_sigterm, after_in_child=self._unblock_sigterm
            )
        if sys.platform == "linux":
            _make_lock_wait_interruptible()

    def _on_sigterm(self, signal_number: int, frame: object) -> None:
        if signal.getsignal(signal_number) != self._on_sigterm:  # a later handler chained to this one, and decides
            return
        signal.signal(signal_number, signal.SIG_DFL)
        gevent = sys.modules.get("gevent")
        if gevent and isinstance(gevent.getcurrent(), gevent.hub.Hub):  # the event loop's own greenlet cannot wait
            gevent.spawn(self._shut_down_and_terminate, signal_number)
        else:
            self._shut_down_and_terminate(signal_number)

    def _shut_down_and_terminate(self, signal_number: int) -> None:
        try:
            if self.is_enabled:
                get_client().shutdown(SIGNAL_FLUSH_TIMEOUT_S)
        finally:
            signal.raise_signal(signal_number)

    def _block_sigterm(self) -> None:
        """Python discards a handled signal that reaches a child just after the fork, so the child would survive it."""
        self._fork_state.signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def _unblock_sigterm(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._fork_state.signal_mask)


def _make_lock_wait_interruptible() -> None:
    """Make `with multiprocessing.Lock()` poll, so that a pending signal handler gets to run.

    On Linux, a semaphore wait can miss a signal, whose handler then runs only when the wait ends. `Pool.terminate`
    holds the lock that its idle workers wait for, so it would wait for such a worker forever.
    """
    from multiprocessing.synchronize import Lock, SemLock

    def __enter__(self: SemLock) -> bool:
        while not self.acquire(timeout=LOCK_POLL_INTERVAL_S):
            pass
        return True

    Lock.__enter__ = __enter__  # type: ignore[method-assign]
