"""The SQLite backend of `bulk`.

Rows are sent in long VALUES lists, because `executemany` releases the GIL once per row.
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, reduce
from operator import iadd
from typing import Any

import orjson
from django.db.models import Model

from tracker.db.sql import (
    Columns,
    GetRows,
    Row,
    get_connection,
    get_driver_connection,
    quote_columns,
    repeat_placeholder,
    run_query,
)

MAX_ROWS_PER_STATEMENT = 128  # a longer statement runs no faster, and each connection has to compile it
# By default, a statement copies each page that it changes, so that it can be undone without its transaction.
CONFLICT_CLAUSE = "OR FAIL"


def queue_select_by_keys(
    model: type[Model], columns: Columns, key_columns: Columns, keys: Sequence[Row], condition: str
) -> GetRows:
    """Look up each key. SQLite never reorders a CROSS JOIN, so the keys are the outer loop."""
    prefix = f"SELECT {quote_columns(columns)} FROM ("
    rows = _execute(prefix, keys, f") AS input CROSS JOIN {model._meta.db_table} WHERE {condition}")
    return lambda: rows


def select_many(table: str, columns: Columns, where: str, params: Sequence[Any]) -> Iterable[tuple[Any, ...]]:
    """Fetch each column as a JSON array, which orjson converts twice as fast as the driver converts rows.

    The subquery has the effect of `planner_hints.filter_in_storage_order`.
    """
    arrays_sql = ", ".join(f'json_group_array("{column}")' for column in columns)
    [arrays] = run_query(f"SELECT {arrays_sql} FROM {table} WHERE id IN (SELECT id FROM {table} WHERE {where})", params)
    return zip(*map(orjson.loads, arrays), strict=True)


def select_from_rows(
    model: type[Model], columns: Columns, rows: Sequence[Row], outputs: str, joins: str
) -> list[tuple[Any, ...]]:
    return _execute(f"SELECT {outputs} FROM (", rows, f") AS input {joins}")


def write_rows(model: type[Model], columns: Columns, prefix: str, rows: Sequence[Row], suffix: str = "") -> None:
    _execute(prefix, rows, suffix)


def insert_rows(model: type[Model], columns: Columns, rows: Sequence[Row]) -> None:
    _execute(f"INSERT {CONFLICT_CLAUSE} INTO {model._meta.db_table} ({quote_columns(columns)}) ", rows, "")


def allocate_ids(model: type[Model], count: int) -> Sequence[int]:
    """Return the ids after the largest one. The caller's write transaction excludes every other writer."""
    [(last_id,)] = run_query(f"SELECT COALESCE(MAX(id), 0) FROM {model._meta.db_table}")
    return range(last_id + 1, last_id + 1 + count)


def lock_row(model: type[Model], columns: Columns, row_id: int) -> AbstractContextManager[Row]:
    """Read the row. The caller's write transaction already locks the whole database."""
    [row] = run_query(f"SELECT {quote_columns(columns)} FROM {model._meta.db_table} WHERE id = %s", [row_id])
    return nullcontext(row)


def _execute(prefix: str, rows: Sequence[Row], suffix: str) -> list[tuple[Any, ...]]:
    """Execute `prefix VALUES rows suffix`, and return the result rows.

    This calls the driver directly, because Django would rescan the SQL for placeholders. The rows are split into
    chunks whose sizes are powers of two, so that few distinct statements exist and they stay prepared.
    """
    connection = get_connection()
    driver_connection = get_driver_connection(connection)
    results: list[tuple[Any, ...]] = []
    offset = 0
    with connection.wrap_database_errors:
        while remaining_count := len(rows) - offset:
            row_count = min(MAX_ROWS_PER_STATEMENT, 1 << (remaining_count.bit_length() - 1))
            statement = _build_statement(prefix, len(rows[0]), row_count, suffix)
            params: list[Any] = reduce(iadd, rows[offset : offset + row_count], [])  # faster than `chain`
            results += driver_connection.execute(statement, params).fetchall()
            offset += row_count
    return results


@lru_cache(maxsize=128)
def _build_statement(prefix: str, column_count: int, row_count: int, suffix: str) -> str:
    row = f"({repeat_placeholder(column_count, '?')})"
    return f"{prefix}VALUES {repeat_placeholder(row_count, row)}{suffix}"
