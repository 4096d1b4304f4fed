"""The PostgreSQL backend of `bulk`.

Rows are sent by COPY, or as one JSON parameter, so that psycopg does not adapt each value.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from enum import IntEnum
from functools import lru_cache
from typing import Any

import orjson
from django.db.models import Model

from tracker.db.sql import (
    Columns,
    GetRows,
    Row,
    get_connection,
    queue_query,
    quote_columns,
    run_prepared_query,
    run_query,
)

# Up to this many rows, planning a statement costs more than running it, and so do COPY's extra round trips.
MAX_PREPARED_ROWS = 16
MAX_PREPARED_JOIN_ROWS = 4  # for more, the cached plan of a join could scan a whole index
CONFLICT_CLAUSE = ""  # only SQLite has one

# The column types whose Python values binary COPY accepts without adaptation.
_BINARY_COPY_TYPES = frozenset(("bigint", "integer", "smallint", "boolean", "text", "bytea"))

# The settings of a transaction that holds a lock, as two expressions with the effect of `SET LOCAL`. Without the
# timeout, a process that is frozen or unreachable would keep its locks until its connection is closed.
LOCK_SETTINGS_SQL = (
    "set_config('enable_seqscan', 'off', true), set_config('idle_in_transaction_session_timeout', '60s', true)"
)


class LockClass(IntEnum):
    """The first key of each advisory lock that has two."""

    HOLD_GRANTS = 1
    KEY_SLOTS = 2
    HOLD_UPDATES = 3


_is_seqscan_disabled: ContextVar[bool] = ContextVar("is_seqscan_disabled", default=False)


def queue_select_by_keys(
    model: type[Model], columns: Columns, key_columns: Columns, keys: Sequence[Row], condition: str
) -> GetRows:
    """Look up each key. OFFSET 0 prevents a join, which may read the whole table if the statistics are stale."""
    lookup = f"SELECT {quote_columns(columns)} FROM {model._meta.db_table} WHERE {condition} OFFSET 0"
    source = _build_row_source(model, key_columns)
    statement = f"SELECT matched.* FROM ({source}) AS input, LATERAL ({lookup}) AS matched"
    return _execute(statement, keys, MAX_PREPARED_ROWS)


def select_many(table: str, columns: Columns, where: str, params: Sequence[Any]) -> Iterable[tuple[Any, ...]]:
    return run_query(f"SELECT {quote_columns(columns)} FROM {table} WHERE {where}", params)


def select_from_rows(
    model: type[Model], columns: Columns, rows: Sequence[Row], outputs: str, joins: str
) -> list[tuple[Any, ...]]:
    """Each of `joins` is a lookup, so one plan suits any number of rows."""
    statement = f"SELECT {outputs} FROM ({_build_row_source(model, columns)}) AS input {joins}"
    return _execute(statement, rows, max_prepared_rows=len(rows))()


def write_rows(model: type[Model], columns: Columns, prefix: str, rows: Sequence[Row], suffix: str = "") -> None:
    """Execute or queue `prefix rows suffix`."""
    _execute(f"{prefix}{_build_joined_row_source(model, columns, len(rows))}{suffix}", rows, MAX_PREPARED_JOIN_ROWS)


def insert_rows(model: type[Model], columns: Columns, rows: Sequence[Row]) -> None:
    """Insert a few rows with INSERT, and more with COPY."""
    target = f"{model._meta.db_table} ({quote_columns(columns)})"
    column_types = _get_column_types(model, columns)
    is_binary = _BINARY_COPY_TYPES.issuperset(column_types)
    if is_binary and len(rows) <= MAX_PREPARED_ROWS:
        _execute(f"INSERT INTO {target} {_build_row_source(model, columns)}", rows, MAX_PREPARED_ROWS)
        return
    connection = get_connection()
    statement = f"COPY {target} FROM STDIN (FORMAT {'binary' if is_binary else 'text'})"
    with connection.cursor() as cursor, connection.wrap_database_errors, cursor.cursor.copy(statement) as copy:
        if is_binary:
            copy.set_types(column_types)
        for row in rows:
            copy.write_row(row)


def allocate_ids(model: type[Model], count: int) -> Sequence[int]:
    statement = f"SELECT nextval('{model._meta.db_table}_id_seq') FROM generate_series(1, %s::integer)"
    rows = run_prepared_query(statement, [count])
    return [row_id for (row_id,) in rows]


@contextmanager
def lock_row(model: type[Model], columns: Columns, row_id: int) -> Iterator[Row]:
    """Lock and read the row."""
    with queue_row_lock(model, columns, row_id) as get_row:
        yield get_row()


def queue_row_lock(model: type[Model], columns: Columns, row_id: int) -> AbstractContextManager[Callable[[], Row]]:
    """Queue the lock of the row, and yield a function that returns its `columns`."""
    return queue_lock(f"{quote_columns(columns)} FROM {model._meta.db_table} WHERE id = %s FOR NO KEY UPDATE", [row_id])


@contextmanager
def acquire_lock(select_sql: str, params: Sequence[Any]) -> Iterator[Row]:
    """Like `queue_lock`, but wait for the lock, and yield the row."""
    with queue_lock(select_sql, params) as get_row:
        yield get_row()


@contextmanager
def queue_lock(select_sql: str, params: Sequence[Any]) -> Iterator[Callable[[], Row]]:
    """Queue `SELECT select_sql`, which takes a lock, and yield a function that returns its one row.

    The lock is acquired before the next statement runs, in the same round trip. `LOCK_SETTINGS_SQL` then applies until
    the transaction ends, so `_execute` prepares statements inside this block.
    """
    get_rows = queue_query(f"SELECT {LOCK_SETTINGS_SQL}, {select_sql}", params)

    def get_row() -> Row:
        [(_, _, *row)] = get_rows()
        return row

    with allow_prepared_statements():
        yield get_row


def allow_prepared_statements() -> AbstractContextManager[object]:
    """Let this module prepare statements in the block. The caller has disabled sequential scans."""
    return _is_seqscan_disabled.set(True)


def _execute(statement: str, rows: Sequence[Row], max_prepared_rows: int) -> GetRows:
    """Execute or queue `statement`, with `rows` as its JSON parameter."""
    params = [orjson.dumps(rows, default=_convert_for_json).decode()]
    # A cached plan is safe only if it cannot be a sequential scan, chosen while the table was still small.
    if _is_seqscan_disabled.get() and len(rows) <= max_prepared_rows:
        return queue_query(statement, params)
    result_rows = run_query(statement, params)
    return lambda: result_rows


def _convert_for_json(value: Any) -> Any:
    """Convert what orjson cannot serialize: a named tuple to a list, and bytes to a bytea literal."""
    return list(value) if isinstance(value, tuple) else f"\\x{value.hex()}"


def _build_joined_row_source(model: type[Model], columns: Columns, row_count: int) -> str:
    """Return `_build_row_source` with a LIMIT, which removes no row. It tells the planner how few rows to expect."""
    limit = f" LIMIT {row_count}" if row_count <= MAX_PREPARED_JOIN_ROWS else ""
    return _build_row_source(model, columns) + limit


@lru_cache(maxsize=256)
def _build_row_source(model: type[Model], columns: Columns) -> str:
    """Return a SELECT over a JSON parameter, with the column names of a VALUES list."""
    casts = ", ".join(
        f"(element ->> {index})::{column_type} AS column{index + 1}"
        for index, column_type in enumerate(_get_column_types(model, columns))
    )
    return f"SELECT {casts} FROM jsonb_array_elements(%s::jsonb) AS element"


@lru_cache(maxsize=256)
def _get_column_types(model: type[Model], columns: Columns) -> list[str]:
    """Return the SQL type of each column, with text for varchar, because a cast to varchar truncates silently."""
    connection = get_connection()
    types = {field.column: str(field.cast_db_type(connection)) for field in model._meta.concrete_fields}
    return ["text" if types[column].startswith("varchar") else types[column] for column in columns]
