"""Removes deleted data from SQLite's files.

`secure_delete` zeroes a deleted row, but the write-ahead log keeps earlier versions of its page. The unused space of a
page can also keep a copy of a row that has moved to another page, and only VACUUM removes that.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from django.db.backends.utils import CursorWrapper

from tracker.db import sql
from tracker.operations.db_maintenance import checkpoint_sqlite

MAX_VACUUM_BYTES = 16 * 2**20  # VACUUM blocks writers, for a fraction of a second at this size
READER_TIMEOUT_MS = 20  # writers wait too, while a truncation waits for the log's readers


def purge_deleted_bytes() -> None:
    """Truncate the log, now or once no reader needs it. Vacuum a small database, and mark a large one as due."""
    if not _can_purge():
        return
    request_log_truncation()
    _get_marker_path("vacuum").touch()
    if Path(sql.get_connection().settings_dict["NAME"]).stat().st_size <= MAX_VACUUM_BYTES:
        vacuum_database()
    else:
        truncate_log_if_requested()


def is_vacuum_due() -> bool:
    """Return whether unused space in the database's file may have a copy of data that was deleted on request."""
    return sql.get_connection().vendor == "sqlite" and _get_marker_path("vacuum").exists()


def vacuum_database() -> None:
    """Rewrite the SQLite database without its unused space. Writers wait meanwhile."""
    checkpoint_sqlite()
    marker_path = _get_marker_path("vacuum")
    marker_path.touch()
    marked_ns = marker_path.stat().st_mtime_ns
    with _open_cursor() as cursor:
        cursor.execute("VACUUM")
    with suppress(FileNotFoundError):
        if marker_path.stat().st_mtime_ns == marked_ns:  # otherwise a deletion may have followed the vacuum
            marker_path.unlink()
    request_log_truncation()
    truncate_log_if_requested()


def request_log_truncation() -> None:
    """Call this after the deletion has committed. The request is a file, so it outlives this process."""
    if _can_purge():
        _get_marker_path("truncate").touch()


def truncate_log_if_requested() -> None:
    if not _can_purge():
        return
    try:
        _get_marker_path("truncate").unlink()
    except FileNotFoundError:
        return
    is_busy = True
    try:
        checkpoint_sqlite()  # copies most pages without blocking writers
        with _open_cursor() as cursor:
            cursor.execute(f"PRAGMA busy_timeout = {READER_TIMEOUT_MS}")
            is_busy, *_ = cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    finally:
        if is_busy:
            request_log_truncation()


def _can_purge() -> bool:
    connection = sql.get_connection()
    return connection.vendor == "sqlite" and not connection.in_atomic_block


def _get_marker_path(operation: str) -> Path:
    return Path(f"{sql.get_connection().settings_dict['NAME']}-{operation}")


@contextmanager
def _open_cursor() -> Iterator[CursorWrapper]:
    with closing(sql.get_connection().copy()) as connection, connection.cursor() as cursor:
        yield cursor
