import pytest

from tests.support.holds import create_blocking_budget
from tests.support.steps import make_step_with_cost
from tracker.accounts.project_lock import lock_project
from tracker.budgets import counters

pytestmark = pytest.mark.usefixtures("clock")


def test_counter_changed_after_being_read_stays_unevaluated(api, project):
    create_blocking_budget(api, 5, agent="*")
    api.send(make_step_with_cost(1, agent="changed"), make_step_with_cost(1, agent="unchanged"))
    evaluated = counters.list_unevaluated_counters(project.id, 10)
    assert {counter.agent for counter in evaluated} == {"changed", "unchanged"}
    api.send(make_step_with_cost(1, agent="changed"))
    with lock_project(project.id) as locked_project:
        counters.mark_counters_evaluated(locked_project, evaluated)
    assert [counter.agent for counter in counters.list_unevaluated_counters(project.id, 10)] == ["changed"]
