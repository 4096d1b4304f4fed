"""Setup that the tracker's child processes share. This module does not import Django."""

import gc
import multiprocessing
import os
import threading


def exit_with_parent() -> None:
    """Exit this process when its parent exits. After a `kill -9` of the parent, an orphan would keep the port open."""
    threading.Thread(target=_wait_for_parent_then_exit, daemon=True).start()


def tune_garbage_collector() -> None:
    """Collect less often, because a batch allocates tens of thousands of short-lived objects with few cycles."""
    gc.freeze()
    gc.set_threshold(50_000)


def _wait_for_parent_then_exit() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
