import pytest

from tests.support.alerts import evaluate_alerts, list_open_alerts
from tests.support.holds import advance_tracker_clock, create_blocking_budget, get_balance, request_hold
from tests.support.steps import as_running, make_agent_step, make_step_with_cost
from tracker.ledger.verify import find_mismatches
from tracker.usage import tags as tag_register

pytestmark = pytest.mark.usefixtures("clock")


def hold_cost(api, usd, tags=(), parent=None, **fields):
    step = make_step_with_cost(usd, parent, tags=list(tags), **fields)
    return step, request_hold(api, step, tags=list(tags))


def get_spent_by(api, budget_id, field):
    return {period[field]: period["spent"] for period in api.get(f"/budgets/{budget_id}/periods")["results"]}


def test_tag_budget_is_shared_by_agents_and_ignores_other_tags(api):
    budget_id = create_blocking_budget(api, "1", tag="team:core")
    step, response = hold_cost(api, "0.6", ["team:core", "env:prod"], agent="ada")
    assert response["status"] == "granted"
    assert hold_cost(api, "0.6", ["team:core"], agent="bob")[1]["status"] == "wait"
    for tags in ([], ["team:core2"], ["subteam:core"], ["team:core", "team:web"]):
        assert hold_cost(api, "5", tags)[1]["status"] == "granted", tags
    assert get_balance(api, budget_id) == {"spent": "0", "held": "0.6"}

    api.send(step)
    refusal = hold_cost(api, "0.6", [" team : core "], agent="bob")[1]
    assert (refusal["status"], refusal["budget"]) == ("refused", "$1.00 per day for tag team:core")
    assert get_balance(api, budget_id) == {"spent": "0.6", "held": "0"}


def test_counters_equal_a_rebuild_whenever_tags_arrive(api):
    scopes = [{"tag": "team:*"}, {"tag": "team:*", "agent": "boss", "user": "*"}, {"tag": "team:core", "agent": "*"}]
    early_ids = [create_blocking_budget(api, "100", **scope) for scope in scopes]
    root = make_agent_step("boss", tags=["team:core"], user="acme")
    worker = make_agent_step("worker", root)
    api.send(make_step_with_cost(1, worker), make_step_with_cost(2, worker, tags=["team:web"]))
    api.send(worker, make_step_with_cost(4, agent="boss"))
    api.send(root)
    late_ids = [create_blocking_budget(api, "100", **scope) for scope in scopes]
    for each_team_id, delegated_id, each_agent_id in (early_ids, late_ids):
        assert get_spent_by(api, each_team_id, "tag") == {"team:core": "1", "team:web": "2"}
        assert get_spent_by(api, delegated_id, "tag") == {"team:core": "1", "team:web": "2"}
        assert get_spent_by(api, each_agent_id, "agent").items() >= {"worker": "1", "boss": "1"}.items()
    assert list(find_mismatches()) == []


def test_expired_hold_is_charged_to_its_tag(api, clock):
    budget_id = create_blocking_budget(api, "1", tag="team:*")
    hold_cost(api, "0.6", ["team:core"])
    advance_tracker_clock(api, clock, 80)
    assert get_balance(api, budget_id) == {"spent": "0.6", "held": "0"}


def test_joined_call_is_held_and_charged_under_the_tags_of_its_stored_ancestor(api):
    budget_id = create_blocking_budget(api, "1", tag="team:core")
    root = as_running(make_agent_step("boss", tags=["team:core"]))
    api.send(root)
    step = make_step_with_cost("0.6", make_agent_step("worker", root), agent="worker")
    assert request_hold(api, step, joined=True, ancestors=[root["id"]])["status"] == "granted"
    assert get_balance(api, budget_id) == {"spent": "0", "held": "0.6"}
    api.send(step)
    assert get_balance(api, budget_id) == {"spent": "0.6", "held": "0"}
    assert list(find_mismatches()) == []


@pytest.mark.parametrize(
    ("limit_name", "budget_tag"),
    [("MAX_NEW_KEYS_PER_DAY", "team:core"), ("MAX_NEW_KEYS_PER_DAY", "team:*"), ("MAX_VALUES_PER_KEY", "team:core")],
)
def test_tag_limits_do_not_remove_a_call_from_its_budget(api, monkeypatch, limit_name, budget_tag):
    monkeypatch.setattr(tag_register, limit_name, 0)
    budget_id = create_blocking_budget(api, "1", tag=budget_tag)
    api.send(make_step_with_cost("0.6", tags=["team:core", "request:1"]))
    assert hold_cost(api, "0.6", ["team:core"])[1]["status"] == "refused"
    assert get_balance(api, budget_id) == {"spent": "0.6", "held": "0"}
    assert "1" not in api.get_groups("tag:request")


def test_joined_call_is_held_and_charged_under_the_end_user_of_its_stored_ancestor(api):
    budget_id = create_blocking_budget(api, "1", user="*")
    root = as_running(make_agent_step("boss", user="acme"))
    api.send(root)
    worker = make_agent_step("worker", root)
    first, second = (make_step_with_cost("0.6", worker, agent="worker") for _ in range(2))
    assert request_hold(api, first, joined=True, ancestors=[root["id"]])["status"] == "granted"
    assert hold_cost(api, "0.6", user="acme")[1]["status"] == "wait"
    api.send(first)
    assert request_hold(api, second, joined=True, ancestors=[root["id"]])["status"] == "refused"
    api.send(worker)
    assert get_spent_by(api, budget_id, "user") == {"acme": "0.6"}
    assert list(find_mismatches()) == []


def test_key_binding_decides_holds_and_is_in_the_policy(api):
    create_blocking_budget(api, "1", tag="team:core", user="acme")
    key = api.post("/keys", {"name": "core", "scope": "ingest", "user": "acme", "tags": {"team": "core"}})["key"]
    api.client.defaults["HTTP_AUTHORIZATION"] = f"Bearer {key}"
    assert hold_cost(api, "2", ["team:web"], user="other")[1]["status"] == "refused"
    policy = api.get("/policy")
    assert (policy["bound_user"], policy["bound_tags"]) == ("acme", ["team:core"])
    context_path = f"/contexts?trace_id={'1' * 32}&span_id={'2' * 16}"
    api.request("post", context_path, {"agents": ["bot"], "limits": [], "user": "other", "tags": ["team:web"]})
    context = api.request("get", context_path).json()
    assert (context["user"], context["tags"]) == ("acme", ["team:core"])


def test_grant_raises_the_limit_of_one_tag_value(api):
    create_blocking_budget(api, "1", tag="team:*", action="pause")
    approval_id = hold_cost(api, "2", ["team:core"])[1]["approval_id"]
    [alert] = evaluate_alerts()
    assert "paused under team:core" in alert.title
    assert api.post(f"/approvals/{approval_id}/grant", {"amount": "1"})["tag"] == "team:core"
    assert hold_cost(api, "2", ["team:core"])[1]["status"] == "granted"
    assert hold_cost(api, "2", ["team:web"])[1]["status"] == "paused"


def test_tag_values_share_a_threshold_alert_that_resolves_with_a_higher_limit(api):
    budget_id = create_blocking_budget(api, "1", tag="team:*")
    api.send(make_step_with_cost(1, tags=["team:core"]))
    [alert] = list_open_alerts(api)
    assert alert["title"] == "Tag team:core has reached 100% of its daily budget: $1.00 of $1.00"
    api.send(make_step_with_cost(1, tags=["team:web"]))
    [alert] = list_open_alerts(api)
    assert alert["title"] == "2 values of the tag team have reached 100% of their daily budget of $1.00"
    api.patch(f"/budgets/{budget_id}", {"limit_usd": "10"})
    assert list_open_alerts(api) == []


def test_finished_period_keeps_its_tag(api, clock):
    budget_id = create_blocking_budget(api, "5", tag="team:core")
    api.send(make_step_with_cost(1, tags=["team:core"]), make_step_with_cost(2, tags=["team:web"]))
    clock.shift(2 * 86_400)
    api.patch(f"/budgets/{budget_id}", {"tag": "team:web"})
    assert get_spent_by(api, budget_id, "tag") == {"team:core": "1"}


def test_per_run_tag_budget_limits_the_tagged_part_of_each_run(api):
    budget_id = create_blocking_budget(api, "1", tag="env:dev", period="run")
    root = as_running(make_agent_step())
    api.send(root, make_step_with_cost(5, root), make_step_with_cost("0.9", root, tags=["env:dev"]))
    assert hold_cost(api, "0.2", ["env:dev"], root)[1]["status"] == "refused"
    assert hold_cost(api, "0.1", ["env:dev"], root)[1]["status"] == "granted"
    assert hold_cost(api, "0.2", [], root)[1]["status"] == "granted"
    assert hold_cost(api, "0.2", ["env:dev"])[1]["status"] == "granted"
    assert get_balance(api, budget_id) == {"spent": "0.9", "held": "0.1"}
    assert [alert.facts["threshold"] for alert in evaluate_alerts()] == [80]


def test_per_run_budget_limits_an_agent_that_runs_as_a_sub_agent(api):
    budget_id = create_blocking_budget(api, "1", agent="worker", period="run")
    root = as_running(make_agent_step("boss"))
    worker = as_running(make_agent_step("worker", root))
    helper = as_running(make_agent_step("helper", worker))
    api.send(root, worker, helper, make_step_with_cost(5, root), make_step_with_cost("0.7", helper))

    def request_status(usd, parent, enclosing_agents):
        step = make_step_with_cost(usd, parent, agent=parent["agent"])
        return request_hold(api, step, run_agent="boss", enclosing_agents=enclosing_agents)["status"]

    assert request_status("0.4", worker, ["boss"]) == "refused"
    assert request_status("0.2", helper, ["boss", "worker"]) == "granted"
    assert request_status("0.2", worker, ["boss"]) == "wait"
    assert request_status("3", root, []) == "granted"
    assert get_balance(api, budget_id) == {"spent": "0.7", "held": "0.2"}
    assert get_spent_by(api, budget_id, "agent") == {"worker": "0.7"}
    assert api.get(f"/budgets/{budget_id}")["conditions"] == []

    api.send(make_step_with_cost(1, worker))
    assert [alert.title for alert in evaluate_alerts()] == ["A run of worker has used $1.70, over its limit of $1.00"]
    [condition] = api.patch(f"/budgets/{budget_id}", {"sub_agents": False})["conditions"]
    assert condition["code"] == "no_run"
    assert request_status("3", worker, ["boss"]) == "granted"


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        ("team:core", None),
        ("team:*", None),
        ("team:Core", "No call has the tag team:Core. Did you mean team:core?"),
        ("teams:*", "No call has a tag with the key teams. Did you mean team:*?"),
        ("region:eu", "No call has the tag region:eu."),
    ],
)
def test_unmatched_tag_is_a_condition(api, tag, message):
    api.send(make_step_with_cost(1, tags=["team:core"]))
    conditions = api.post("/budgets", {"tag": tag, "period": "day", "limit_usd": 5})["conditions"]
    assert [condition["message"] for condition in conditions] == ([message] if message else [])


@pytest.mark.parametrize("tag", ["team", "team:", ":core", "*:core", "team=core", "*"])
def test_malformed_tag_is_rejected(api, tag):
    response = api.request("post", "/budgets", {"tag": tag, "period": "day", "limit_usd": 5})
    assert response.status_code == 422
    assert "must have the form team:core" in response.text
