"""Grants exclude each other, and on PostgreSQL count each call once without waiting for ingest."""

import threading
from contextlib import suppress

import orjson
import pytest
from django.db import OperationalError

from tests.support.holds import build_hold_keys, build_hold_request, create_blocking_budget, get_balance, request_hold
from tests.support.services import wait_until
from tests.support.steps import make_step_with_cost
from tracker.accounts.api_keys import authenticate_key
from tracker.accounts.models import Project
from tracker.accounts.project_lock import lock_ledger, lock_project
from tracker.budgets import hold_requests, holds
from tracker.budgets.hold_lock import lock_holds
from tracker.budgets.models import Counter, Hold
from tracker.db import sql
from tracker.db.transactions import write_transaction
from tracker.ingest.native.holds import parse_hold_request

pytestmark = pytest.mark.django_db(transaction=True)

TIMEOUT_S = 30


def make_call(usd):
    return make_step_with_cost(usd, agent="bot")


def count_advisory_locks(is_granted):
    [(count,)] = sql.run_query(
        "SELECT COUNT(*) FROM pg_locks JOIN pg_database ON database = pg_database.oid "
        "WHERE locktype = 'advisory' AND datname = current_database() AND granted = %s",
        [is_granted],
    )
    return count


def test_concurrent_transactions_fill_a_budget_exactly(api, start_thread):
    budget_id = create_blocking_budget(api, 2)
    request_hold(api, make_call(0))
    caller = authenticate_key(api.key)

    def request_groups():
        for _ in range(4):
            bodies = [orjson.dumps(build_hold_request(make_call("0.1"))) for _ in range(2)]
            hold_requests.try_request_holds(caller.project, [parse_hold_request(caller, body) for body in bodies])

    for future in [start_thread(request_groups) for _ in range(4)]:
        future.result(TIMEOUT_S)
    assert get_balance(api, budget_id) == {"spent": "0", "held": "2"}


@pytest.mark.postgres
def test_holds_are_granted_renewed_and_released_while_the_ledger_settles_one(api, start_thread):
    create_blocking_budget(api, 1)
    settled_call = make_call("0.1")
    new_call = make_call("0.1")
    request_hold(api, settled_call)
    keys = build_hold_keys(settled_call, new_call)
    with lock_project(api.project.id) as project:
        holds.delete_holds(project, holds.find_holds(project.id, [(settled_call["trace_id"], settled_call["id"])]))
        assert start_thread(request_hold, api, new_call).result(TIMEOUT_S)["status"] == "granted"
        assert start_thread(api.post, "/holds/renew", keys).result(TIMEOUT_S) == {"missing": []}
        start_thread(api.post, "/holds/release", keys).result(TIMEOUT_S)
    assert not Hold.objects.exists()


@pytest.mark.postgres
def test_a_call_that_is_settled_during_a_grant_is_counted_once(api, start_thread):
    create_blocking_budget(api, 1)
    call = make_call("0.1")
    request_hold(api, call)
    with lock_holds(api.project.id):
        sql.run_query("SELECT 1")  # sends the queued lock
        start_thread(api.send, call).result(TIMEOUT_S)
        assert (Hold.objects.count(), Counter.objects.count()) == (1, 0)
    assert (Hold.objects.count(), Counter.objects.count()) == (0, 1)


@pytest.mark.postgres
def test_a_grant_counts_the_holds_that_were_committed_while_it_waited(api, start_thread):
    create_blocking_budget(api, 1)
    request_hold(api, make_call("0.1"))
    with lock_holds(api.project.id):
        sql.run_query("SELECT 1")  # sends the queued lock
        waiting_request = start_thread(request_hold, api, make_call("0.6"))
        wait_until(lambda: count_advisory_locks(is_granted=False))
        hold = Hold.objects.get()
        hold.id = None
        hold.span_id = "0" * 16
        hold.cost_nanos = 6 * 10**8
        hold.save()
    assert waiting_request.result(TIMEOUT_S)["status"] == "wait"


@pytest.mark.postgres
def test_a_hold_is_released_while_it_is_being_renewed(api, start_thread):
    create_blocking_budget(api, 1)
    call = make_call("0.1")
    request_hold(api, call)
    keys = build_hold_keys(call)
    with write_transaction():
        holds.renew_holds(api.project.id, keys["holds"])
        release = start_thread(api.post, "/holds/release", keys)
        wait_until(lambda: release.done() or count_advisory_locks(is_granted=False))
    release.result(TIMEOUT_S)
    assert not Hold.objects.exists()


@pytest.mark.postgres
def test_an_unresponsive_process_loses_its_lock(project, start_thread):
    def acquire_lock(lock):
        with lock(project.id):
            return Project.objects.get().id

    def stall_under_lock(lock):
        with lock(project.id):
            assert sql.run_query("SHOW idle_in_transaction_session_timeout") == [("1min",)]
            sql.run_query("SET LOCAL idle_in_transaction_session_timeout = 10")
            assert start_thread(acquire_lock, lock).result(TIMEOUT_S) == project.id

    for lock in (lock_holds, lock_project, lock_ledger):
        with pytest.raises(OperationalError):
            stall_under_lock(lock)
        assert acquire_lock(lock) == project.id


@pytest.mark.postgres
def test_rollback_releases_the_lock(project):
    with suppress(RuntimeError), lock_holds(project.id):
        assert count_advisory_locks(is_granted=True) == 1
        raise RuntimeError("roll back")
    assert count_advisory_locks(is_granted=True) == 0


@pytest.mark.postgres
@pytest.mark.parametrize("function", ["pg_cancel_backend", "pg_terminate_backend"])
def test_a_grant_that_is_interrupted_while_it_waits_gets_503_and_keeps_no_lock(api, start_thread, function):
    create_blocking_budget(api, 1)
    request_hold(api, make_call("0.1"))
    call = make_call("0.1")
    failed = threading.Event()

    def request_twice():
        assert api.request("post", "/holds", build_hold_request(call)).status_code == 503
        failed.set()
        return request_hold(api, call)

    with lock_holds(api.project.id):
        sql.run_query("SELECT 1")  # sends the queued lock
        waiting_request = start_thread(request_twice)
        wait_until(lambda: count_advisory_locks(is_granted=False))
        sql.run_query(
            f"SELECT {function}(pid) FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid))"
        )
        wait_until(lambda: failed.is_set() or waiting_request.done())
    assert waiting_request.result(TIMEOUT_S)["status"] == "granted"
    assert (count_advisory_locks(is_granted=True), Hold.objects.count()) == (0, 2)
