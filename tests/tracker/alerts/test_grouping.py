"""Repeats of one cause are one alert, with a count and a list of occurrences."""

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from tests.support.alerts import deliver_alerts, evaluate_alerts, list_open_alerts
from tests.support.holds import create_blocking_budget, request_hold
from tests.support.pages import get_page_url, sign_in_as
from tests.support.steps import as_running, make_agent_step, make_step_with_cost
from tracker.alerts.models import Alert, Occurrence
from tracker.budgets.models import Counter


@pytest.fixture(autouse=True)
def clock(time_machine):
    time_machine.move_to("2026-11-18 12:00 +0000", tick=False)
    return time_machine


def send_user_spend(api, usd, user_indexes):
    api.send(*(make_step_with_cost(usd, agent="bot", user=f"user-{index}") for index in user_indexes))


def test_users_who_reach_their_quota_share_one_alert_and_message(api, project, receiver):
    api.post("/channels", {"kind": "webhook", "url": receiver.url})
    create_blocking_budget(api, 1, user="*")
    for index in range(14):
        send_user_spend(api, 1, [index])
        evaluate_alerts()
        deliver_alerts()
    [alert] = api.get("/alerts")["results"]
    assert alert["title"] == "14 end users have reached 100% of their daily budget of $1.00"
    assert alert["count"] == 14
    assert len(receiver.requests) == 1
    occurrences = api.get(f"/alerts/{alert['id']}/occurrences")["results"]
    assert [occurrence["facts"]["user"] for occurrence in occurrences] == [f"user-{13 - index}" for index in range(14)]

    admin = sign_in_as(project)
    url = get_page_url("alert", project, alert["id"])
    assert url in admin.get(get_page_url("alerts", project)).text
    assert "End user user-13 has reached 100%" in admin.get(url).text


def test_runs_refused_by_one_budget_share_one_alert(api):
    create_blocking_budget(api, 1, user="*")
    for index in range(3):
        step = make_step_with_cost(2 + index, agent="bot", user=f"user-{index}")
        api.send(step | {"status": "stopped", "call": None, "error_message": request_hold(api, step)["message"]})
        evaluate_alerts()
    assert [alert["title"] for alert in list_open_alerts(api)] == [
        "3 runs of bot were stopped by the budget of $1.00 per day for the project, each end user"
    ]


def test_lowered_limit_costs_constant_queries_and_resolves_when_raised(api):
    path = f"/budgets/{create_blocking_budget(api, 10, user='*')}"
    send_user_spend(api, 5, range(150))
    send_user_spend(api, "0.1", range(150, 300))
    evaluate_alerts()
    api.patch(path, {"limit_usd": 1})
    assert Counter.objects.filter(unevaluated_change_count__gt=0).count() == 150
    with CaptureQueriesContext(connection) as queries:
        [alert] = evaluate_alerts()
    assert len(queries) < 40
    assert alert.title == "150 end users have reached 100% of their daily budget of $1.00"
    assert alert.link == get_page_url("alert", api.project, alert.id)

    api.patch(path, {"limit_usd": 10})
    assert list_open_alerts(api) == []
    assert not Occurrence.objects.filter(resolved_at=None).exists()


def test_alert_stays_open_while_one_occurrence_is_current(api):
    path = f"/budgets/{create_blocking_budget(api, 1, user='*')}"
    send_user_spend(api, 2, [1])
    send_user_spend(api, 20, [2])
    evaluate_alerts()
    api.patch(path, {"limit_usd": 10})
    assert len(list_open_alerts(api)) == 1
    assert [occurrence.facts["user"] for occurrence in Occurrence.objects.filter(resolved_at=None)] == ["user-2"]


def test_repeat_after_a_day_or_a_mute_starts_a_new_alert(api, clock):
    create_blocking_budget(api, 1, user="*", period="total")
    send_user_spend(api, 1, [1])
    [first] = evaluate_alerts()
    api.post(f"/alerts/{first.id}/mute", {"hours": 48})
    for index, hours in ((2, 0), (3, 47), (4, 2)):
        clock.shift(hours * 3600)
        send_user_spend(api, 1, [index])
        evaluate_alerts()
    assert list(Alert.objects.order_by("id").values_list("muted", flat=True)) == [False, True, True, False]


def test_run_budget_thresholds_alert_until_an_overrun_supersedes_them(api):
    api.post("/budgets", {"period": "run", "limit_usd": 1, "thresholds": [50, 80, 200]})
    root = make_agent_step()
    api.send(as_running(root))
    open_alerts = []
    for usd in ("0.4", "0.1", "0.1", "0.2", "0.7", "0.5"):
        api.send(make_step_with_cost(usd, root))
        open_alerts.append([alert["facts"].get("threshold", "overrun") for alert in list_open_alerts(api)])
    assert open_alerts == [[], [50], [50], [80], ["overrun"], [200, "overrun"]]
