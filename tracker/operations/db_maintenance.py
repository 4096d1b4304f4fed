"""Maintenance jobs for SQLite and PostgreSQL."""

import sqlite3
from contextlib import closing

from tracker.budgets.models import Hold
from tracker.db import sql
from tracker.db.transactions import write_transaction
from tracker.runs.models import RunChange, SearchQueueEntry
from tracker.usage.models import UsageDelta

# In earlier versions, a checkpoint can corrupt the database if a concurrent commit resets the WAL.
_MIN_CONCURRENT_CHECKPOINT_VERSION = (3, 51, 3)
_CHECKPOINT_SQL = "PRAGMA wal_checkpoint(PASSIVE)"
_QUEUE_TABLES = ", ".join(model._meta.db_table for model in (UsageDelta, RunChange, SearchQueueEntry, Hold))


def checkpoint_sqlite() -> None:
    """Checkpoint the WAL, which a writer would otherwise do while it holds the write lock."""
    connection = sql.get_connection()
    if connection.vendor != "sqlite":
        return
    if sqlite3.sqlite_version_info >= _MIN_CONCURRENT_CHECKPOINT_VERSION:
        sql.run_query(_CHECKPOINT_SQL)
        return
    # A connection cannot checkpoint inside its own transaction, so one excludes the writers and another checkpoints.
    with closing(connection.copy()) as checkpointer, checkpointer.cursor() as cursor, write_transaction():
        cursor.execute(_CHECKPOINT_SQL)


def vacuum_queue_tables() -> None:
    """Vacuum the tables whose rows exist for seconds. Autovacuum would leave dead rows in them for a minute."""
    if sql.get_connection().vendor == "postgresql":
        # Truncation would wait for every reader.
        sql.run_query(f"VACUUM (SKIP_LOCKED, TRUNCATE false) {_QUEUE_TABLES}")
