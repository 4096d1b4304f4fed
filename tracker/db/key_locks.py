"""Locks on keys within a scope, so that PostgreSQL's writers wait only for those that have a key in common.

They are advisory locks, which last until the transaction ends. SQLite's one write lock already includes them all.
"""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from zlib import crc32

from django.db import OperationalError

from tracker.db import postgres
from tracker.db.sql import get_connection, run_query
from tracker.db.transactions import write_transaction

# PostgreSQL's lock table has a fixed size, by default 64 entries for each connection. So a transaction with more keys
# needs one of a few slots, and locks its whole scope if none is free.
MAX_KEYS_WITHOUT_SLOT = 64
SLOT_COUNT = 8


class WriteConflict(OperationalError):
    """A concurrent transaction has changed or locked something that this one has read. It is safe to retry."""


def has_concurrent_writers() -> bool:
    return get_connection().vendor == "postgresql"


@contextmanager
def lock_keys(scope_id: int, keys: Collection[str]) -> Iterator[None]:
    """Run the block's statements in a write transaction that has the lock of each of `keys`, and shares the scope's."""
    with write_transaction(), _acquire_key_locks(scope_id, keys) if has_concurrent_writers() else nullcontext():
        yield


@contextmanager
def lock_scope(scope_id: int) -> Iterator[None]:
    """Run the block in a write transaction during which no other has a key of the scope."""
    with write_transaction(), _acquire_scope_lock(scope_id) if has_concurrent_writers() else nullcontext():
        yield


def add_key_locks(scope_id: int, keys: Collection[str]) -> None:
    """Lock `keys` in the current transaction. Raise `WriteConflict` if one is taken, since waiting could deadlock."""
    if not keys or not has_concurrent_writers():
        return
    statement = "SELECT bool_and(pg_try_advisory_xact_lock(id)) FROM unnest(%s::bigint[]) AS id"
    if run_query(statement, [_build_lock_ids(scope_id, keys)]) != [(True,)]:
        raise WriteConflict(f"Another transaction has locked one of {len(keys)} keys in scope {scope_id}.")


def _acquire_key_locks(scope_id: int, keys: Collection[str]) -> AbstractContextManager[object]:
    if len(keys) > MAX_KEYS_WITHOUT_SLOT and not _try_lock_slot():
        return _acquire_scope_lock(scope_id)
    # Only the scope's id is negative.
    return postgres.queue_lock(
        "COUNT(CASE WHEN id < 0 THEN pg_advisory_xact_lock_shared(id) ELSE pg_advisory_xact_lock(id) END) "
        "FROM unnest(%s::bigint[]) AS id",
        [[-scope_id, *_build_lock_ids(scope_id, keys)]],
    )


def _acquire_scope_lock(scope_id: int) -> AbstractContextManager[object]:
    return postgres.acquire_lock("pg_advisory_xact_lock(%s::bigint)", [-scope_id])


def _build_lock_ids(scope_id: int, keys: Collection[str]) -> list[int]:
    """Return the ids in ascending order. Transactions that all lock in one order cannot deadlock."""
    return sorted({scope_id << 32 | crc32(key.encode()) for key in keys})


def _try_lock_slot() -> bool:
    statement = "SELECT slot FROM generate_series(1, %s) AS slot WHERE pg_try_advisory_xact_lock(%s, slot) LIMIT 1"
    return bool(run_query(statement, [SLOT_COUNT, postgres.LockClass.KEY_SLOTS.value]))
