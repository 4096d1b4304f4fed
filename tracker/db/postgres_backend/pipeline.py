"""Sends several prepared statements in one round trip, in libpq's pipeline mode.

psycopg's own pipeline takes nearly twice as long for a few short statements, because each has a cursor and generators.
"""

import select
from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import count
from typing import Any

from django.db import ProgrammingError
from psycopg import Connection, OperationalError
from psycopg.adapt import PyFormat, Transformer
from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult

MAX_PREPARED_STATEMENTS = 200
MAX_UNPREPARED_STATEMENTS = 1000
# The total length of the prepared statements without parameters. Their plans take about 90 bytes for each character.
MAX_LITERAL_LENGTH = 100_000

type _StatementKey = tuple[str, tuple[int, ...]]  # with the types of its parameters


def _build_command(key: _StatementKey) -> bytes:
    statement, types = key
    return (statement % tuple(f"${index + 1}" for index in range(len(types)))).encode()


class QueuedQuery:
    """A statement of a `Pipeline`. Calling it returns its rows, after it has flushed the pipeline if necessary."""

    def __init__(self, pipeline: Pipeline, key: _StatementKey, params: Sequence[Any]) -> None:
        self.key = key
        self.params = params
        self.result: PGresult | None = None
        self._pipeline = pipeline

    def __call__(self) -> list[tuple[Any, ...]]:
        if self.result is None:
            self._pipeline.flush()
        if self.result is None:
            raise ProgrammingError("The statement has no result, because its transaction was rolled back.")
        return self._pipeline.load_rows(self.result)


class Pipeline:
    """The queued and the prepared statements of `connection`. `wrap_errors` converts psycopg's exceptions."""

    def __init__(self, connection: Connection, wrap_errors: AbstractContextManager[None]) -> None:
        self._connection = connection
        self._pgconn = connection.pgconn
        self._wrap_errors = wrap_errors
        self._transformer = Transformer(connection)
        self._queries: list[QueuedQuery] = []
        self._names: dict[_StatementKey, bytes] = {}
        self._unprepared_hashes: set[int] = set()  # of the keys that have been executed once
        self._name_numbers = count()
        self._literal_length = 0

    @property
    def is_empty(self) -> bool:
        return not self._queries

    def add_query(self, statement: str, params: Sequence[Any] = ()) -> QueuedQuery:
        """Queue `statement`, which has a `%s` for each of `params`."""
        with self._wrap_errors:
            values = self._transformer.dump_sequence(params, [PyFormat.TEXT] * len(params))
        query = QueuedQuery(self, (statement, self._transformer.types or ()), values)
        self._queries.append(query)
        return query

    def discard_queries(self) -> None:
        self._queries = []

    def flush(self) -> None:
        """Execute the queued statements. If one fails, the server skips the rest, and its error is raised."""
        queries = self._queries
        if not queries:
            return
        self._queries = []
        with self._wrap_errors:
            if len(self._names) >= MAX_PREPARED_STATEMENTS or self._literal_length >= MAX_LITERAL_LENGTH:
                self._check_result(self._pgconn.exec_(b"DEALLOCATE ALL"))
                self._names.clear()
                self._literal_length = 0
            names = [self._names.get(query.key) or self._prepare_if_repeated(query.key) for query in queries]
            try:
                results = self._exchange(names, queries)
            except BaseException:
                self._connection.close()  # it has unread results
                raise
            for query, result in zip(queries, results, strict=True):
                query.result = self._check_result(result)

    def load_rows(self, result: PGresult) -> list[tuple[Any, ...]]:
        self._transformer.set_pgresult(result)
        return self._transformer.load_rows(0, result.ntuples, tuple)

    def _prepare_if_repeated(self, key: _StatementKey) -> bytes | None:
        """Return a name, or None at the first execution. Statements with literal times would evict all the others."""
        if hash(key) not in self._unprepared_hashes:
            if len(self._unprepared_hashes) >= MAX_UNPREPARED_STATEMENTS:
                self._unprepared_hashes.clear()
            self._unprepared_hashes.add(hash(key))
            return None
        name = b"runtab_%d" % next(self._name_numbers)
        self._check_result(self._pgconn.prepare(name, _build_command(key), key[1]))
        self._names[key] = name
        statement, types = key
        if not types:
            self._literal_length += len(statement)
        return name

    def _exchange(self, names: list[bytes | None], queries: list[QueuedQuery]) -> list[PGresult]:
        pgconn = self._pgconn
        pgconn.enter_pipeline_mode()
        for name, query in zip(names, queries, strict=True):
            if name:
                pgconn.send_query_prepared(name, query.params)
            else:
                pgconn.send_query_params(_build_command(query.key), query.params, query.key[1])
        pgconn.pipeline_sync()
        while pgconn.flush():
            self._wait_for_socket(select.POLLIN | select.POLLOUT)

        results: list[PGresult] = []
        while True:
            while pgconn.is_busy():
                self._wait_for_socket(select.POLLIN)
            result = pgconn.get_result()
            if result is None:  # it follows the result of each statement, and repeats once the connection is lost
                if self._connection.closed:
                    raise OperationalError(pgconn.get_error_message())
            elif result.status == ExecStatus.PIPELINE_SYNC:
                pgconn.exit_pipeline_mode()
                return results
            else:
                results.append(result)

    def _wait_for_socket(self, events: int) -> None:
        """Wait without the GIL, which psycopg keeps if libpq has to wait for a result."""
        poller = select.poll()
        poller.register(self._pgconn.socket, events)
        poller.poll()
        self._pgconn.consume_input()

    def _check_result(self, result: PGresult) -> PGresult:
        if result.status == ExecStatus.FATAL_ERROR:
            if self._connection.closed:  # libpq's own errors have no SQLSTATE
                raise OperationalError(result.get_error_message())
            raise error_from_result(result)
        return result
