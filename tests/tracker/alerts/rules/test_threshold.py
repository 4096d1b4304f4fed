import pytest

from tests.support.alerts import evaluate_alerts
from tests.support.steps import make_agent_step, make_model_step, make_step_with_cost
from tracker.alerts.models import Alert
from tracker.budgets.models import Approval, Counter, Hold
from tracker.common.timestamps import DAY_US, HOUR_US, now_us
from tracker.ledger import reprice
from tracker.runs.models import Run


@pytest.fixture(autouse=True)
def clock(time_machine):
    time_machine.move_to("2026-11-18 12:00 +0000")


@pytest.fixture
def budget(api):
    return api.post("/budgets", {"agent": "bot", "period": "day", "limit_usd": "10"})


def send_spend(api, usd, **fields):
    """Send one step that costs `usd`, and return the thresholds that it triggers."""
    api.send(make_step_with_cost(usd, **{"agent": "bot", **fields}))
    return [alert.facts["threshold"] for alert in evaluate_alerts()]


def test_each_threshold_alerts_once_per_period(api, budget, time_machine):
    assert [send_spend(api, usd) for usd in ("7.99", "0.01", "1", "1", "5")] == [[], [80], [], [100], []]
    warning, critical = Alert.objects.order_by("id")
    assert warning.severity == "warning"
    assert critical.severity == "critical"
    assert critical.agent == "bot"
    assert warning.title == "bot has reached 80% of its daily budget: $8.00 of $10.00"
    assert warning.detail == "Costliest: gpt-4o in bot, $8.00 over 2 calls."
    assert warning.link == f"/p/{api.project.id}/budgets/{budget['id']}"
    time_machine.shift(24 * 3600)
    assert send_spend(api, "9") == [80]


def test_crossing_several_thresholds_alerts_only_for_highest(api, budget):
    assert send_spend(api, "12") == [100]
    api.patch(f"/budgets/{budget['id']}", {"limit_usd": "14"})  # spend is now 86% of the limit
    assert evaluate_alerts() == []


def test_lowering_limit_alerts_once(api, budget):
    assert send_spend(api, "5") == []
    for limit in ("4", "3", "10", "2"):
        api.patch(f"/budgets/{budget['id']}", {"limit_usd": limit})
        evaluate_alerts()
    assert [alert.facts["threshold"] for alert in Alert.objects.all()] == [100]


def test_raised_limit_alerts_again_when_reached(api, budget):
    assert send_spend(api, "10") == [100]
    api.patch(f"/budgets/{budget['id']}", {"limit_usd": "100"})
    assert [send_spend(api, usd) for usd in ("1", "70", "1", "20")] == [[], [80], [], [100]]


def test_late_step_alerts_for_yesterday_but_not_older_periods(api, budget, time_machine):
    time_machine.shift(60 * 24 * 3600)
    assert send_spend(api, "11", start_us=now_us() - 13 * HOUR_US) == [100]
    api.send(*(make_step_with_cost("50", agent="bot", start_us=now_us() - days * DAY_US) for days in range(2, 60)))
    assert evaluate_alerts() == []
    assert not Counter.objects.filter(unevaluated_change_count__gt=0).exists()


def test_repricing_across_limit_alerts_once_per_rule(api, budget):
    api.post("/budgets", {"period": "run", "limit_usd": "10"})
    root = make_agent_step()
    api.send(root, make_model_step(root, 10**6, 0, "made-up"))
    assert [alert.kind for alert in evaluate_alerts()] == ["unpriced"]

    def set_rate(rate):
        rates = {"input_usd_per_million": rate, "output_usd_per_million": rate}
        api.post("/prices", {"model": "made-up", "since": "2026-11-11", **rates})
        while reprice.advance_repricings():
            pass
        return {"alerts": sorted(alert.kind for alert in evaluate_alerts()), "overrun": Run.objects.get().overrun}

    assert set_rate("20") == {"alerts": ["overrun", "threshold"], "overrun": True}
    assert set_rate("1") == {"alerts": [], "overrun": False}
    assert set_rate("30") == {"alerts": [], "overrun": True}


def test_threshold_excludes_holds_and_includes_grants(api, budget):
    assert send_spend(api, "1") == []
    counter = Counter.objects.get()
    now = now_us()
    required_fields = dict.fromkeys(("tokens", "billed_us", "expires_us", "ttl_us"), now)
    Hold.objects.create(project=api.project, agent="bot", cost_nanos=9 * 10**9, **required_fields)
    assert send_spend(api, "1") == []
    required_fields = dict.fromkeys(("limit", "spent", "needed", "created_us", "expires_us"), 1)
    partition = {"budget": counter.budget, "start_us": counter.start_us, "agent": "bot"}
    Approval.objects.create(project=api.project, status="granted", granted=10**10, **partition, **required_fields)
    assert [send_spend(api, usd) for usd in ("10", "4")] == [[], [80]]


def test_custom_threshold_applies_to_each_end_user(api):
    api.post("/budgets", {"user": "*", "period": "total", "limit_tokens": 1000, "thresholds": [50]})
    api.send(*(make_model_step(None, tokens, 0, agent="bot", user=user) for user, tokens in (("a", 600), ("b", 400))))
    [alert] = evaluate_alerts()
    assert alert.title == "End user a has reached 50% of its total budget: 600 tokens of 1,000 tokens"
    assert alert.detail == "Costliest: a run of bot, 600 tokens."


def test_end_user_alert_names_costliest_run_of_budget_agent(api):
    api.post("/budgets", {"agent": "bot", "user": "*", "period": "day", "limit_usd": "1"})
    api.send(make_step_with_cost("1", agent="bot", user="a"), make_step_with_cost("50", agent="other", user="a"))
    [alert] = evaluate_alerts()
    assert alert.detail == "Costliest: a run of bot, $1.00."


def test_alert_for_past_period_names_period(api, time_machine):
    time_machine.shift(-24 * 3600)
    api.post("/budgets", {"period": "hour", "limit_usd": "1"})
    time_machine.shift(24 * 3600)
    api.patch("/project", {"time_zone": "Europe/Paris"})
    api.send(*(make_step_with_cost("2", start_us=now_us() - hours * HOUR_US) for hours in (0, 14)))
    assert {alert.title for alert in evaluate_alerts()} == {
        "The project has reached 100% of its hourly budget: $2.00 of $1.00",
        "The project has reached 100% of its hourly budget for the hour from Tue 17 Nov, 23:00 CET: $2.00 of $1.00",
    }
