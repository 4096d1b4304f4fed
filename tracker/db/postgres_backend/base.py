"""The database wrapper. It sends the queued statements before any other, so they run in the order of the calls."""

from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any

from django.db import InternalError, OperationalError
from django.db.backends.postgresql import base
from django.db.utils import DatabaseErrorWrapper
from django.utils.functional import cached_property
from psycopg.errors import IdleInTransactionSessionTimeout, ReadOnlySqlTransaction, TransactionTimeout
from psycopg.pq import TransactionStatus
from psycopg.sql import quote

from tracker.db.postgres_backend.pipeline import Pipeline, QueuedQuery


class _OutageErrorWrapper(DatabaseErrorWrapper):
    """Raises `OperationalError`, which gets a 503, for the outages that psycopg classifies as `InternalError`."""

    wrapper: DatabaseWrapper

    def __exit__(
        self, exc_type: type[BaseException] | None, exc_value: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if exc_type in (IdleInTransactionSessionTimeout, ReadOnlySqlTransaction, TransactionTimeout):
            self.wrapper.errors_occurred = True
            raise OperationalError(str(exc_value)) from exc_value
        if exc_type:
            super().__exit__(exc_type, exc_value, traceback)


class DatabaseWrapper(base.DatabaseWrapper):
    _pipeline: Pipeline

    @cached_property
    def wrap_database_errors(self) -> DatabaseErrorWrapper:
        return _OutageErrorWrapper(self)

    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        connection = super().get_new_connection(conn_params)
        self._pipeline = Pipeline(connection, self.wrap_database_errors)
        return connection

    def init_connection_state(self) -> None:
        super().init_connection_state()
        # Compiling a query, or starting parallel workers for it, takes longer than the tracker's queries do.
        # At a higher isolation level, a transaction would not see what was committed while it waited for a lock.
        self.connection.execute(
            "SET jit = off; SET max_parallel_workers_per_gather = 0; "
            "SET default_transaction_isolation = 'read committed'"
        )

    def queue_query(self, statement: str, params: Sequence[Any]) -> QueuedQuery:
        """Queue a prepared statement until the next read or the commit. Outside a transaction, execute it now."""
        if self.connection is None:
            self.ensure_connection()
        if self.queries_logged:
            self.queries_log.append({"sql": statement, "time": "0.000"})
        pipeline = self._pipeline
        is_idle = pipeline.is_empty and self.connection.pgconn.transaction_status == TransactionStatus.IDLE
        if is_idle and not self.autocommit:
            pipeline.add_query("BEGIN")
        query = pipeline.add_query(statement, params)
        if self.autocommit:
            pipeline.flush()
        return query

    def inline_params(self, statement: str, params: Mapping[str, Any]) -> str:
        """Return `statement` with `params` as literals, and with each `%` escaped for `queue_query`."""
        self.ensure_connection()
        with self.wrap_database_errors:
            literals = {name: quote(value, self.connection) for name, value in params.items()}
        return (statement % literals).replace("%", "%%")

    def create_cursor(self, name: str | None = None) -> Any:
        self._pipeline.flush()
        return super().create_cursor(name)

    def _commit(self) -> None:
        # A later block can catch a queued statement's error. PostgreSQL would then roll back, and report no error.
        if self.connection and self.connection.pgconn.transaction_status == TransactionStatus.INERROR:
            raise InternalError("The transaction cannot be committed, because one of its statements failed.")
        if self._pipeline.is_empty:
            super()._commit()  # type: ignore[misc]
        else:
            self._pipeline.add_query("COMMIT")
            self._pipeline.flush()

    def _rollback(self) -> None:
        self._pipeline.discard_queries()
        super()._rollback()  # type: ignore[misc]

    def _savepoint_rollback(self, sid: str) -> None:
        self._pipeline.discard_queries()  # creating the savepoint sent all that were queued before it
        super()._savepoint_rollback(sid)  # type: ignore[misc]
