"""Locks between the threads of one process."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def try_acquire(lock: threading.Lock | threading.Semaphore) -> Iterator[bool]:
    """Hold `lock` during the block if it is free, and yield whether it was."""
    is_acquired = lock.acquire(blocking=False)
    try:
        yield is_acquired
    finally:
        if is_acquired:
            lock.release()
