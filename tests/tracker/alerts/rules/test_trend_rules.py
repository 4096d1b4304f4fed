"""The trend rules: forecasts, spikes and failing tools."""

import pytest

from tests.support.steps import make_agent_step, make_step_with_cost, make_tool_step
from tracker.alerts import jobs
from tracker.alerts.models import Alert
from tracker.common.timestamps import DAY_US, HOUR_US, MINUTE_US, now_us


@pytest.fixture(autouse=True)
def clock(time_machine):
    time_machine.move_to("2026-11-18 06:00 +0000", tick=False)
    return time_machine


def evaluate_trends_twice():
    """Run the job twice, which must not duplicate an alert, and return all stored alerts."""
    jobs.evaluate_trends()
    jobs.evaluate_trends()
    return list(Alert.objects.order_by("id"))


def send_spend(api, usd, ages_us):
    api.send(*(make_step_with_cost(usd, agent="bot", start_us=now_us() - age_us) for age_us in ages_us))


def test_forecast_alert_matches_burn_down_forecast(api):
    budget = api.post("/budgets", {"agent": "bot", "period": "day", "limit_usd": "6"})
    send_spend(api, 1, [5 * HOUR_US, 3 * HOUR_US])
    assert not evaluate_trends_twice()  # two bursts do not establish a rate
    send_spend(api, 1, [HOUR_US])
    [alert] = evaluate_trends_twice()
    assert alert.title == "bot is on course to use up its daily budget around 12:00 UTC: $3.00 of $6.00 so far"
    assert alert.facts["expected"] == api.get(f"/budgets/{budget['id']}/burn-down")["forecast"] == "12"


def test_recurring_early_spend_is_not_extrapolated(api):
    budget = api.post("/budgets", {"agent": "bot", "period": "day", "limit_usd": "6"})
    send_spend(api, 1, [day_us + hours * HOUR_US for day_us in (0, DAY_US) for hours in (1, 3, 5)])
    assert not evaluate_trends_twice()
    assert api.get(f"/budgets/{budget['id']}/burn-down")["forecast"] == "3"


def test_spike_alerts_again_only_after_cooldown(api, clock):
    def simulate_spike():
        send_spend(api, "0.1", range(MINUTE_US, 6 * HOUR_US, 2 * MINUTE_US))
        before = evaluate_trends_twice()
        clock.shift(600)
        send_spend(api, "0.1", range(MINUTE_US // 5, 10 * MINUTE_US + 1, MINUTE_US // 5))
        return evaluate_trends_twice()[len(before) :]

    [alert] = simulate_spike()
    assert alert.title == "bot has spent $5.00 in 10 min, where $0.50 is usual"
    assert alert.detail == "Costliest: gpt-4o in bot, $5.00 over 50 calls."
    clock.shift(60)
    assert evaluate_trends_twice() == [alert]
    clock.shift(7 * 3600 - 660)
    assert len(simulate_spike()) == 1


def test_agent_without_baseline_raises_no_spike(api):
    send_spend(api, 50, [MINUTE_US])
    assert not evaluate_trends_twice()


def test_failing_tool_alerts_above_rate_and_minimum_call_count(api):
    run = make_agent_step()
    api.send(
        run, *(make_tool_step(run, status="error", error_type="Timeout", error_message="secret") for _ in range(8))
    )
    api.send(*(make_tool_step(run) for _ in range(11)))
    assert not evaluate_trends_twice()  # 8 of 19
    api.send(make_tool_step(run))
    assert not evaluate_trends_twice()  # exactly 40%
    api.send(make_tool_step(run, status="error"))
    [alert] = evaluate_trends_twice()
    assert alert.title.startswith("search is failing for bot: 9 of 21 calls")
    assert alert.detail == "Commonest error: Timeout (8)."
