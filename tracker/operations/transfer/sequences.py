"""Reads and advances the sequences that generate primary keys."""

from django.db import connection

from tracker.db import sql
from tracker.operations.transfer.format import ModelClass

_POSTGRES_SEQUENCE = "pg_get_serial_sequence(%s, 'id')"


def get_last_id(model: ModelClass) -> int:
    """Return the highest id that the model's sequence has allocated, or 0."""
    if not model._meta.auto_field:
        return 0
    if connection.vendor == "postgresql":
        statement = f"SELECT pg_sequence_last_value({_POSTGRES_SEQUENCE}::regclass)"
    else:
        statement = "SELECT MAX(seq) FROM sqlite_sequence WHERE name = %s"
    return sql.run_query(statement, [model._meta.db_table])[0][0] or 0


def advance_sequence(model: ModelClass, last_id: int) -> None:
    """Make the model's sequence allocate only ids above `last_id`.

    It never moves a sequence backward, because PostgreSQL does not undo `setval` when a transaction rolls back.
    """
    if not model._meta.auto_field or last_id <= get_last_id(model):
        return
    table = model._meta.db_table
    if connection.vendor == "postgresql":
        sql.run_query(f"SELECT setval({_POSTGRES_SEQUENCE}, %s)", [table, last_id])
    else:
        sql.run_query("DELETE FROM sqlite_sequence WHERE name = %s", [table])
        sql.run_query("INSERT INTO sqlite_sequence (name, seq) VALUES (%s, %s)", [table, last_id])
