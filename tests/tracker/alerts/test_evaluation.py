import pytest
from django.db import IntegrityError, connection, transaction
from django.test.utils import CaptureQueriesContext

from tests.support.alerts import evaluate_alerts
from tests.support.steps import make_step_with_cost
from tracker.alerts import jobs, services
from tracker.alerts.evaluation import commit_evaluation, evaluate_project
from tracker.alerts.models import Alert
from tracker.budgets.models import Counter


@pytest.fixture(autouse=True)
def clock(time_machine):
    time_machine.move_to("2026-11-18 12:00 +0000")


@pytest.fixture
def budget(api):
    return api.post("/budgets", {"agent": "bot", "period": "day", "limit_usd": "10"})


def test_concurrent_evaluations_raise_one_alert_and_keep_later_changes(api, budget):
    api.send(make_step_with_cost("8", agent="bot"))
    first = evaluate_project(api.project.id)
    second = evaluate_project(api.project.id)
    assert len(first.alerts) == len(second.alerts) == 1
    commit_evaluation(first)
    api.send(make_step_with_cost("0.5", agent="bot"))
    commit_evaluation(second)
    assert Counter.objects.get().unevaluated_change_count == 1
    assert evaluate_alerts() == []
    assert Alert.objects.count() == 1
    assert Counter.objects.get().unevaluated_change_count == 0


def test_spend_during_evaluation_is_evaluated_next(api, budget):
    api.send(make_step_with_cost("1", agent="bot"))
    result = evaluate_project(api.project.id)
    api.send(make_step_with_cost("7", agent="bot"))
    commit_evaluation(result)
    assert [alert.facts["threshold"] for alert in evaluate_alerts()] == [80]


def test_database_rejects_duplicate_alert(api, budget):
    api.send(make_step_with_cost("8", agent="bot"))
    evaluate_alerts()
    alert = Alert.objects.get()
    alert.id = None
    with pytest.raises(IntegrityError), transaction.atomic():
        alert.save()


def test_disabled_rule_raises_no_alert(api, budget):
    services.update_rule_settings(api.project.id, kinds_off=["threshold"])
    api.send(make_step_with_cost("20", agent="bot"))
    assert evaluate_alerts() == []


def test_idle_jobs_run_one_query_each(api, budget):
    api.send(make_step_with_cost("9", agent="bot"))
    evaluate_alerts()
    with CaptureQueriesContext(connection) as queries:
        jobs.evaluate_changes()
        jobs.dispatch_deliveries()
    assert [query["sql"].split()[0] for query in queries] == ["SELECT", "SELECT"]


def test_evaluation_query_count_is_independent_of_overrun_count(api):
    api.post("/budgets", {"period": "run", "limit_usd": "1"})
    evaluate_alerts()

    def count_queries(runs):
        api.send(*(make_step_with_cost("2", agent="bot") for _ in range(runs)))
        with CaptureQueriesContext(connection) as queries:
            assert len(evaluate_alerts()) == runs
        return len(queries)

    assert count_queries(2) >= count_queries(200)
