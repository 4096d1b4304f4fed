import pytest

from tests.support.alerts import list_open_alerts
from tests.support.holds import create_blocking_budget, request_hold
from tests.support.steps import make_step_with_cost
from tracker.budgets.approvals import withdraw_stale_approvals
from tracker.ledger.verify import find_mismatches

pytestmark = pytest.mark.usefixtures("clock")


def request_status(api, usd, **fields):
    step = make_step_with_cost(usd, **fields)
    return request_hold(api, step, tags=fields.get("tags", []))["status"]


@pytest.mark.parametrize("period", ["day", "run"])
@pytest.mark.parametrize(
    ("default_scope", "exception_scope", "excepted_call", "other_call"),
    [
        ({"user": "*"}, {"user": "acme"}, {"user": "acme"}, {"user": "zed"}),
        ({"agent": "*"}, {"agent": "batch-*"}, {"agent": "batch-1"}, {"agent": "chat"}),
        ({"agent": "batch-*"}, {"agent": "batch-big"}, {"agent": "batch-big"}, {"agent": "batch-1"}),
        ({"tag": "team:*"}, {"tag": "team:core"}, {"tags": ["team:core"]}, {"tags": ["team:web"]}),
        ({"agent": "bot", "user": "*"}, {"user": "acme"}, {"user": "acme"}, {"user": "zed"}),
    ],
)
def test_exception_replaces_its_default_within_its_scope(
    api, period, default_scope, exception_scope, excepted_call, other_call
):
    default_id = create_blocking_budget(api, "5", name="default", period=period, **default_scope)
    exception_id = create_blocking_budget(api, "100", overrides="default", period=period, **exception_scope)
    assert request_status(api, 101, **excepted_call) == "refused"
    assert request_status(api, 50, **excepted_call) == "granted"
    assert request_status(api, 6, **other_call) == "refused"

    api.send(make_step_with_cost(50, **{"agent": "bot"} | excepted_call))
    assert list_open_alerts(api) == []
    assert api.get(f"/budgets/{default_id}")["spent"] == "0"
    [period_out] = api.get(f"/budgets/{default_id}/periods")["results"]
    assert (period_out["limit"], period_out["overridden_by"]) == (None, exception_id)
    assert list(find_mismatches()) == []

    api.delete(f"/budgets/{exception_id}")
    assert request_status(api, 6, **excepted_call) == "refused"


def test_per_run_default_for_the_project_takes_exceptions_of_any_scope(api):
    create_blocking_budget(api, "1", name="default", period="run")
    create_blocking_budget(api, "10", overrides="default", period="run", tag="env:prod")
    assert [request_status(api, 5, tags=[tag]) for tag in ("env:prod", "env:dev")] == ["granted", "refused"]
    api.send(make_step_with_cost(5, tags=["env:prod"]))
    assert list_open_alerts(api) == []


def test_exception_ends_the_alerts_requests_and_denials_of_its_default(api):
    default_id = create_blocking_budget(api, "5", user="*", action="pause")
    api.send(make_step_with_cost(5, user="acme"))
    pending_id = request_hold(api, make_step_with_cost(1, user="acme"))["approval_id"]
    denied_id = request_hold(api, make_step_with_cost(6, user="zed"))["approval_id"]
    api.post(f"/approvals/{denied_id}/deny")
    assert {alert["kind"] for alert in list_open_alerts(api)} == {"threshold", "paused"}

    acme_id, _ = [create_blocking_budget(api, "100", user=user, overrides=default_id) for user in ("acme", "zed")]
    withdraw_stale_approvals()
    assert api.get(f"/approvals/{pending_id}")["status"] == "withdrawn"
    assert api.get(f"/budgets/{default_id}")["conditions"] == []
    assert list_open_alerts(api) == []

    api.delete(f"/budgets/{acme_id}")
    api.send(make_step_with_cost(1, user="acme"))
    assert [alert["facts"]["user"] for alert in list_open_alerts(api)] == ["acme"]


def test_finished_periods_keep_the_exceptions_that_they_had(api, clock):
    default_id = create_blocking_budget(api, "5", name="default", user="*")
    api.send(make_step_with_cost(1, user="acme"))
    clock.shift(86_400)
    exception_id = create_blocking_budget(api, "100", user="acme", overrides="default")
    api.send(make_step_with_cost(50, user="acme"))
    clock.shift(86_400)
    api.delete(f"/budgets/{exception_id}")
    periods = api.get(f"/budgets/{default_id}/periods")["results"]
    assert [(period["spent"], period["limit"]) for period in periods] == [("50", None), ("1", "5")]
    assert list_open_alerts(api) == []


def test_default_shows_its_highest_spender_that_has_no_exception(api):
    default_id = create_blocking_budget(api, "5", name="default", agent="*")
    create_blocking_budget(api, "100", agent="batch-*", overrides="default")
    api.send(make_step_with_cost(1, agent="chat"), *(make_step_with_cost(9, agent=f"batch-{n}") for n in range(5)))
    assert api.get(f"/budgets/{default_id}")["spent"] == "1"
    assert [period["agent"] for period in api.get(f"/budgets/{default_id}/periods", q="CHA")["results"]] == ["chat"]


def test_alert_only_exception_is_published_but_never_enforced(api):
    default_id = create_blocking_budget(api, "5", name="default", user="*")
    create_blocking_budget(api, "6", user="acme", overrides="default", action="alert")
    assert request_status(api, 50, user="acme") == "granted"
    published = [(budget["overrides"], budget["on_outage"]) for budget in api.get("/policy")["budgets"]]
    assert published == [(None, "stop"), (default_id, "continue")]


def test_exception_follows_a_renamed_default_and_outlives_a_deleted_one(api):
    default_id = create_blocking_budget(api, "5", name="default", user="*")
    exception_id = create_blocking_budget(api, "100", user="acme", overrides="default")
    api.patch(f"/budgets/{default_id}", {"name": "customers"})
    assert api.get(f"/budgets/{exception_id}")["overrides"] == "customers"
    assert [budget["id"] for budget in api.get("/budgets", q="ACME")["results"]] == [exception_id]
    assert api.get("/budgets", limit=1)["next"] == 1

    response = api.request("patch", f"/budgets/{default_id}", {"user": None})
    assert response.status_code == 422
    assert "The exception of $100.00 per day for the project, end user acme would be invalid" in response.text
    api.delete(f"/budgets/{default_id}")
    assert api.get(f"/budgets/{exception_id}")["overrides"] is None
    assert api.post("/budgets", {"name": "customers", "period": "day", "limit_usd": 1})["name"] == "customers"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "teams"}, "name: Another budget has the name 'teams'."),
        ({"tag": "team:core", "overrides": "team"}, "No budget has the name 'team'. Did you mean 'teams'?"),
        ({"tag": "team:core", "overrides": 10**30}, "No budget has the id"),
        ({"tag": "team:core", "overrides": "shared"}, "shared is one shared limit."),
        ({"tag": "env:prod", "overrides": "teams"}, "teams has the tag key team, and this budget has env."),
        ({"tag": "team:core", "user": "acme", "overrides": "teams"}, "teams counts all end users together"),
        ({"tag": "team:core", "agent": "other", "overrides": "teams"}, "so this budget would replace nothing."),
        ({"overrides": "teams"}, "This budget would replace all of teams."),
    ],
)
def test_invalid_name_or_exception_is_rejected(api, fields, message):
    create_blocking_budget(api, "5", name="teams", tag="team:*", agent="bot")
    create_blocking_budget(api, "5", name="shared")
    response = api.request("post", "/budgets", {"period": "day", "limit_usd": 1, **fields})
    assert response.status_code == 422
    assert message in response.json()["detail"]
