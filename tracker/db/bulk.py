"""Bulk reads and writes of plain tuples, in a number of statements that is almost independent of the row count.

Both backends present the rows to SQL as a table named `input`, with the columns `column1`, `column2` and so on.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from django.conf import settings
from django.db.models import Model

from tracker.db import postgres, sqlite
from tracker.db.planner_hints import build_prefix_match
from tracker.db.sql import Columns, GetRows, Row, quote_columns

_backend = sqlite if settings.DATABASES["default"]["ENGINE"].endswith("sqlite3") else postgres


def select_by_keys(
    model: type[Model], columns: Columns, key_columns: Columns, keys: Iterable[Row], where: str = "TRUE"
) -> list[tuple[Any, ...]]:
    """Return `columns` of the rows whose `key_columns` equal one of `keys`, and that satisfy the SQL `where`.

    The keys must be distinct. Each costs one index lookup.
    """
    return queue_select_by_keys(model, columns, key_columns, keys, where)()


def queue_select_by_keys(
    model: type[Model], columns: Columns, key_columns: Columns, keys: Iterable[Row], where: str = "TRUE"
) -> GetRows:
    """Like `select_by_keys`, but return a function that returns the rows, as `sql.queue_query` does."""
    key_list = list(keys)
    if not key_list:
        return list
    condition = f"{_build_key_condition(model, key_columns)} AND {where}"
    get_rows: GetRows = _backend.queue_select_by_keys(model, columns, key_columns, key_list, condition)
    return get_rows


def select_many(model: type[Model], columns: Columns, where: str, params: Sequence[Any]) -> Iterable[tuple[Any, ...]]:
    """Return the text or integer `columns` of the thousands of rows that satisfy the SQL `where`, in any order."""
    rows: Iterable[tuple[Any, ...]] = _backend.select_many(model._meta.db_table, columns, where, params)
    return rows


def select_from_rows(
    model: type[Model], columns: Columns, rows: Sequence[Row], outputs: str, joins: str
) -> list[tuple[Any, ...]]:
    """Return `SELECT outputs FROM input joins`, in any order. `rows` have the types of the `columns` of `model`.

    Build each join with `planner_hints.build_lookup_join`.
    """
    results: list[tuple[Any, ...]] = _backend.select_from_rows(model, columns, rows, outputs, joins)
    return results


def insert_rows(model: type[Model], columns: Columns, rows: Sequence[Row]) -> None:
    if rows:
        _backend.insert_rows(model, columns, rows)


def insert_missing_rows(model: type[Model], columns: Columns, rows: Sequence[Row]) -> None:
    """Insert the rows, and skip any that would violate a unique constraint."""
    if rows:
        prefix = f"INSERT INTO {model._meta.db_table} ({quote_columns(columns)}) "
        _backend.write_rows(model, columns, prefix, rows, " ON CONFLICT DO NOTHING")


def update_rows(model: type[Model], columns: Columns, rows: Sequence[Row]) -> None:
    """Set `columns`. Each of `rows` has the new values, followed by the id of the row to update."""
    if rows:
        assignments = ", ".join(_equate_with_input(columns))
        prefix = f"UPDATE {_backend.CONFLICT_CLAUSE} {model._meta.db_table} SET {assignments} FROM ("
        suffix = f") AS input WHERE id = input.column{len(columns) + 1}"
        _backend.write_rows(model, (*columns, "id"), prefix, rows, suffix)


def update_changed_columns(model: type[Model], columns: Columns, changes: Sequence[tuple[Row, Row]]) -> None:
    """Set only those `columns` that differ in some change, because SQLite rewrites the indexes of every column set.

    A change is the old values and the new values. The new values are followed by the id, as in `update_rows`.
    """
    if not changes:
        return
    old_columns = zip(*(old_row for old_row, _ in changes), strict=True)
    *new_columns, ids = zip(*(new_row for _, new_row in changes), strict=True)
    changed_columns = {
        column: new_values
        for column, old_values, new_values in zip(columns, old_columns, new_columns, strict=False)
        if old_values != new_values
    }
    if changed_columns:
        update_rows(model, tuple(changed_columns), list(zip(*changed_columns.values(), ids, strict=True)))


def increment_rows(model: type[Model], key_columns: Columns, amount_columns: Columns, rows: Sequence[Row]) -> None:
    """Add each row's amounts to the stored row with the same key, or insert the row if there is none."""
    if rows:
        table = model._meta.db_table
        columns = key_columns + amount_columns
        sums = ", ".join(f'"{column}" = {table}."{column}" + excluded."{column}"' for column in amount_columns)
        prefix = f"INSERT INTO {table} ({quote_columns(columns)}) "
        suffix = f" ON CONFLICT ({quote_columns(key_columns)}) DO UPDATE SET {sums}"
        _backend.write_rows(model, columns, prefix, rows, suffix)


def delete_rows(model: type[Model], ids: Sequence[int]) -> None:
    if ids:
        prefix = f"DELETE FROM {model._meta.db_table} WHERE id IN ("
        _backend.write_rows(model, ("id",), prefix, [(row_id,) for row_id in ids], ")")


def allocate_ids(model: type[Model], count: int) -> Sequence[int]:
    """Return `count` ids for rows that the current write transaction is about to insert."""
    ids: Sequence[int] = _backend.allocate_ids(model, count) if count else ()
    return ids


@lru_cache(maxsize=256)
def _build_key_condition(model: type[Model], key_columns: Columns) -> str:
    equalities = list(_equate_with_input(key_columns))
    if len(key_columns) > 1 and _count_indexes_starting_with(model, key_columns[0]) > 1:
        equalities[0] = build_prefix_match(f'"{key_columns[0]}"', "input.column1")
    return " AND ".join(equalities)


def _count_indexes_starting_with(model: type[Model], column: str) -> int:
    indexes: list[Any] = [*model._meta.indexes, *model._meta.constraints]
    first_fields = [index.fields[0] if index.fields else index.expressions[0].name for index in indexes]
    return first_fields.count(model._meta.get_field(column).name)


@lru_cache(maxsize=256)
def _equate_with_input(columns: Columns) -> Sequence[str]:
    return [f'"{column}" = input.column{number}' for number, column in enumerate(columns, 1)]
