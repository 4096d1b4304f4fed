"""Queued statements on PostgreSQL: they behave as if each had been executed when it was queued."""

from contextlib import suppress
from unittest.mock import patch

import orjson
import pytest
from django.db import (
    DataError,
    IntegrityError,
    InternalError,
    OperationalError,
    ProgrammingError,
    connection,
    transaction,
)
from django.test.utils import CaptureQueriesContext

from tests.support.holds import build_hold_request, create_blocking_budget, request_hold
from tests.support.steps import make_agent_step, make_model_step, make_step_with_cost
from tracker.accounts.api_keys import authenticate_key
from tracker.accounts.project_lock import lock_project
from tracker.budgets.hold_requests import try_request_holds
from tracker.db import bulk, sql
from tracker.db.postgres_backend import pipeline
from tracker.db.postgres_backend.pipeline import Pipeline
from tracker.ingest.native.holds import parse_hold_request
from tracker.ingest.pipeline import ingest_steps
from tracker.operations.models import JobHeartbeat
from tracker.runs.models import Step

pytestmark = [pytest.mark.postgres, pytest.mark.django_db(transaction=True)]


def queue_insert(job):
    return sql.queue_query("INSERT INTO operations_jobheartbeat (job, finished_us) VALUES (%s, 0) RETURNING job", [job])


def list_jobs():
    return sorted(JobHeartbeat.objects.values_list("job", flat=True))


def test_queued_writes_precede_a_later_read_and_the_commit():
    with transaction.atomic():
        get_rows = queue_insert("100% 'é'")
        assert list_jobs() == ["100% 'é'"]
        queue_insert("last")
    assert get_rows() == [("100% 'é'",)]
    queue_insert("outside a transaction")
    connection.close()
    assert list_jobs() == ["100% 'é'", "last", "outside a transaction"]


def test_rollback_discards_only_the_writes_of_its_block():
    with transaction.atomic():
        queue_insert("kept")
        with transaction.atomic():
            get_rows = queue_insert("savepoint")
            transaction.set_rollback(True)
    with transaction.atomic():
        queue_insert("executed")()
        queue_insert("queued")
        transaction.set_rollback(True)
    assert list_jobs() == ["kept"]
    with pytest.raises(ProgrammingError, match="rolled back"):
        get_rows()


def test_a_queued_error_fails_its_block_and_nothing_else():
    @transaction.atomic
    def insert_twice():
        queue_insert("twice")
        queue_insert("twice")

    with pytest.raises(IntegrityError):
        insert_twice()
    with transaction.atomic():
        queue_insert("kept")
        with pytest.raises(IntegrityError):
            insert_twice()
    with pytest.raises(DataError, match="NUL"):
        queue_insert("a\0b")
    assert list_jobs() == ["kept"]


def test_a_lost_connection_fails_the_commit():
    @transaction.atomic
    def insert_and_terminate():
        queue_insert("lost")
        sql.queue_query("SELECT pg_terminate_backend(pg_backend_pid())")

    with pytest.raises(OperationalError):
        insert_and_terminate()
    connection.close()
    assert list_jobs() == []


def test_messages_larger_than_the_socket_buffers_do_not_deadlock():
    text = "x" * 2**20
    with transaction.atomic():
        queries = [sql.queue_query("SELECT %s::text", [text]) for _ in range(20)]
    assert [get_rows() for get_rows in queries] == [[(text,)]] * 20


def test_prepared_statements_are_bounded(monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_PREPARED_STATEMENTS", 3)
    for number in sorted([*range(10)] * 2):
        assert sql.run_prepared_query(f"SELECT {number} + %s", [2**40]) == [(number + 2**40,)]
    assert sql.run_query("SELECT COUNT(*) <= 3 FROM pg_prepared_statements") == [(True,)]


def test_total_length_of_prepared_literal_statements_is_bounded(monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_LITERAL_LENGTH", 250)
    connection.close()
    for letter in "aabbccddeeff":
        assert sql.run_recurring_query("SELECT %(text)s", {"text": letter * 100}) == [(letter * 100,)]
    assert sql.run_query("SELECT COUNT(*) FROM pg_prepared_statements") == [(3,)]


def test_statement_is_prepared_at_its_second_execution():
    connection.close()
    for expected_count in (0, 1, 1):
        assert sql.run_prepared_query("SELECT 'repeated'") == [("repeated",)]
        assert (
            sql.run_query("SELECT 1 FROM pg_prepared_statements WHERE statement ~ 'repeated'")
            == [(1,)] * expected_count
        )


@pytest.mark.parametrize(("is_joined", "expected_count"), [(False, 1), (True, 2)])
def test_a_hold_takes_one_round_trip_or_two_in_a_joined_run(api, is_joined, expected_count):
    create_blocking_budget(api, 100)
    create_blocking_budget(api, 100, period="month")
    for _ in range(2):
        request_hold(api, make_step_with_cost(1, agent="bot"), joined=is_joined)
    caller = authenticate_key(api.key)
    body = orjson.dumps(build_hold_request(make_step_with_cost(1, agent="bot"), joined=is_joined))
    request = parse_hold_request(caller, body)
    with patch.object(Pipeline, "_exchange", autospec=True, side_effect=Pipeline._exchange) as exchange:
        [response] = try_request_holds(caller.project, [request], [caller.key_id])
    assert (response["status"], exchange.call_count) == ("granted", expected_count)


@pytest.mark.parametrize("column", ["span_id", "parent_id"])
def test_a_step_lookup_uses_both_columns_of_its_index_without_statistics(project, column):
    with lock_project(project.id), CaptureQueriesContext(connection) as queries:
        sql.run_query("TRUNCATE runs_step")  # an earlier test may have had the table analyzed
        sql.run_query("DELETE FROM pg_statistic WHERE starelid = 'runs_step'::regclass")
        bulk.select_by_keys(Step, ("id",), ("run_id", column), [(1, "a")])
        plan = sql.run_query(f"EXPLAIN {queries[-1]['sql']}", ['[[1, "a"]]'])
    assert any("Index Cond" in line and column in line for (line,) in plan)


def test_a_small_batch_of_a_stored_run_takes_four_round_trips(api):
    root = make_agent_step()
    project = authenticate_key(api.key).project
    ingest_steps(project, [(root, "otlp"), (make_model_step(root), "otlp")])
    steps = [(make_model_step(root, input="text"), "otlp") for _ in range(3)]
    with patch.object(Pipeline, "_exchange", autospec=True, side_effect=Pipeline._exchange) as exchange:
        assert ingest_steps(project, steps) == []
    assert exchange.call_count == 4


def test_commit_fails_if_a_later_block_has_suppressed_a_queued_error():
    @transaction.atomic
    def insert_twice():
        queue_insert("twice")
        queue_insert("twice")
        with suppress(IntegrityError), transaction.atomic():
            queue_insert("optional")

    with pytest.raises(InternalError):
        insert_twice()
    assert list_jobs() == []


def test_a_read_only_server_is_an_outage():
    sql.run_query("SET default_transaction_read_only = on")
    with pytest.raises(OperationalError, match="read-only"):
        queue_insert("queued")
    with pytest.raises(OperationalError, match="read-only"):
        JobHeartbeat.objects.create(job="direct", finished_us=0)
    connection.close()


def test_transactions_are_read_committed_whatever_the_default_of_the_server(monkeypatch):
    connection.close()
    monkeypatch.setitem(connection.settings_dict["OPTIONS"], "options", "-c default_transaction_isolation=serializable")
    with transaction.atomic():
        assert sql.run_prepared_query("SHOW transaction_isolation") == [("read committed",)]
    connection.close()


def test_recurring_query_is_prepared_for_each_set_of_params():
    statement = "SELECT %(name)s, %(name)s = ANY(%(names)s), 7 %% 4"
    names = ["it's", '"quoted"', "back\\slash", "%s %(name)s $1 100%", "a,b}", "é 🙂\n", "NULL", ""]
    connection.close()
    for name in [*names, "absent"] * 3:
        rows = sql.run_recurring_query(statement, {"name": name, "names": names})
        assert rows == [(name, name in names, 3)]
    assert sql.run_query("SELECT COUNT(*) FROM pg_prepared_statements") == [(len(names) + 1,)]
    with pytest.raises(DataError):
        sql.run_recurring_query(statement, {"name": "\0", "names": names})
