"""Writes backup and export files. Each is a consistent snapshot, has mode 0600, and appears atomically."""

import gzip
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from django.db import connection
from django.utils import timezone

from tracker.db import sql
from tracker.operations.transfer.exporter import generate_export
from tracker.operations.transfer.format import ProgressCallback


def create_backup(path: Path, on_progress: ProgressCallback) -> Path:
    """Copy the SQLite database, or export the PostgreSQL database, and return the new file's path.

    If `path` is a directory, the file is created in it with a timestamp in its name.
    """
    is_sqlite = connection.vendor == "sqlite"
    if path.is_dir():
        path /= f"runtab-{timezone.now():%Y%m%dT%H%M%SZ}.{'sqlite3' if is_sqlite else 'jsonl.gz'}"
    if is_sqlite:
        with _create_atomically(path) as temporary_path:
            sql.run_query("VACUUM INTO %s", [str(temporary_path)])
    else:
        write_export(path, on_progress)
    return path


def write_export(path: Path, on_progress: ProgressCallback) -> None:
    """Write an export to the new file `path`, gzipped if its name ends in `.gz`."""
    with (
        _create_atomically(path) as temporary_path,
        gzip.open(temporary_path, "wb", compresslevel=1) if path.suffix == ".gz" else temporary_path.open("wb") as file,
    ):
        file.writelines(generate_export(on_progress))


@contextmanager
def _create_atomically(path: Path) -> Iterator[Path]:
    """Yield the path of an empty temporary file, which is synced and renamed to `path` if the block succeeds."""
    if path.exists():
        raise FileExistsError(f"{path} already exists.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no directory {path.parent}.")
    with tempfile.TemporaryDirectory(prefix=".runtab-draft-", dir=path.parent) as temporary_directory:
        temporary_path = Path(temporary_directory).resolve() / path.name
        temporary_path.touch(mode=0o600)
        yield temporary_path
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())
        temporary_path.rename(path)
