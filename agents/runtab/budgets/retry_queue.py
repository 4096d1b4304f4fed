"""Retries, on a background thread, the operations that failed because the tracker was unavailable."""

import threading
import time
from collections.abc import Callable, Hashable
from contextvars import Context

from runtab.internal_errors import logger, suppress_internal_errors

RETRY_INTERVAL_S = 0.25
MAX_OPERATIONS = 10_000


class RetryQueue:
    """Runs a thread only while it has operations. An operation returns False if it must be retried."""

    def __init__(self) -> None:
        self._operations: dict[Hashable, Callable[[], bool]] = {}
        self._lock = threading.RLock()
        self._is_running = False

    def add_operation(self, key: Hashable, operation: Callable[[], bool]) -> None:
        """Queue `operation`, in place of any other with `key`. Past MAX_OPERATIONS, the oldest is dropped."""
        with self._lock:
            self._operations[key] = operation
            if len(self._operations) > MAX_OPERATIONS:
                oldest_key = next(iter(self._operations))
                del self._operations[oldest_key]
                logger.warning("runtab has over %d requests to retry, and dropped %s.", MAX_OPERATIONS, oldest_key)
            if not self._is_running:
                Context().run(threading.Thread(target=self._run, name="runtab-retries", daemon=True).start)
                self._is_running = True

    def run_operations(self) -> None:
        """Run the operations in order, until one must be retried. One that raises is logged and dropped."""
        for key, operation in self._operations.copy().items():
            with suppress_internal_errors:
                if not operation():
                    return
            with self._lock:
                self._operations.pop(key, None)

    def _run(self) -> None:
        while True:
            time.sleep(RETRY_INTERVAL_S)
            self.run_operations()
            with self._lock:
                if not self._operations:
                    self._is_running = False
                    return
