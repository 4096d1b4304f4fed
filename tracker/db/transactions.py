"""Write transactions, row locks and read snapshots.

Every commit is durable. A SQLite connection runs with `synchronous=FULL`, so a plain ORM write syncs the write-ahead
log as it commits. `write_transaction` gives the same guarantee, but syncs after it has released the write lock.
"""

import fcntl
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import wraps
from typing import Any, Literal

from django.db import OperationalError, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.db.models import Model
from django.dispatch import receiver

from tracker.db import postgres, sqlite
from tracker.db.sql import Columns, Row, get_connection, get_driver_connection

WRITE_LOCK_TIMEOUT_S = 8  # less than the 10 s timeout of OpenTelemetry exporters

_sqlite_write_lock = threading.Lock()
# The results of `cache_per_snapshot`, or None outside a read snapshot.
_snapshot_results: ContextVar[dict[Hashable, Any] | None] = ContextVar("snapshot_results", default=None)
_are_queued_writes_refused = ContextVar("are_queued_writes_refused", default=False)


class WriteLockTimeout(OperationalError):
    """SQLite's write lock was not acquired within `WRITE_LOCK_TIMEOUT_S`. It is safe to retry."""


class WriteRefusedError(Exception):
    """A write that could wait for other writers was attempted inside `refuse_queued_writes`."""


@contextmanager
def write_transaction(*, is_urgent: bool = False) -> Iterator[None]:
    """Run the block in a transaction that is on disk when the block ends.

    On SQLite it excludes every other writer, so keep reads and slow work outside. With `is_urgent`, it waits only for
    the transaction in progress, and not for those that are queued.
    """
    if not is_urgent and _are_queued_writes_refused.get():
        raise WriteRefusedError
    connection = get_connection()
    if connection.vendor != "sqlite" or connection.in_atomic_block:
        with transaction.atomic():
            yield
        return

    # Commit without a sync, and sync afterwards, so that the next writer does not wait for the disk.
    path = connection.settings_dict["NAME"]
    queue = nullcontext() if is_urgent else _enter_sqlite_queue(path)
    _set_synchronous(connection, "NORMAL")
    try:
        with queue, _lock_file(f"{path}-lock"), transaction.atomic():
            yield
    finally:
        _set_synchronous(connection, "FULL")
    _sync_write_ahead_log(f"{path}-wal")


def refuse_queued_writes() -> AbstractContextManager[object]:
    """Make a `write_transaction` that is not urgent raise `WriteRefusedError`, in a thread that must not block."""
    return _are_queued_writes_refused.set(True)


def lock_row(model: type[Model], columns: Columns, row_id: int) -> AbstractContextManager[Row]:
    """Lock one row until the current write transaction ends, and yield its `columns`.

    On PostgreSQL this also disables sequential scans, which prepared statements require: see `sql.run_prepared_query`.
    """
    backend = sqlite if get_connection().vendor == "sqlite" else postgres
    context: AbstractContextManager[Row] = backend.lock_row(model, columns, row_id)
    return context


@contextmanager
def read_snapshot() -> Iterator[None]:
    """Run the block's reads on one consistent snapshot, without blocking any writer. It may be nested."""
    connection = get_connection()
    if connection.in_atomic_block or _snapshot_results.get() is not None:
        yield
        return
    with connection.cursor() as cursor, _snapshot_results.set({}):
        # On SQLite, `atomic()` would take the write lock.
        cursor.execute("BEGIN" if connection.vendor == "sqlite" else "BEGIN ISOLATION LEVEL REPEATABLE READ")
        try:
            yield
        finally:
            cursor.execute("ROLLBACK")


def cache_per_snapshot[**P, T](query: Callable[P, T]) -> Callable[P, T]:
    """Call `query` once for the same arguments in a read snapshot. Its result must be immutable."""

    @wraps(query)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        results = _snapshot_results.get()
        if results is None:
            return query(*args, **kwargs)
        key = (query, args, *kwargs.items())
        if key not in results:
            results[key] = query(*args, **kwargs)
        result: T = results[key]
        return result

    return wrapper


@receiver(connection_created)
def _enable_sync_on_commit(connection: BaseDatabaseWrapper, **_: object) -> None:
    if connection.vendor == "sqlite":
        _set_synchronous(connection, "FULL")


def _set_synchronous(connection: BaseDatabaseWrapper, level: Literal["NORMAL", "FULL"]) -> None:
    with connection.wrap_database_errors:
        get_driver_connection(connection).execute(f"PRAGMA synchronous={level}")


@contextmanager
def _enter_sqlite_queue(database_path: str) -> Iterator[None]:
    """Queue behind this process's other threads, and then behind other processes. One writer at a time passes.

    SQLite's own busy handler polls, which can starve a writer for seconds.
    """
    if not _sqlite_write_lock.acquire(timeout=WRITE_LOCK_TIMEOUT_S):
        raise WriteLockTimeout(f"The database is busy: its write lock was not free within {WRITE_LOCK_TIMEOUT_S} s.")
    try:
        with _lock_file(f"{database_path}-queue"):
            yield
    finally:
        _sqlite_write_lock.release()


@contextmanager
def _lock_file(path: str) -> Iterator[None]:
    """Hold an exclusive lock on the file at `path`. It excludes other threads as well as other processes."""
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _sync_write_ahead_log(log_path: str) -> None:
    try:
        with open(log_path, "rb", buffering=0) as log_file:
            getattr(os, "fdatasync", os.fsync)(log_file.fileno())  # macOS has no fdatasync
    except OSError as error:
        raise OperationalError(f"The database's write-ahead log could not be synced to disk: {error}") from error
