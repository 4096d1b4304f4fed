"""Hold expiry, which depends on the server heartbeat."""

import pytest

from tests.support.holds import advance_tracker_clock, create_blocking_budget, get_balance, request_hold
from tests.support.services import wait_until
from tests.support.steps import make_model_step, make_step_with_cost
from tracker.budgets import server_heartbeat
from tracker.ledger import expiry
from tracker.ledger.verify import find_mismatches
from tracker.runs.models import Step


def test_expired_hold_is_charged_as_an_estimate_until_its_step_arrives(api, clock):
    budget_id = create_blocking_budget(api, 1)
    unrenewed_step = make_model_step(agent="bot")
    renewed_step = make_step_with_cost("0.5", agent="bot")
    request_hold(api, unrenewed_step)
    request_hold(api, renewed_step)
    advance_tracker_clock(api, clock, 36, renewing=[renewed_step])
    assert get_balance(api, budget_id) == {"spent": "0", "held": "0.5035"}
    advance_tracker_clock(api, clock, 20, renewing=[renewed_step])
    assert get_balance(api, budget_id) == {"spent": "0.0035", "held": "0.5"}
    assert Step.objects.get().status == "abandoned"
    assert api.get_totals()["estimated_calls"] == 1

    unrenewed_step["call"]["usage"]["output_tokens"] = 10
    api.send(unrenewed_step)
    assert get_balance(api, budget_id) == {"spent": "0.0026", "held": "0.5"}
    assert api.get_totals().items() >= {"model_calls": 1, "estimated_calls": 0}.items()
    assert not list(find_mismatches())


def test_hold_does_not_expire_during_a_server_outage(api, clock):
    budget_id = create_blocking_budget(api, 1)
    request_hold(api, make_step_with_cost(1, agent="bot"))
    advance_tracker_clock(api, clock, 36)
    clock.shift(600)
    expiry.expire_holds_and_approvals()  # a worker is running, but no web process
    server_heartbeat.record_heartbeat()
    advance_tracker_clock(api, clock, 36)
    assert get_balance(api, budget_id) == {"spent": "0", "held": "1"}
    advance_tracker_clock(api, clock, 8)
    assert get_balance(api, budget_id) == {"spent": "1", "held": "0"}


def test_hold_with_invalid_characters_in_its_names_expires_normally(api, clock):
    create_blocking_budget(api, limit_tokens=5000, agent="*", user="*")
    name = "a\0b\ud800" + "c" * 500
    step = make_model_step(agent=name, user=name, model=name, call={"context": {name: name}})
    assert request_hold(api, step)["status"] == "granted"
    advance_tracker_clock(api, clock, 56)
    assert api.get_totals()["input_tokens"] == 1000


@pytest.mark.cluster
def test_running_server_expires_an_unrenewed_hold(tracker):
    budget_id = create_blocking_budget(tracker, 1)
    assert request_hold(tracker, make_step_with_cost(1), ttl_s=1)["status"] == "granted"
    wait_until(lambda: get_balance(tracker, budget_id) == {"spent": "1", "held": "0"})
