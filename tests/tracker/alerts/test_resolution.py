"""Alerts resolve when their cause ends, and do not repeat."""

import pytest

from tests.support.alerts import evaluate_alerts, list_open_alerts
from tests.support.holds import create_blocking_budget, request_hold
from tests.support.pages import get_page_url, sign_in_as
from tests.support.steps import as_running, make_agent_step, make_model_step, make_step_with_cost, make_tool_step
from tracker.alerts import jobs, resolution
from tracker.alerts.models import Alert
from tracker.alerts.rules import RULES
from tracker.common.timestamps import HOUR_US, MINUTE_US, now_us
from tracker.ledger import reprice


@pytest.fixture(autouse=True)
def clock(time_machine):
    time_machine.move_to("2026-11-18 12:00 +0000", tick=False)
    return time_machine


def list_open_kinds(api):
    return sorted(alert["kind"] for alert in list_open_alerts(api))


def set_rate(api, rate):
    rates = {"input_usd_per_million": rate, "output_usd_per_million": rate}
    api.post("/prices", {"model": "made-up", "since": "2026-11-11", **rates})
    while reprice.advance_repricings():
        pass


def test_every_rule_can_resolve_its_alerts():
    assert [kind for kind, rule in RULES.items() if not rule.find_resolved] == []


def test_repricing_resolves_alerts_without_repeating_them(api):
    api.post("/budgets", {"period": "day", "limit_usd": "10"})
    api.post("/budgets", {"period": "run", "limit_usd": "10"})
    api.send(make_model_step(None, 10**6, 0, "made-up"))
    assert list_open_kinds(api) == ["unpriced"]
    for rate, expected_kinds in (("20", ["overrun", "threshold"]), ("1", []), ("20", []), ("1", [])):
        set_rate(api, rate)
        assert list_open_kinds(api) == expected_kinds
    assert Alert.objects.count() == 3


def test_resolved_threshold_alerts_again_on_new_spend(api):
    api.post("/budgets", {"period": "day", "limit_usd": "10"})
    set_rate(api, "20")
    api.send(make_model_step(None, 10**6, 0, "made-up"))
    evaluate_alerts()
    set_rate(api, "1")
    assert list_open_kinds(api) == []
    api.send(make_step_with_cost(10))
    assert list_open_kinds(api) == ["threshold"]


@pytest.mark.parametrize("change", [{"limit_usd": 100}, {"agent": "other"}, {"thresholds": []}, "delete", "reset"])
def test_threshold_alert_resolves(api, project, clock, change):
    path = f"/budgets/{create_blocking_budget(api, 10, agent='bot')}"
    api.send(make_step_with_cost(9, agent="bot"))
    assert list_open_kinds(api) == ["threshold"]
    if change == "delete":
        api.delete(path)
    elif change == "reset":
        clock.shift(24 * 3600)
    else:
        api.patch(path, change)
    assert list_open_kinds(api) == []
    [alert] = api.get("/alerts")["results"]
    assert alert["resolved_at"]
    assert "Resolved" in sign_in_as(project).get(get_page_url("alerts", project, all=1)).text


def test_higher_threshold_supersedes_lower(api):
    create_blocking_budget(api, 10)
    for usd, expected_threshold in ((9, 80), (1, 100)):
        api.send(make_step_with_cost(usd))
        assert [alert["facts"]["threshold"] for alert in list_open_alerts(api)] == [expected_threshold]


@pytest.mark.parametrize("period", ["hour", "day", "week", "month"])
def test_time_zone_change_neither_repeats_nor_resolves_alert(api, clock, period):
    clock.shift(10 * 60)
    create_blocking_budget(api, 10, period=period)
    api.send(make_step_with_cost(9))
    [alert] = list_open_alerts(api)
    for time_zone in ("Asia/Kolkata", "America/New_York", "UTC"):
        api.patch("/project", {"time_zone": time_zone})
        api.send(make_step_with_cost("0.01"))
        assert list_open_alerts(api) == [alert]
    assert Alert.objects.count() == 1


def test_forecast_is_not_repeated_by_time_zone_change_and_resolves_with_higher_limit(api):
    budget_id = create_blocking_budget(api, 8)
    api.send(*(make_step_with_cost(2, start_us=now_us() - hours * HOUR_US) for hours in (1, 3, 5)))
    for time_zone in ("UTC", "Europe/Paris"):
        api.patch("/project", {"time_zone": time_zone})
        jobs.evaluate_trends()
        assert list_open_kinds(api) == ["forecast"]
    api.patch(f"/budgets/{budget_id}", {"limit_usd": 100})
    assert list_open_kinds(api) == []


@pytest.mark.parametrize("cause", ["budget", "suspension"])
def test_stopped_alert_resolves_when_calls_are_allowed_again(api, cause):
    budget_id = create_blocking_budget(api, 1)
    api.post("/controls", {"agent": "bot", "suspended": cause == "suspension"})
    step = make_step_with_cost(2, agent="bot")
    api.send(step | {"status": "stopped", "call": None, "error_message": request_hold(api, step)["message"]})
    assert list_open_kinds(api) == ["stopped"]
    api.patch(f"/budgets/{budget_id}", {"limit_usd": 5})
    assert list_open_kinds(api) == ([] if cause == "budget" else ["stopped"])
    api.post("/controls", {"agent": "bot", "suspended": False})
    assert list_open_kinds(api) == []


def test_looping_alert_resolves_when_run_is_stopped(api):
    root = make_agent_step()
    api.send(as_running(root), *(make_tool_step(root, fingerprint="same") for _ in range(5)))
    assert list_open_kinds(api) == ["looping"]
    api.send(root | {"status": "stopped"})
    assert list_open_kinds(api) == ["stopped"]


def test_tool_failure_alert_resolves_when_tool_recovers(api):
    root = make_agent_step()
    for status, expected_kinds in (("error", ["tool_failures"]), ("ok", [])):
        api.send(*(make_tool_step(root, status=status, input=index) for index in range(20)))
        api.send(*(make_tool_step(root) for _ in range(10)))
        jobs.evaluate_trends()
        assert list_open_kinds(api) == expected_kinds


@pytest.mark.parametrize(("later_usd", "expected_kinds"), [(30, ["spike"]), (1, [])])
def test_spike_alert_resolves_only_when_spend_falls(api, clock, later_usd, expected_kinds):
    ages_us = range(MINUTE_US, 6 * HOUR_US, 2 * MINUTE_US)
    api.send(*(make_step_with_cost("0.1", start_us=now_us() - age_us) for age_us in ages_us))
    clock.shift(600)
    api.send(*(make_step_with_cost("0.1") for _ in range(50)))
    jobs.evaluate_trends()
    assert list_open_kinds(api) == ["spike"]
    clock.shift(2 * 3600)
    api.send(make_step_with_cost(later_usd))
    jobs.evaluate_trends()
    assert list_open_kinds(api) == expected_kinds


def test_every_page_of_open_alerts_is_checked(api, clock, monkeypatch):
    monkeypatch.setattr(resolution, "PAGE_SIZE", 1)
    api.send(*(make_model_step(model=model) for model in ("a-unknown", "b-unknown", "made-up")))
    evaluate_alerts()
    set_rate(api, "1")
    for _ in range(3):
        clock.shift(resolution.PAGE_DURATION_US / 10**6)
        jobs.resolve_alerts()
    assert {alert.facts["model"] for alert in Alert.objects.open()} == {"a-unknown", "b-unknown"}
