from itertools import product

import pytest

from runtab.core.budget import ALL, EACH, BudgetIndex
from tests.support.holds import create_blocking_budget, get_balance, request_hold
from tests.support.steps import as_running, make_agent_step, make_step_with_cost
from tracker.budgets import status
from tracker.budgets.models import Budget
from tracker.runs.models import Run

pytestmark = pytest.mark.usefixtures("clock")


def test_run_budget_reports_its_highest_spending_run_in_progress(api):
    finished_run = make_agent_step("bot")
    running_run = make_agent_step("bot")
    other_agent_run = make_agent_step("other")
    api.send(
        finished_run,
        as_running(running_run),
        as_running(other_agent_run),
        make_step_with_cost(9, finished_run),
        make_step_with_cost(2, running_run),
        make_step_with_cost(5, other_agent_run),
    )
    budget = api.post("/budgets", {"agent": "bot", "period": "run", "limit_usd": 3})
    assert budget.items() >= {"spent": "2", "left": "1", "resets_at": None}.items()
    assert len(api.get(f"/budgets/{budget['id']}/periods")["results"]) == 2


def test_run_budget_with_no_run_in_progress_reports_nothing_held(api):
    budget_id = create_blocking_budget(api, 1, agent="idle", period="run")
    request_hold(api, make_step_with_cost(1))
    assert get_balance(api, budget_id) == {"spent": "0", "held": "0"}


def test_sql_scope_filter_agrees_with_budget_index(api, project):
    api.send(*(make_agent_step(agent, user=user) for agent, user in product("ab", [None, "x", "y"])))
    runs = list(Run.objects.all())
    for agent, user in product([ALL, EACH, "a"], [ALL, EACH, "x"]):
        budget = Budget(project=project, agent=agent, user=user, period="run")
        expected = {run for run in runs if BudgetIndex([budget]).find_covering(run.agent, run.user, {})}
        assert expected
        assert set(status.find_covered_runs(budget)) == expected
