import pytest

from tests.support.api import Api
from tests.support.holds import request_hold
from tests.support.steps import as_running, make_step_with_cost
from tracker.accounts.models import Project
from tracker.ledger import expiry

pytestmark = pytest.mark.usefixtures("clock")


@pytest.fixture
def exhausted_budget_id(api, clock):
    """A daily `pause` budget of $1 for each agent, which `bot` has spent."""
    api.send(make_step_with_cost(1, agent="bot"))
    fields = {"agent": "*", "period": "day", "limit_usd": 1, "action": "pause", "pause_timeout_s": 60}
    return api.post("/budgets", fields)["id"]


@pytest.fixture
def approval_path(api, exhausted_budget_id):
    return f"/approvals/{request_hold(api, make_step_with_cost('0.5'))['approval_id']}"


def list_approval_statuses(api):
    return [approval["status"] for approval in api.get("/approvals")["results"]]


def test_paused_calls_share_one_approval(api, exhausted_budget_id):
    first = request_hold(api, make_step_with_cost("0.5"))
    second = request_hold(api, make_step_with_cost("0.5"))
    assert first["status"] == "paused"
    assert second["approval_id"] == first["approval_id"]


def test_grant_in_another_unit_is_rejected(api, approval_path):
    assert api.request("post", f"{approval_path}/grant", {"amount": "2k tokens"}).status_code == 422


def test_approval_is_not_found_from_another_project(approval_path):
    other_api = Api(Project.objects.create(name="other"))
    assert other_api.request("post", f"{approval_path}/deny").status_code == 404


def test_approval_is_decided_only_once(api, approval_path):
    api.post(f"{approval_path}/grant", {"amount": "$2"})
    assert api.request("post", f"{approval_path}/grant", {"amount": "$2"}).status_code == 409


def test_grant_is_recorded_with_its_actor(api, approval_path):
    assert api.post(f"{approval_path}/grant", {"amount": "$2"})["decided_by"] == f"key {api.key[:10]}"
    assert api.get("/audit")["results"][0]["summary"].startswith("granted $2.00 more")


def test_grant_raises_the_limit_of_only_its_agent_and_period(api, exhausted_budget_id, approval_path, clock):
    api.post(f"{approval_path}/grant", {"amount": "$2"})
    assert request_hold(api, make_step_with_cost(2))["status"] == "granted"
    assert api.get(f"/budgets/{exhausted_budget_id}").items() >= {"granted": "2", "held": "2", "left": "0"}.items()
    assert request_hold(api, make_step_with_cost(2, agent="other"))["status"] == "paused"
    clock.shift(24 * 3600)
    assert request_hold(api, make_step_with_cost(2))["status"] == "paused"


def test_denial_applies_until_the_limit_changes(api, exhausted_budget_id, approval_path):
    api.post(f"{approval_path}/deny")
    assert request_hold(api, make_step_with_cost(1)).items() >= {"status": "refused", "reason": "denied"}.items()
    api.patch(f"/budgets/{exhausted_budget_id}", {"limit_usd": "1.5"})
    assert request_hold(api, make_step_with_cost(1))["status"] == "paused"
    api.patch(f"/budgets/{exhausted_budget_id}", {"limit_usd": 2})
    assert request_hold(api, make_step_with_cost(1))["status"] == "granted"
    assert list_approval_statuses(api) == ["withdrawn", "denied"]


def test_expired_approval_refuses_only_the_calls_that_waited_for_it(api, exhausted_budget_id, clock):
    waiting_step = make_step_with_cost(1)
    approval_id = request_hold(api, waiting_step)["approval_id"]
    clock.shift(61)
    assert request_hold(api, make_step_with_cost(1))["status"] == "paused"
    response = request_hold(api, waiting_step, approval_id=approval_id)
    assert response.items() >= {"status": "refused", "reason": "timeout"}.items()
    clock.shift(61)
    expiry.expire_holds_and_approvals()
    assert list_approval_statuses(api) == ["expired", "expired"]


def test_no_approval_is_created_for_a_call_that_another_budget_refuses(api, exhausted_budget_id):
    api.post("/budgets", {"period": "total", "limit_usd": 1, "action": "stop"})
    assert request_hold(api, make_step_with_cost(1))["status"] == "refused"
    assert list_approval_statuses(api) == []


def test_stopping_a_run_withdraws_only_its_own_approval(api):
    api.post("/budgets", {"period": "run", "limit_usd": 1, "action": "pause"})
    stopped_step = make_step_with_cost(2)
    request_hold(api, stopped_step)
    request_hold(api, make_step_with_cost(2))
    api.send(as_running(stopped_step))
    api.post(f"/runs/{stopped_step['trace_id']}/stop")
    assert list_approval_statuses(api) == ["pending", "withdrawn"]
