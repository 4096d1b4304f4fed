"""A hold is granted in one statement only if everything that the statement assumes is true."""

import sqlite3
from functools import partial

import orjson
import pytest

from tests.support.holds import build_hold_request, create_blocking_budget, get_balance, request_hold
from tests.support.steps import make_agent_step, make_step_with_cost
from tracker.accounts.api_keys import authenticate_key, get_project_keys, revoke_key
from tracker.accounts.project_lock import lock_project_for_policy_change
from tracker.budgets import balance_bounds
from tracker.budgets.conditional_holds import try_grant_hold
from tracker.budgets.hold_requests import price_requests
from tracker.budgets.models import Budget, Hold, OldestWaiter
from tracker.db import sql
from tracker.ingest.native.holds import parse_hold_request


def make_call(usd, parent=None, **fields):
    return make_step_with_cost(usd, parent, **{"agent": "bot", **fields})


def try_grant(api, step, caller=None, **fields):
    caller = caller or authenticate_key(api.key)
    request = parse_hold_request(caller, orjson.dumps(build_hold_request(step, **fields)))
    [price] = price_requests(caller.project, [request])
    earlier_count = Hold.objects.count()
    is_granted = try_grant_hold(caller.project, request, price, [caller.key_id])
    assert Hold.objects.count() == earlier_count + is_granted
    return is_granted


@pytest.fixture(autouse=True)
def register_agent(api):
    api.send(make_call(0))


@pytest.mark.parametrize("scope", [{}, {"user": "*"}, {"period": "run"}, {"tag": "team:*"}, {"agent": "*"}])
def test_holds_are_granted_up_to_a_tenth_of_the_unspent_amount_of_their_partition(api, scope):
    create_blocking_budget(api, 30, **scope)
    run = make_agent_step("bot", user="ann", tags=["team:core"])
    api.send(run, make_call(10, run, user="ann", tags=["team:core"]))
    results = [try_grant(api, make_call(1, run, user="ann"), tags=["team:core"]) for _ in range(3)]
    assert results == [True, True, False]
    assert try_grant(api, make_call(1, user="bob"), tags=["team:web"]) == (scope not in ({}, {"agent": "*"}))


def test_every_budget_must_have_room(api):
    dollar_budget_id = create_blocking_budget(api, 100)
    create_blocking_budget(api, limit_tokens=12_100)  # a call has 1,100, and one is spent
    assert [try_grant(api, make_call(1)) for _ in range(2)] == [True, False]
    assert get_balance(api, dollar_budget_id)["held"] == "1"


def test_holds_before_and_after_a_cached_bound_are_counted(api):
    create_blocking_budget(api, 40)
    for _ in range(2):
        request_hold(api, make_call(1), joined=True)  # computes a bound
    assert [try_grant(api, make_call(1)) for _ in range(3)] == [True, True, False]


def test_hold_with_a_reused_id_is_counted_once_the_bound_has_expired(api, monkeypatch):
    monkeypatch.setattr(balance_bounds, "BOUND_TTL_S", -1)
    create_blocking_budget(api, 10, agent="bot")
    request_hold(api, make_call(1, agent="other"))
    request_hold(api, make_call(0), joined=True)  # computes a bound of 0, up to the first hold's id
    Hold.objects.filter(agent="other").update(agent="bot", cost_nanos=10 * 10**9)
    assert request_hold(api, make_call(1))["status"] == "wait"


def test_hold_is_granted_under_hundreds_of_matching_budgets(api, request):
    if isinstance(database := sql.get_connection().connection, sqlite3.Connection):
        set_max_depth = partial(database.setlimit, sqlite3.SQLITE_LIMIT_EXPR_DEPTH)
        request.addfinalizer(partial(set_max_depth, set_max_depth(1000)))  # the default, which some builds raise
    with lock_project_for_policy_change(api.project.id) as project:
        Budget.objects.bulk_create(
            Budget(project_id=project.id, period="day", unit="usd", action="stop", limit=10**11 + index)
            for index in range(500)
        )
    assert request_hold(api, make_call(1))["status"] == "granted"


def test_stored_state_of_the_call_prevents_the_grant(api):
    held_call = make_call(1)
    assert try_grant(api, held_call)
    assert not try_grant(api, held_call)
    ended_call = make_call(1)
    api.send(ended_call)
    assert not try_grant(api, ended_call)
    assert not try_grant(api, make_call(1, agent="new"))
    for run in (make_agent_step("other"), make_agent_step("bot", user="ann")):
        api.send(run)
        assert not try_grant(api, make_call(1, run))


def test_a_waiting_call_prevents_the_grant(api):
    create_blocking_budget(api, 100)
    request_hold(api, make_call(1))
    assert request_hold(api, make_call(100), waited_s=5)["status"] == "wait"
    assert not try_grant(api, make_call(1))
    OldestWaiter.objects.all().delete()
    assert try_grant(api, make_call(1))


def test_outdated_policy_or_revoked_key_prevents_the_grant(api):
    caller = authenticate_key(api.key)
    assert try_grant(api, make_call(1), caller)
    create_blocking_budget(api, 100)
    assert not try_grant(api, make_call(1), caller)
    caller = authenticate_key(api.key)
    assert try_grant(api, make_call(1), caller)
    revoke_key(get_project_keys(api.project.id).get())
    assert not try_grant(api, make_call(1), caller)
