"""Edits, deletion, decisions and stops leave no stale request, open alert or dead link."""

import re

import pytest

from tests.support.alerts import evaluate_alerts, list_open_alerts
from tests.support.holds import create_blocking_budget, request_hold
from tests.support.pages import get_page_url, sign_in_as
from tests.support.steps import as_running, make_agent_step, make_step_with_cost
from tracker.alerts.models import Alert
from tracker.common.timestamps import now_us
from tracker.ledger import expiry


@pytest.fixture
def budget_id(api, clock):
    return create_blocking_budget(api, 1, action="pause", user="*", pause_timeout_s=86_400, thresholds=[])


def make_planner_step(root):
    return make_agent_step("planner", root, id="a" * 16)


@pytest.fixture
def root(api, budget_id):
    step = make_agent_step(user="acme")
    api.send(as_running(step), as_running(make_planner_step(step)), make_step_with_cost("0.9", step))
    return step


def request_call(api, root, usd="0.22342"):
    return request_hold(api, make_step_with_cost(usd, root, agent="helper", user="acme"))


@pytest.fixture
def approval_id(api, root):
    response = request_call(api, root)
    evaluate_alerts()
    return response["approval_id"]


def list_condition_codes(api, budget_id):
    return [condition["code"] for condition in api.get(f"/budgets/{budget_id}")["conditions"]]


@pytest.mark.parametrize(
    "event",
    ["stop", "suspend caller", "suspend parent", "suspend intermediate", "edit", "delete", "run ends", "period ends"],
)
def test_request_is_withdrawn_and_its_alert_resolved(api, clock, project, budget_id, root, approval_id, event):
    expiry.expire_holds_and_approvals()
    assert [alert["kind"] for alert in list_open_alerts(api)] == ["paused"]
    clock.shift(4 * 3600 if event == "period ends" else 1)
    {
        "stop": lambda: api.post(f"/runs/{root['trace_id']}/stop"),
        "suspend caller": lambda: api.post("/controls", {"agent": "helper", "suspended": True}),
        "suspend parent": lambda: api.post("/controls", {"agent": "bot", "suspended": True}),
        "suspend intermediate": lambda: api.post("/controls", {"agent": "planner", "suspended": True}),
        "edit": lambda: api.patch(f"/budgets/{budget_id}", {"period": "week"}),
        "delete": lambda: api.delete(f"/budgets/{budget_id}"),
        "run ends": lambda: api.send(make_planner_step(root), root | {"status": "cancelled", "end_us": now_us()}),
        "period ends": lambda: None,
    }[event]()
    if event.endswith("ends"):
        expiry.expire_holds_and_approvals()
    assert api.get(f"/approvals/{approval_id}")["status"] == "withdrawn"
    assert list_open_alerts(api) == []
    assert sign_in_as(project).get(Alert.objects.get().link).status_code == 200


def test_next_run_gets_its_own_request_and_alert_after_a_stop(api, root, approval_id):
    api.post(f"/runs/{root['trace_id']}/stop")
    next_approval_id = request_call(api, make_agent_step())["approval_id"]
    assert [alert["facts"]["approval_id"] for alert in list_open_alerts(api)] == [next_approval_id] != [approval_id]


def test_deleted_budget_limits_nothing_and_its_page_says_so(api, project, budget_id, root, approval_id):
    admin = sign_in_as(project)
    url = get_page_url("budget", project, budget_id)
    assert "paused under it will go on" in admin.get(url).text
    api.delete(f"/budgets/{budget_id}")
    assert "This budget was deleted" in admin.get(url).text
    assert api.request("get", f"/budgets/{budget_id}").status_code == 404
    assert api.get("/budgets")["results"] == []
    assert request_call(api, root)["status"] == "granted"


@pytest.mark.parametrize(("later_usd", "expected_grant"), [(0, "0.13"), ("0.05", "0.18"), ("20.0001", "20.13")])
def test_stated_minimum_grant_is_enough(api, project, root, approval_id, later_usd, expected_grant):
    api.send(make_step_with_cost(later_usd, root))
    admin = sign_in_as(project)
    url = get_page_url("approval", project, approval_id)
    amount = re.search(r"at least (\S+) more", admin.get(url).text)[1]
    assert amount == f"${expected_grant}"
    assert f"It needs {amount} more" in admin.get(get_page_url("budgets", project)).text
    assert api.get(f"/approvals/{approval_id}")["minimum_grant"] == expected_grant
    admin.post(url, {"amount": amount})
    assert request_call(api, root)["status"] == "granted"


def test_denial_is_shown_and_can_be_undone(api, project, budget_id, root, approval_id):
    admin = sign_in_as(project)
    assert list_condition_codes(api, budget_id) == ["paused"]
    api.post(f"/approvals/{approval_id}/deny")
    assert request_call(api, root)["reason"] == "denied"
    assert list_condition_codes(api, budget_id) == ["denied"]
    undo_url = get_page_url("approval_undo", project, approval_id)
    for url in (get_page_url("budgets", project), get_page_url("budget", project, budget_id)):
        assert undo_url in admin.get(url).text

    assert "undid the decision" in admin.post(undo_url, follow=True).text
    assert list_condition_codes(api, budget_id) == []
    response = request_call(api, root)
    assert response["status"] == "paused"
    assert [alert["facts"]["approval_id"] for alert in list_open_alerts(api)] == [response["approval_id"]]


def test_undone_grant_no_longer_raises_limit(api, budget_id, root, approval_id):
    api.post(f"/approvals/{approval_id}/grant", {"amount": "500"})
    assert [api.post(f"/approvals/{approval_id}/undo")["status"] for _ in range(2)] == ["undone", "undone"]
    assert api.get(f"/budgets/{budget_id}")["granted"] == "0"
    assert request_call(api, root)["status"] == "paused"


@pytest.mark.parametrize("decision", ["grant", "deny"])
def test_decision_of_finished_period_cannot_be_undone(api, clock, budget_id, approval_id, decision):
    api.post(f"/approvals/{approval_id}/{decision}", {"amount": "1"})
    clock.shift(24 * 3600)
    assert api.request("post", f"/approvals/{approval_id}/undo").status_code == 409
    assert list_condition_codes(api, budget_id) == []


def test_request_and_decision_name_the_end_user(api, project, approval_id):
    assert Alert.objects.get().title.startswith("helper is paused for end user acme at $0.90")
    assert "for end user acme" in sign_in_as(project).get(get_page_url("approval", project, approval_id)).text
    assert api.post(f"/approvals/{approval_id}/grant", {"amount": "2"})["user"] == "acme"
    assert api.get("/audit")["results"][0]["summary"].startswith("granted $2.00 more for end user acme")
