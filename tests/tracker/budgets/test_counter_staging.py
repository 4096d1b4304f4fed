import pytest
from django.db import connection

from tests.support.alerts import evaluate_alerts
from tests.support.forms import find_form
from tests.support.holds import create_blocking_budget, request_hold
from tests.support.pages import get_page_url, sign_in_as
from tests.support.steps import make_agent_step, make_model_step, make_step_with_cost
from tracker.accounts.project_lock import get_project_state, lock_project_for_policy_change
from tracker.alerts.models import Alert
from tracker.budgets import counter_staging, counters, declarations, services, validation
from tracker.budgets.models import Budget, Counter
from tracker.ledger.verify import find_mismatches

pytestmark = pytest.mark.usefixtures("clock")


@pytest.fixture(autouse=True)
def record_spend(api, clock, monkeypatch):
    monkeypatch.setattr(counters, "MAX_REBUILT_COUNTERS", 1)
    monkeypatch.setattr(counter_staging, "BATCH_SIZE", 1)
    api.send(make_step_with_cost(1, agent="changed"), make_step_with_cost(2, agent="unchanged"))


def run_before_lock(monkeypatch, action, module=services):
    """Call `action` once, after `module` next stages counters."""

    def run_and_lock(project_id):
        monkeypatch.setattr(module, "lock_project_for_policy_change", lock_project_for_policy_change)
        action()
        return lock_project_for_policy_change(project_id)

    monkeypatch.setattr(module, "lock_project_for_policy_change", run_and_lock)


def get_spend_by_agent(budget):
    return {counter.agent: counter.cost_nanos / 1e9 for counter in budget.counters}


def forbid_rebuilds(monkeypatch):
    monkeypatch.setattr(counters, "rebuild_counters", lambda *_: pytest.fail("Counters were rebuilt under the lock."))


@pytest.mark.parametrize("period", ["total", "month"])
def test_counters_include_changes_made_while_they_were_staged(api, monkeypatch, period):
    late_parent = make_agent_step("parent")
    child = make_step_with_cost(16, late_parent)
    child.pop("agent", None)
    api.send(child)

    def send_steps():
        assert Counter.objects.count() == 3
        assert api.get("/budgets")["results"] == []
        api.send(make_step_with_cost(4, agent="changed"), make_step_with_cost(8, agent="new"), late_parent)

    run_before_lock(monkeypatch, send_steps)
    create_blocking_budget(api, 5, agent="*", period=period)

    assert get_spend_by_agent(Budget.objects.get()) == {"changed": 5, "unchanged": 2, "new": 8, "parent": 16}


def test_edited_budget_is_enforced_before_and_after_its_counters_are_replaced(api, monkeypatch):
    create_blocking_budget(api, 5, agent="*", period="month")
    budget = Budget.objects.get()

    def spend_the_limit():
        api.send(make_step_with_cost(4, agent="changed"))
        assert request_hold(api, make_model_step(agent="changed"))["status"] == "refused"

    forbid_rebuilds(monkeypatch)
    run_before_lock(monkeypatch, spend_the_limit)
    assert api.patch(f"/budgets/{budget.id}", {"period": "total"})["spent"] == "5"
    assert list(find_mismatches()) == []
    counter_staging.purge_unused_counters()

    assert Counter.objects.count() == 2
    assert request_hold(api, make_model_step(agent="changed"))["status"] == "refused"
    assert request_hold(api, make_model_step(agent="unchanged"))["status"] == "granted"
    api.send(make_step_with_cost(3, agent="unchanged"))
    assert get_spend_by_agent(Budget.objects.get()) == {"changed": 5, "unchanged": 5}
    assert request_hold(api, make_model_step(agent="unchanged"))["status"] == "refused"
    evaluate_alerts()
    assert Alert.objects.filter(facts__budget_id=budget.id).exists()

    api.patch(f"/budgets/{budget.id}", {"period": "run"})
    counter_staging.purge_unused_counters()
    assert not Counter.objects.exists()
    assert Budget.with_deleted.count() == 2


def test_edit_form_stages_counters_outside_its_lock(api, project, monkeypatch):
    create_blocking_budget(api, 5, agent="*", period="month")
    budget = Budget.objects.get()
    admin = sign_in_as(project)
    assert admin.get(get_page_url("budget", project, budget.counter_owner_id)).status_code == 404
    form = find_form(admin.get(get_page_url("budget_edit", project, budget.id)), "Save")
    transaction_depths = []
    insert_counters = counter_staging._insert_counters

    def record_depth(*args):
        transaction_depths.append(len(connection.atomic_blocks))
        insert_counters(*args)

    monkeypatch.setattr(counter_staging, "_insert_counters", record_depth)
    assert form.submit(admin, period="total").status_code == 302
    assert transaction_depths == [len(connection.atomic_blocks)]


def test_apply_stages_the_counters_of_new_and_changed_budgets(api, monkeypatch):
    fields = {"agent": "*", "period": "month", "limit_usd": "5"}
    forbid_rebuilds(monkeypatch)
    api.post("/budgets/apply", {"budgets": {"changed": fields}})
    run_before_lock(monkeypatch, lambda: api.send(make_step_with_cost(4, agent="changed")), declarations)
    api.post("/budgets/apply", {"budgets": {name: {**fields, "period": "total"} for name in ("changed", "new")}})

    counter_staging.purge_unused_counters()
    assert [get_spend_by_agent(budget) for budget in Budget.objects.all()] == [{"changed": 5, "unchanged": 2}] * 2
    assert Counter.objects.count() == 4


@pytest.mark.parametrize("event", ["edit", "time zone", "expired lease"])
def test_staged_counters_that_became_invalid_are_not_used(api, clock, monkeypatch, event):
    create_blocking_budget(api, 5, agent="*", period="total")
    path = f"/budgets/{Budget.objects.get().id}"

    def expire_lease():
        clock.shift(2 * counter_staging.LEASE_DURATION)
        counter_staging.purge_unused_counters()

    actions = {
        "edit": lambda: api.patch(path, {"agent": "un*"}),
        "time zone": lambda: api.patch("/project", {"time_zone": "Asia/Kolkata"}),
        "expired lease": expire_lease,
    }
    run_before_lock(monkeypatch, actions[event])
    api.patch(path, {"period": "month"})

    counter_staging.purge_unused_counters()
    assert list(find_mismatches()) == []
    assert Counter.objects.count() == Budget.objects.get().counters.count() > 0


def test_budget_that_became_invalid_leaves_no_counters(api, project, monkeypatch):
    run_before_lock(monkeypatch, lambda: create_blocking_budget(api, 5, name="taken", period="run"))
    with pytest.raises(validation.InvalidBudgetError):
        services.create_budget(project.id, "ann", name="taken", agent="*", period="total", unit="usd", limit=1)
    assert Budget.with_deleted.get().period == "run"
    assert not Counter.objects.exists()


def test_purge_deletes_unused_counters_and_abandoned_placeholders(api, project, clock):
    create_blocking_budget(api, 5, agent="*")
    deleted_budget = Budget.objects.get()
    with lock_project_for_policy_change(project.id) as locked_project:
        services.save_deleted_budget(locked_project, deleted_budget, "ann")
    draft = services.build_budget(project.id, agent="*", period="total", unit="usd", limit=1)
    with counter_staging.stage_counters(get_project_state(project), [draft]):
        counter_staging.purge_unused_counters()
        assert Counter.objects.count() == 2
        clock.shift(2 * counter_staging.LEASE_DURATION)
        counter_staging.purge_unused_counters()
    assert list(Budget.with_deleted.all()) == [deleted_budget]
    assert not Counter.objects.exists()


def test_deleting_a_budget_deletes_only_its_counters(api):
    create_blocking_budget(api, 5, agent="*")
    create_blocking_budget(api, 6, agent="*")
    deleted_budget, other_budget = Budget.objects.order_by("id")
    services.delete_budget(deleted_budget, "ann")
    assert list(Counter.objects.values_list("budget_id", flat=True)) == [other_budget.counter_set_id] * 2
