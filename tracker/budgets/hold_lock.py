"""The lock under which holds are granted. It excludes other grants, but on PostgreSQL not ingest.

A grant reads one snapshot, and the ledger replaces a hold with its spend in one transaction. So a grant counts each
call exactly once, as held or as spent. A grant that overlaps a policy change takes effect as if it came first.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from django.db import Error

from tracker.db import postgres, sql
from tracker.db.short_transactions import request_short_transactions
from tracker.db.transactions import write_transaction

_GRANT_LOCK_KEY_SQL = f"{postgres.LockClass.HOLD_GRANTS:d}, %s::integer"
_SETTINGS_SQL = f"set_config('plan_cache_mode', 'force_generic_plan', true), {postgres.LOCK_SETTINGS_SQL}"


@contextmanager
def lock_holds(project_id: int, *, has_one_statement: bool = False) -> Iterator[None]:
    """Run the block in a write transaction in which nothing else creates a hold of the project.

    On PostgreSQL the lock is only queued, so that it shares a round trip with the block's first read or its commit.
    A block that `has_one_statement` reads one snapshot at READ COMMITTED, which is faster to begin.

    The block must not lock the project, or change an existing hold. To do either, enter it inside `lock_project`.
    """
    connection = sql.get_connection()
    is_postgres = connection.vendor == "postgresql"
    uses_session_lock = is_postgres and not (has_one_statement or connection.in_atomic_block)
    request_short_transactions()
    try:
        with write_transaction(is_urgent=True), postgres.allow_prepared_statements():
            if uses_session_lock:
                _queue_lock_then_snapshot(project_id)
            elif is_postgres:
                settings_sql = _SETTINGS_SQL if has_one_statement else postgres.LOCK_SETTINGS_SQL
                sql.queue_query(f"SELECT pg_advisory_xact_lock({_GRANT_LOCK_KEY_SQL}), {settings_sql}", [project_id])
            yield
    except Error:
        if uses_session_lock:
            connection.close()  # or the session could keep its lock
        raise


@contextmanager
def lock_hold_updates(project_id: int) -> Iterator[None]:
    """Run the block in a write transaction in which nothing else renews or releases a hold of the project.

    Both skip locked rows, so without this a release could skip a hold that is being renewed. Take this lock last.
    """
    lock_sql = f"pg_advisory_xact_lock({postgres.LockClass.HOLD_UPDATES:d}, %s::integer)"
    is_sqlite = sql.get_connection().vendor == "sqlite"
    lock = nullcontext() if is_sqlite else postgres.acquire_lock(lock_sql, [project_id])
    with write_transaction(is_urgent=True), lock:
        yield


def _queue_lock_then_snapshot(project_id: int) -> None:
    """A snapshot starts with its transaction's first statement, so that statement must not be the one that waits.

    The session therefore acquires the lock first, and then passes it to a new transaction.
    """
    sql.queue_query(f"SELECT pg_advisory_lock({_GRANT_LOCK_KEY_SQL})", [project_id])
    sql.queue_query("COMMIT")
    sql.queue_query("BEGIN ISOLATION LEVEL REPEATABLE READ")
    sql.queue_query(
        f"SELECT pg_advisory_xact_lock({_GRANT_LOCK_KEY_SQL}), pg_advisory_unlock({_GRANT_LOCK_KEY_SQL}), "
        f"{_SETTINGS_SQL}",
        [project_id, project_id],
    )
