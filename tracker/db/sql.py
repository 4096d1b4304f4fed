"""Raw SQL on the current thread's connection."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections
from django.db.backends.base.base import BaseDatabaseWrapper

type Row = Sequence[Any]
type Columns = tuple[str, ...]
type Fragment = tuple[str, list[object]]  # SQL with its parameters
type GetRows = Callable[[], list[tuple[Any, ...]]]


def get_connection() -> BaseDatabaseWrapper:
    """Return this thread's connection. `django.db.connection` repeats the lookup on every attribute access."""
    return connections[DEFAULT_DB_ALIAS]


def get_driver_connection(connection: BaseDatabaseWrapper) -> Any:
    """Return the sqlite3 or psycopg connection of `connection`, and open it if it is closed."""
    if connection.connection is None:
        connection.ensure_connection()
    return connection.connection


def run_query(statement: str, params: Sequence[Any] | Mapping[str, Any] = ()) -> list[tuple[Any, ...]]:
    """Execute `statement` and return its rows, or an empty list if it has no result set."""
    connection = get_connection()
    with connection.wrap_database_errors:
        if connection.vendor == "sqlite" and not connection.queries_logged:
            # Django's cursor takes longer than an index lookup does.
            placeholders = {name: f":{name}" for name in params} if isinstance(params, dict) else ("?",) * len(params)
            cursor = get_driver_connection(connection).execute(statement % placeholders, params)
        else:
            cursor = connection.cursor()
            cursor.execute(statement, params)
            # psycopg has no result set after a write. `description` also shows that, but is slower than `rownumber`.
            if connection.vendor == "postgresql" and cursor.rownumber is None:
                return []
        rows: list[tuple[Any, ...]] = cursor.fetchall()
        return rows


def run_prepared_query(statement: str, params: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
    """Like `run_query`, but PostgreSQL plans the statement once. Planning a lookup takes longer than running it.

    A plan that was made while a table was small keeps scanning that table as it grows. So prepare a statement on a
    growing table only inside `transactions.lock_row`, which disables sequential scans.
    """
    return queue_query(statement, params)()


def run_recurring_query(statement: str, params: Mapping[str, Any]) -> list[tuple[Any, ...]]:
    """Like `run_query`, but PostgreSQL reuses the plan when the statement recurs with the same `params`.

    The plan is specific to those values, and is replaced when autovacuum next analyzes one of its tables.
    """
    connection: Any = get_connection()
    if connection.vendor == "postgresql":
        return run_prepared_query(connection.inline_params(statement, params))
    return run_query(statement, params)


def queue_query(statement: str, params: Sequence[Any] = ()) -> GetRows:
    """Like `run_prepared_query`, but return a function that returns the rows.

    In a PostgreSQL transaction, the statement shares the round trip of the next read or of the commit, which also
    raises its errors. Statements always run in the order of the calls.
    """
    connection: Any = get_connection()
    if connection.vendor == "postgresql":
        get_rows: GetRows = connection.queue_query(statement, params)
        return get_rows
    rows = run_query(statement, params)
    return lambda: rows


@lru_cache(maxsize=256)
def quote_columns(columns: Columns) -> str:
    return ", ".join(f'"{column}"' for column in columns)


def repeat_placeholder(count: int, placeholder: str = "%s") -> str:
    return ", ".join([placeholder] * count)
