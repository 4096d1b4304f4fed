import pytest

from tests.support.api import Api
from tests.support.steps import make_step_with_cost
from tracker.accounts.models import Project
from tracker.accounts.project_lock import lock_project_for_policy_change
from tracker.budgets import services
from tracker.budgets.models import Counter
from tracker.common.timestamps import DAY_US, now_us
from tracker.ledger.verify import find_mismatches
from tracker.usage import rollups

pytestmark = pytest.mark.usefixtures("clock")


@pytest.fixture
def past_spend(api, clock):
    api.send(make_step_with_cost(8, agent="bot", start_us=now_us() - 40 * DAY_US))
    api.send(make_step_with_cost(4, agent="bot", user="acme", start_us=now_us() - DAY_US))
    rollups.merge_pending_deltas()
    api.send(make_step_with_cost(2, agent="bot", user="zeta"), make_step_with_cost(1, agent="other"))


@pytest.mark.parametrize(
    ("scope", "spent"),
    [
        ({"period": "hour"}, "3"),
        ({"period": "day", "agent": "other"}, "1"),
        ({"period": "week", "agent": "*"}, "6"),
        ({"period": "month", "user": "*"}, "4"),
        ({"period": "month", "agent": "*", "user": "zeta"}, "2"),
        ({"period": "total", "agent": None}, "15"),
    ],
)
def test_new_budget_counts_the_spend_already_in_its_period(api, past_spend, scope, spent):
    assert api.post("/budgets", {"limit_usd": "$20", **scope})["spent"] == spent
    assert not list(find_mismatches())


def test_budget_lifecycle_is_recorded_in_the_audit_log(api, past_spend):
    created = api.post("/budgets", {"agent": " bot ", "period": "Day", "limit_usd": "5"})
    assert created.items() >= {"agent": "bot", "action": "alert", "limit_usd": "5", "held": "0", "left": "3"}.items()
    assert created["resets_at"] == "2026-06-18T00:00:00Z"
    assert api.get("/budgets") == {"results": [created], "next": None}

    updated = api.patch(f"/budgets/{created['id']}", {"period": "total", "limit_tokens": "500k", "action": "stop"})
    assert updated.items() >= {"agent": "bot", "limit_usd": None, "limit_tokens": 500_000, "spent": 3300}.items()
    assert not list(find_mismatches())

    api.delete(f"/budgets/{created['id']}")
    assert api.get("/budgets") == {"results": [], "next": None}
    entries = api.get("/audit", budget_id=created["id"])["results"]
    assert {entry["actor"] for entry in entries} == {f"key {api.key[:10]}"}
    assert [entry["summary"] for entry in entries] == [
        "deleted the budget of 500,000 tokens in total for bot",
        "changed the budget of $5.00 per day for bot: to 500,000 tokens in total for bot; action from alert to stop",
        "set a budget of $5.00 per day for bot, action alert",
    ]


def test_new_budget_lists_past_periods_newest_first(api, past_spend):
    budget = api.post("/budgets", {"agent": "bot", "period": "day", "limit_usd": 1})
    periods = api.get(f"/budgets/{budget['id']}/periods")["results"]
    assert [(period["starts_at"][:10], period["spent"]) for period in periods] == [
        ("2026-06-17", "2"),
        ("2026-06-16", "4"),
        ("2026-05-08", "8"),
    ]


def test_new_budget_marks_only_its_current_period_for_alert_evaluation(api, past_spend):
    api.post("/budgets", {"agent": "bot", "period": "day", "limit_usd": 1})
    assert [counter.cost_nanos for counter in Counter.objects.filter(unevaluated_change_count__gt=0)] == [2 * 10**9]


def test_time_zone_change_moves_period_boundaries(api, project):
    api.send(make_step_with_cost(1, start_us=now_us() - DAY_US // 2), make_step_with_cost(2))
    rollups.merge_pending_deltas()
    budget = api.post("/budgets", {"period": "day", "limit_usd": 5})
    with lock_project_for_policy_change(project.id) as locked_project:
        Project.objects.filter(id=project.id).update(time_zone="Asia/Tokyo")
        rollups.rebuild_rollups(locked_project)
        services.apply_time_zone_change(project.id)
    moved = api.get(f"/budgets/{budget['id']}")
    assert budget["spent"] == "3"
    assert moved.items() >= {"spent": "2", "resets_at": "2026-06-19T00:00:00+09:00"}.items()
    assert not list(find_mismatches())


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"limit_usd": None}, "either limit_usd or limit_tokens"),
        ({"limit_tokens": 5}, "either limit_usd or limit_tokens"),
        ({"limit_usd": "1,00,0"}, "ambiguous"),
        ({"limit_usd": float("inf")}, "not an amount"),
        ({"limit_usd": "\ud800"}, "not an amount"),
        ({"period": "year"}, "'month'"),
        ({"acton": "stop"}, "acton"),
        ({"agent": "x" * 201}, "200 characters"),
        ({"agent": "\ud800"}, "agent"),
        ({"thresholds": [0]}, "thresholds"),
    ],
)
def test_invalid_budget_is_rejected_with_its_cause(api, fields, cause):
    response = api.request("post", "/budgets", {"period": "day", "limit_usd": 5, **fields})
    assert response.status_code == 422
    assert cause in response.text


def test_budget_access_depends_on_key_scope_and_project(api, project):
    path = f"/budgets/{api.post('/budgets', {'period': 'day', 'limit_usd': 5})['id']}"
    clients = {
        "read": Api(project, "read"),
        "ingest": Api(project, "ingest"),
        "other project": Api(Project.objects.create(name="other")),
    }

    def get_status_codes(method):
        return {name: client.request(method, path).status_code for name, client in clients.items()}

    assert get_status_codes("get") == {"read": 200, "ingest": 403, "other project": 404}
    assert get_status_codes("delete") == {"read": 403, "ingest": 403, "other project": 404}


def test_out_of_range_budget_id_returns_404(api):
    assert api.request("get", f"/budgets/{10**30}").status_code == 404


@pytest.mark.parametrize("scope", ["read", "ingest"])
@pytest.mark.parametrize("path", ["/controls", f"/runs/{'0' * 32}/stop", "/approvals/1/deny"])
def test_controls_require_an_admin_key(project, path, scope):
    assert Api(project, scope).request("post", path, {}).status_code == 403
