"""Query expressions that leave the planner only one plan.

SQLite has no statistics. PostgreSQL's are always stale, so it estimates one row for all runs newer than them.
"""

from collections.abc import Collection
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Case, F, Model, Q, QuerySet, Subquery, When
from django.db.models.expressions import CombinedExpression, OrderBy, RawSQL
from django.db.models.lookups import Exact, In, IsNull
from django.db.models.sql.compiler import SQLCompiler

from tracker.db.sql import get_connection

type NumericExpression = F | CombinedExpression


def suppress_index(expression: NumericExpression) -> NumericExpression:
    """Return an equal expression for which the planner cannot use an index."""
    return expression + 0


def force_row_filter(condition: Q) -> Q:
    """Return an equivalent condition that is evaluated on each fetched row, and never drives an index scan."""
    return Q(Exact(Case(When(condition, 1)), 1)) if condition else condition


def match_ids(ids: QuerySet[Any, Any]) -> Q:
    """Return `id__in=ids`, with the subquery evaluated once. As a join, PostgreSQL might repeat it for each row."""
    return Q(_InArray(F("id"), ids.query))


def match_id_set(ids: Collection[int]) -> Q:
    """Return `id__in=ids` with the ids as literals, because Django prepares thousands of parameters slowly."""
    return Q(id__in=RawSQL(", ".join(f"{row_id:d}" for row_id in ids) or "NULL", []))


def filter_in_storage_order[M: Model](rows: QuerySet[M]) -> QuerySet[M]:
    """Return the same rows, with each page read once. SQLite would follow an index, and reread the evicted pages."""
    if get_connection().vendor != "sqlite":
        return rows
    return rows.model._default_manager.filter(id__in=rows.values("id"))


def select_ids_first[M: Model](rows: QuerySet[M], ordering: OrderBy) -> QuerySet[M]:
    """Return the slice `rows`, which is in the order of `ordering`.

    SQLite first selects only the ids, which an index may cover. PostgreSQL would then read each row twice.
    """
    if get_connection().vendor != "sqlite":
        return rows
    return rows.model._default_manager.filter(id__in=rows.values("id")).order_by(ordering)


def check_exists_per_row(related: QuerySet[Any]) -> Q:
    """Return `Exists(related)`, evaluated for each row. PostgreSQL might otherwise hash the whole related table."""
    return Q(IsNull(Subquery(related.values("id")[:1]), False))


def build_lookup_join(table: str, alias: str, condition: str) -> str:
    """Return the SQL of a left join that looks up each outer row. PostgreSQL might otherwise read all of `table`."""
    if get_connection().vendor == "sqlite":
        return f"LEFT JOIN {table} {alias} ON {condition}"
    return f"LEFT JOIN LATERAL (SELECT * FROM {table} {alias} WHERE {condition} OFFSET 0) {alias} ON TRUE"


def build_prefix_match(column: str, value: str) -> str:
    """Return the SQL of `column = value`, for a lookup by several columns of which other indexes have only this one.

    If PostgreSQL expects one row for the value, it prefers such an index, and filters all rows that have the value.
    It expects ten values in an array that it cannot evaluate, so this makes it use every column.
    """
    if get_connection().vendor == "sqlite":
        return f"{column} = {value}"
    return f"{column} = ANY(array_append('{{}}', {value}))"


class _InArray(In):
    """An `IN` lookup that compiles to `= ANY(ARRAY(subquery))` on PostgreSQL."""

    def as_postgresql(self, compiler: SQLCompiler, connection: BaseDatabaseWrapper) -> tuple[str, list[Any]]:
        column, column_params = self.process_lhs(compiler, connection)
        subquery, subquery_params = self.process_rhs(compiler, connection)
        return f"{column} = ANY(ARRAY{subquery})", [*column_params, *subquery_params]
