"""The file through which the processes of one machine share the balance of a limit in code."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import orjson

from runtab.file_lock import lock_file

_AFTER_CHILDREN_EXIT = -1  # multiprocessing runs a finalizer of negative priority after it has joined the children


def create_limit_file(owner: object) -> str:
    """Create an empty file and return its path. It is deleted when `owner` is collected, or this process exits."""
    import tempfile
    from multiprocessing.util import Finalize

    descriptor, path = tempfile.mkstemp(prefix="runtab-limit-")
    os.close(descriptor)
    Finalize(owner, _delete_file, (path,), exitpriority=_AFTER_CHILDREN_EXIT)
    return path


@contextmanager
def open_locked(path: str) -> Iterator[BinaryIO]:
    """Open and lock the file. It is created again if a child has outlived the process that owned it."""
    flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)
    with open(os.open(path, flags, 0o600), "r+b", buffering=0) as file:
        lock_file(file.fileno(), wait=True)
        yield file


def read_state(file: BinaryIO) -> Any:
    """Return the value that `write_state` last stored, or None."""
    first_line = file.read().partition(b"\n")[0]
    return orjson.loads(first_line) if first_line else None


def write_state(file: BinaryIO, state: object) -> None:
    """Overwrite the first line in one system call, so that a killed process leaves no partial state."""
    file.seek(0)
    file.write(orjson.dumps(state, list, orjson.OPT_APPEND_NEWLINE))


def is_process_alive(process_id: int) -> bool:
    if os.name == "nt":  # where signal 0 is Ctrl-C
        return True
    try:
        os.kill(process_id, 0)
    except OSError:
        return False
    return True


def _delete_file(path: str) -> None:
    with suppress(OSError):
        os.remove(path)
