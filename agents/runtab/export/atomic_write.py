"""Writes files that only their owner can read."""

import os
from contextlib import suppress

TEMPORARY_SUFFIX = ".part"


def open_owner_only(path: str, flags: int) -> int:
    """An `opener` for `open` that creates the file with mode 0600."""
    return os.open(path, flags, 0o600)


def write_atomically(path: str, data: bytes) -> None:
    """Write `data` to `path` so that no reader sees a partial file, even with several processes writing."""
    temporary_path = f"{path}.{os.getpid()}{TEMPORARY_SUFFIX}"
    try:
        with open(temporary_path, "wb", opener=open_owner_only) as file:
            file.write(data)
        os.replace(temporary_path, path)
    except OSError:
        with suppress(FileNotFoundError):
            os.remove(temporary_path)
        raise
