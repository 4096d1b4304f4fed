import os
from pathlib import Path
from unittest.mock import Mock

import pytest
import time_machine
from django.conf import settings
from django.db import connection

from tracker.accounts.project_lock import lock_project
from tracker.budgets.hold_lock import lock_holds
from tracker.db import bulk, short_transactions, sql
from tracker.db.transactions import _enter_sqlite_queue, write_transaction
from tracker.runs.models import Agent

pytestmark = pytest.mark.django_db(transaction=True)

SYNCHRONOUS_NORMAL = 1
SYNCHRONOUS_FULL = 2


def query_value(statement):
    [(value,)] = sql.run_query(statement)
    return value


if not settings.ON_POSTGRES:

    def test_sqlite_syncs_each_commit_outside_a_write_transaction():
        connection.close()
        assert query_value("PRAGMA synchronous") == SYNCHRONOUS_FULL
        for _ in range(2):  # the second iteration reuses cached PRAGMA statements
            with write_transaction():
                assert query_value("PRAGMA synchronous") == SYNCHRONOUS_NORMAL
            assert query_value("PRAGMA synchronous") == SYNCHRONOUS_FULL

    def test_sqlite_syncs_each_commit_after_a_rolled_back_write_transaction():
        with pytest.raises(RuntimeError, match="roll back"), write_transaction():
            raise RuntimeError("roll back")
        assert query_value("PRAGMA synchronous") == SYNCHRONOUS_FULL

    def test_nested_write_transactions_sync_once_after_the_commit(project, monkeypatch):
        fdatasync = Mock(wraps=os.fsync)
        monkeypatch.setattr(os, "fdatasync", fdatasync, raising=False)
        with write_transaction():
            with write_transaction():
                Agent.objects.create(project=project, name="bot")
            assert fdatasync.call_count == 0
        assert fdatasync.call_count == 1

    def test_short_transactions_are_used_only_for_a_while_after_a_hold(project):
        with lock_holds(project.id):
            pass
        marker_path = Path(f"{connection.settings_dict['NAME']}-urgent")
        for age_s, expected in ((1, True), (short_transactions.REQUEST_TTL_S + 1, False)):
            with time_machine.travel(marker_path.stat().st_mtime + age_s, tick=False):
                assert short_transactions.should_keep_transactions_short() == expected

    def test_an_urgent_transaction_does_not_wait_for_queued_writers(project):
        with _enter_sqlite_queue(connection.settings_dict["NAME"]), write_transaction(is_urgent=True):
            Agent.objects.create(project=project, name="bot")
        assert Agent.objects.count() == 1


@pytest.mark.postgres
def test_project_lock_disables_sequential_scans_in_one_round_trip(project, django_assert_num_queries):
    with write_transaction():
        with django_assert_num_queries(3), lock_project(project.id):  # the lock, and a savepoint with its release
            pass
        assert query_value("SHOW enable_seqscan") == "off"
    assert query_value("SHOW enable_seqscan") == "on"


@pytest.mark.postgres
def test_bulk_statements_are_prepared_only_under_the_project_lock(project):
    def count_prepared_lookups():
        for _ in range(5):
            bulk.select_by_keys(Agent, ("id",), ("name",), [("bot",)])
        return query_value("SELECT COUNT(*) FROM pg_prepared_statements WHERE strpos(statement, 'runs_agent') > 0")

    connection.close()
    with write_transaction():
        assert count_prepared_lookups() == 0
    with lock_project(project.id):
        assert count_prepared_lookups() == 1
