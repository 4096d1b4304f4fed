"""A finished period or run keeps the limit and grants that it had."""

import pytest

from tests.support.alerts import evaluate_alerts
from tests.support.holds import create_blocking_budget, request_hold
from tests.support.pages import get_page_url, parse_csv_rows, sign_in_as
from tests.support.steps import as_running, make_agent_step, make_step_with_cost
from tracker.accounts.project_lock import get_project_state
from tracker.budgets import counters
from tracker.budgets.models import Budget, Counter
from tracker.budgets.period_history import list_period_statuses
from tracker.ledger.verify import find_mismatches
from tracker.runs.models import Run

DAY_S = 24 * 3600

pytestmark = pytest.mark.usefixtures("clock")


def list_periods(api, budget_id, *fields):
    periods = api.get(f"/budgets/{budget_id}/periods")["results"]
    return [tuple(period[field] for field in fields) for period in periods]


def grant(api, usd, needed_usd):
    approval_id = request_hold(api, make_step_with_cost(needed_usd))["approval_id"]
    api.post(f"/approvals/{approval_id}/grant", {"amount": usd})
    return approval_id


def send_run(api, usd, is_running=False):
    root = make_agent_step()
    api.send(as_running(root) if is_running else root, make_step_with_cost(usd, root))
    return root


def get_overrun_trace_ids():
    return set(Run.objects.filter(overrun=True).values_list("trace_id", flat=True))


def test_lowered_limit_applies_to_neither_finished_day_nor_its_late_steps(api, clock, project):
    budget_id = create_blocking_budget(api, 10)
    yesterday_step = make_step_with_cost(1)
    api.send(make_step_with_cost(6))
    clock.shift(DAY_S)
    api.send(make_step_with_cost(1))
    api.patch(f"/budgets/{budget_id}", {"limit_usd": 2})
    api.send(yesterday_step)
    assert list_periods(api, budget_id, "limit", "spent", "left") == [("2", "1", "1"), ("10", "7", "3")]
    assert evaluate_alerts() == []
    assert ">Over<" not in sign_in_as(project).get(get_page_url("budget", project, budget_id)).text


def test_period_before_creation_has_no_limit(api, clock, project):
    late_step = make_step_with_cost(5)
    clock.shift(DAY_S)
    budget_id = create_blocking_budget(api, 1)
    api.send(late_step)
    assert list_periods(api, budget_id, "limit", "spent") == [(None, "5")]
    [row] = parse_csv_rows(sign_in_as(project).get(get_page_url("budget", project, budget_id, csv="periods")))
    assert row.items() >= {"limit": "", "spent": "5", "left": ""}.items()
    assert evaluate_alerts() == []
    assert ">Over<" not in sign_in_as(project).get(get_page_url("budget", project, budget_id)).text


@pytest.mark.parametrize("scope", [{"user": "*"}, {"tag": "customer:*"}])
def test_wide_budget_has_counters_only_for_recent_periods_and_lists_all(api, clock, monkeypatch, scope):
    monkeypatch.setattr(counters, "MAX_REBUILT_COUNTERS", 2)

    def make_call(usd, name):
        return make_step_with_cost(usd, user=name, tags=[f"customer:{name}"])

    late_step = make_call(4, "acme")
    for usd in (1, 2):
        api.send(make_call(usd, "acme"), make_call(usd + 1, "globex"), make_step_with_cost(100))
        clock.shift(2 * DAY_S)
    api.send(make_call(9, "acme"))
    budget_id = create_blocking_budget(api, 10, **scope)
    api.send(late_step)
    assert Counter.objects.count() == 1
    assert list_periods(api, budget_id, "spent") == [("9",), ("3",), ("2",), ("5",), ("2",)]
    periods = api.get(f"/budgets/{budget_id}/periods", q="ACM", offset=2)["results"]
    assert [period["spent"] for period in periods] == ["5"]
    assert request_hold(api, make_call(2, "acme"), tags=["customer:acme"])["status"] == "refused"
    assert list(find_mismatches()) == []


def test_period_change_keeps_finished_days_and_their_grants(api, clock, project):
    budget_id = create_blocking_budget(api, 1, action="pause")
    grant(api, "4", needed_usd=3)
    api.send(make_step_with_cost(3))
    clock.shift(DAY_S)
    api.patch(f"/budgets/{budget_id}", {"period": "month", "limit_usd": 50})
    expected = [("month", "50", "0", "3"), ("day", "1", "4", "3")]
    assert list_periods(api, budget_id, "period", "limit", "granted", "spent") == expected
    assert evaluate_alerts() == []

    budget = Budget.objects.get()
    pages = [list_period_statuses(budget, get_project_state(project), count=1, offset=offset) for offset in range(3)]
    assert [[status.budget.period for status in page] for page in pages] == [["month"], ["day"], []]


@pytest.mark.parametrize("change", [{"period": "week"}, {"period": "run"}, {"limit_tokens": 10**6}])
def test_grant_applies_again_when_change_is_reverted(api, clock, change):
    clock.shift(5 * DAY_S)  # to a Monday, on which a day and a week have the same start
    budget_id = create_blocking_budget(api, 1, action="pause")
    approval_id = grant(api, "4", needed_usd=3)
    api.send(make_step_with_cost(3))
    assert api.patch(f"/budgets/{budget_id}", change)["granted"] in ("0", 0)
    expected = {"status": "granted", "granted": "4", "unit": "usd", "budget": "$1.00 per day for the project"}
    assert api.get(f"/approvals/{approval_id}").items() >= expected.items()
    assert api.patch(f"/budgets/{budget_id}", {"period": "day", "limit_usd": 1})["granted"] == "4"
    assert evaluate_alerts() == []


def test_new_run_budget_applies_only_to_runs_in_progress(api, clock, project):
    finished = send_run(api, 5)
    running = send_run(api, 5, is_running=True)
    clock.shift(1)
    budget_id = create_blocking_budget(api, 1, period="run")
    api.send(make_step_with_cost(1, finished))  # a late step
    assert [alert.facts["run_id"] for alert in evaluate_alerts()] == [running["trace_id"]]
    assert get_overrun_trace_ids() == {running["trace_id"]}
    limits = dict(list_periods(api, budget_id, "run_id", "limit"))
    assert limits == {finished["trace_id"]: None, running["trace_id"]: "1"}
    assert "$1.00 limit" not in sign_in_as(project).get(get_page_url("run", project, finished["trace_id"])).text


@pytest.mark.parametrize("change", [{"limit_usd": "0.1"}, {"limit_usd": 100}, {"agent": "other"}, None])
def test_finished_runs_keep_their_overrun_flags(api, clock, change):
    path = f"/budgets/{create_blocking_budget(api, 1, period='run')}"
    within_limit = send_run(api, "0.5")
    over_limit = send_run(api, 2)
    evaluate_alerts()
    clock.shift(1)
    if change:
        api.patch(path, change)
    else:
        api.delete(path)
    api.send(make_step_with_cost("0.01", within_limit), make_step_with_cost("0.01", over_limit))
    assert evaluate_alerts() == []
    assert get_overrun_trace_ids() == {over_limit["trace_id"]}
