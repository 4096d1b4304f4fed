"""Which calls a budget on an agent counts: those of its sub-agents, and those of agents with a prefix."""

from itertools import permutations

import pytest

from tests.support.holds import create_blocking_budget, get_balance, request_hold
from tests.support.steps import as_running, make_agent_step, make_step_with_cost
from tracker.budgets.models import Budget
from tracker.ledger.verify import find_mismatches

pytestmark = pytest.mark.usefixtures("clock")


def make_nested_run():
    """Return the steps of planner > worker > planner, in which each level spends $0.10."""
    planner = make_agent_step("planner")
    worker = make_agent_step("worker", planner)
    inner_planner = make_agent_step("planner", worker)
    agents = [planner, worker, inner_planner]
    return agents, [make_step_with_cost("0.1", agent) for agent in agents]


def get_spend_by_agent(api, budget_id):
    periods = api.get(f"/budgets/{budget_id}/periods")["results"]
    return {period["agent"]: period["spent"] for period in periods if period["spent"] != "0"}


@pytest.mark.parametrize("order", list(permutations(range(4)))[::3])
def test_agent_is_charged_once_for_each_call_inside_it_in_any_arrival_order(api, order):
    existing_ids = [create_blocking_budget(api, 1, agent=agent) for agent in ("*", None)]
    agents, calls = make_nested_run()
    batches = [[agent] for agent in agents] + [calls]
    for index in order:
        api.send(*batches[index])
    later_ids = [create_blocking_budget(api, 1, agent=agent) for agent in ("*", None)]
    for each_agent_id, project_id in (existing_ids, later_ids):
        assert get_spend_by_agent(api, each_agent_id) == {"planner": "0.3", "worker": "0.2"}
        assert get_spend_by_agent(api, project_id) == {None: "0.3"}
    assert list(find_mismatches()) == []


def test_budget_without_sub_agents_counts_only_own_calls_until_it_is_changed(api, project):
    budget = Budget.objects.create(project=project, agent="planner", period="day", unit="usd", limit=10**9)
    agents, calls = make_nested_run()
    api.send(*agents, *calls)
    assert get_balance(api, budget.id)["spent"] == "0.2"
    assert api.patch(f"/budgets/{budget.id}", {"limit_usd": 2})["sub_agents"] is False
    assert api.patch(f"/budgets/{budget.id}", {"sub_agents": True})["spent"] == "0.3"


def test_sub_agent_call_is_held_and_settled_before_its_ancestors_arrive(api):
    budget_id = create_blocking_budget(api, 1, agent="planner")
    first, second = (make_step_with_cost("0.6", agent="worker") for _ in range(2))
    assert request_hold(api, first, enclosing_agents=["planner"])["status"] == "granted"
    assert get_balance(api, budget_id) == {"spent": "0", "held": "0.6"}
    assert request_hold(api, second, enclosing_agents=["planner"])["status"] == "wait"
    api.send(first)
    assert request_hold(api, second, enclosing_agents=["planner"])["status"] == "refused"
    assert request_hold(api, second)["status"] == "granted"


def test_joined_run_is_held_under_the_agents_of_its_stored_parent(api):
    create_blocking_budget(api, "0.5", agent="planner")
    (planner, worker, _), _ = make_nested_run()
    api.send(as_running(planner), as_running(worker))
    call = make_step_with_cost("0.6", worker, agent="remote")
    assert request_hold(api, call, joined=True, ancestors=[worker["id"]])["status"] == "refused"


@pytest.mark.parametrize("period", ["day", "run"])
def test_prefix_budget_limits_each_agent_with_the_prefix(api, period):
    agents = ["crawl-a", "crawl-b", "Crawl-c", "crawler"]
    api.send(*(make_step_with_cost("0.1", agent=agent) for agent in agents))
    budget_id = create_blocking_budget(api, "0.5", agent="crawl-*", period=period)
    assert [entry["spent"] for entry in api.get(f"/budgets/{budget_id}/periods")["results"]] == ["0.1", "0.1"]
    statuses = [request_hold(api, make_step_with_cost("0.6", agent=agent))["status"] for agent in agents]
    assert statuses == ["refused", "refused", "granted", "granted"]
    assert list(find_mismatches()) == []
