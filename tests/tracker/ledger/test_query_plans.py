"""The number of rows that a write reads does not grow with the tables, even with stale PostgreSQL statistics."""

import pytest

from tests.support.api import Api
from tests.support.holds import request_hold
from tests.support.otlp import export_spans, make_chat_span
from tests.support.steps import as_running, make_agent_step, make_model_step, make_tool_step
from tracker.accounts.models import Project
from tracker.common.timestamps import SECOND_US, now_us
from tracker.db import sql

pytestmark = pytest.mark.postgres

TABLE_ROW_COUNT = 2000


@pytest.fixture(autouse=True)
def truncate_tables(db):
    """Earlier tests' rows were rolled back, but their pages would count in the statistics."""
    sql.run_query("TRUNCATE runs_run, runs_step")


def count_rows_read(action):
    """Return how many table and index rows of runs and steps `action` reads."""
    statement = (
        "SELECT SUM(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE relname IN ('runs_run', 'runs_step') "
        "OR oid IN (SELECT indexrelid FROM pg_index WHERE indrelid IN ('runs_run'::regclass, 'runs_step'::regclass))"
    )
    [(before,)] = sql.run_query(statement)
    action()
    [(after,)] = sql.run_query(statement)
    return after - before


def make_single_step_runs(count):
    return [make_model_step() for _ in range(count)]


def test_duplicate_lookup_reads_few_rows_without_statistics(api):
    start_ns = (now_us() - 10 * SECOND_US) * 1000
    # Both exports use these times, so that their spans overlap however long the first export takes.
    times = {"startTimeUnixNano": start_ns, "endTimeUnixNano": start_ns + 10**9}

    def make_spans(scope, count):
        return [
            make_chat_span(None, {"gen_ai.usage.input_tokens": index + 1}, scope=scope, **times)
            for index in range(count)
        ]

    export_spans(api, *make_spans("a", TABLE_ROW_COUNT))
    assert 20 <= count_rows_read(lambda: export_spans(api, *make_spans("b", 20))) < TABLE_ROW_COUNT / 2


def test_long_run_reads_few_rows_after_many_single_step_runs(api):
    root = make_agent_step()
    api.send(*make_single_step_runs(TABLE_ROW_COUNT))
    sql.run_query("ANALYZE runs_step")
    api.send(as_running(root), *(make_tool_step(root) for _ in range(TABLE_ROW_COUNT)))
    assert 0 < count_rows_read(lambda: api.send(*(make_tool_step(root) for _ in range(20)))) < TABLE_ROW_COUNT / 2


@pytest.mark.parametrize("analyzed_run_count", [1, TABLE_ROW_COUNT])
def test_project_newer_than_the_statistics_reads_few_rows(api, analyzed_run_count):
    api.send(*make_single_step_runs(analyzed_run_count))
    sql.run_query("ANALYZE runs_run")
    newer_api = Api(Project.objects.create(name="newer"))
    root = make_agent_step()
    newer_api.send(*make_single_step_runs(TABLE_ROW_COUNT), as_running(root))

    def send_requests():
        assert request_hold(newer_api, make_model_step(root))["status"] == "granted"
        newer_api.send(*make_single_step_runs(20), make_model_step(root))
        newer_api.post("/heartbeat", {"trace_ids": [root["trace_id"]]})
        newer_api.get(f"/runs/{root['trace_id']}")

    assert 0 < count_rows_read(send_requests) < TABLE_ROW_COUNT / 2
