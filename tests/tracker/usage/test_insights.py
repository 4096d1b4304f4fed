from datetime import UTC, datetime
from decimal import Decimal

import pytest
import time_machine
from hypothesis import given
from hypothesis import strategies as st

from runtab.core.money import to_usd
from tests.support.pages import get_page_url, sign_in_as
from tests.support.steps import make_agent_step, make_model_step, make_step_with_cost, make_tool_step
from tracker.accounts.models import Project
from tracker.common.timestamps import DAY_US, HOUR_US, MINUTE_US, now_us, to_us
from tracker.runs.totals import Totals
from tracker.usage.insights import run_costs
from tracker.usage.insights.cost_attribution import PeriodSpend, TokenRates, attribute_cost_change
from tracker.usage.rollups import merge_pending_deltas


@pytest.fixture(autouse=True)
def frozen_clock():
    with time_machine.travel(datetime(2026, 12, 10, 12, tzinfo=UTC), tick=False):
        yield


def send_runs(api, days_ago, runs=2, calls=2, tokens=1000, cached=0, model="gpt-4o", tool_usd=None, output=100):
    usage = {"input_tokens": tokens, "cache_read_tokens": cached, "output_tokens": output}
    for _ in range(runs):
        root = make_agent_step(start_us=now_us() - days_ago * DAY_US - HOUR_US)
        paid_tools = [make_tool_step(root, call={"cost_usd": tool_usd})] if tool_usd else []
        api.send(root, *paid_tools, *(make_model_step(root, model=model, call={"usage": usage}) for _ in range(calls)))


@pytest.mark.parametrize(
    ("today", "cause", "usd"),
    [
        ({"runs": 3}, "runs", "0.007"),
        ({"runs": 0}, "runs", "-0.014"),
        ({"calls": 3}, "calls_per_run", "0.007"),
        ({"tokens": 3000}, "call_length", "0.02"),
        ({"output": 600}, "reply_length", "0.02"),
        ({"model": "home-made"}, "unpriced_calls", "-0.014"),
        ({"model": "gpt-4o-mini"}, "model_price", "-0.01316"),
        ({"cached": 800}, "caching", "-0.004"),
        ({"tool_usd": "0.01"}, "paid_tools", "0.02"),
    ],
)
def test_single_cause_is_attributed_the_whole_cost_change(api, today, cause, usd):
    send_runs(api, 1)
    send_runs(api, 0, **today)
    insight = api.get("/insights/agent", name="bot", period="today")
    changes = {reason["cause"]: reason["change_usd"] for reason in insight["reasons"] if reason["change_usd"] != "0"}
    assert changes == {cause: usd}
    assert insight["change_usd"] == usd


amounts = st.integers(0, 3) | st.integers(0, 10**14)
model_totals = st.builds(
    Totals,
    model_calls=amounts,
    input_tokens=amounts,
    output_tokens=amounts,
    unpriced_calls=st.integers(0, 3),
    cost_nanos=amounts,
    cache_saved_nanos=st.integers(-3, 10**12),
)
period_spends = st.builds(
    PeriodSpend, amounts, amounts, st.dictionaries(st.sampled_from("abc"), model_totals), model_totals
)


@given(period_spends, period_spends)
def test_attributed_changes_sum_to_total_change(before, after):
    cost_before, cost_after = (
        sum(totals.cost_nanos for totals in (*spend.totals_by_model.values(), spend.tool_totals))
        for spend in (before, after)
    )
    effects = attribute_cost_change(before, after, {"a": TokenRates(2500, 10_000)})
    assert sum(effect.change_nanos for effect in effects.values()) == cost_after - cost_before


def get_cause_rows(project, agent="bot"):
    """Return the change in USD of each row of "Why spend changed" that has one, by label."""
    response = sign_in_as(project).get(get_page_url("agent", project, name=agent, period="today"))
    return {row.label: to_usd(row.change_nanos) for row in response.context["causes"] if row.change_nanos}


def test_shift_from_input_to_output_is_not_a_change_in_price(api, project):
    send_runs(api, 1, tokens=10_000, output=100)
    send_runs(api, 0, tokens=1000, output=5000)
    assert get_cause_rows(project) == {"Shorter prompts": "-0.09", "Longer replies": "0.196"}


def test_longer_prompts_to_cheap_model_are_not_a_change_in_price(api, project):
    for days_ago, tokens in ((1, 1000), (0, 101_000)):
        send_runs(api, days_ago)
        send_runs(api, days_ago, model="gpt-4o-mini", tokens=tokens)
    assert get_cause_rows(project) == {"Longer prompts": "0.06"}


@pytest.mark.parametrize("call", [{"model": "home-made"}, {"usage": {}}])
def test_added_unpriced_calls_are_not_cheaper_models(api, project, call):
    send_runs(api, 1)
    send_runs(api, 0)
    root = make_agent_step()
    api.send(root, make_model_step(root, call=call), make_model_step(root, call=call))
    assert get_cause_rows(project).keys() == {"More runs", "More calls have no price"}


def test_calls_as_sub_agent_are_not_calls_per_run(api, project):
    send_runs(api, 1)
    send_runs(api, 0)
    root = make_agent_step("lead")
    helper = make_agent_step("bot", root)
    api.send(root, helper, make_model_step(root), *(make_model_step(helper) for _ in range(10)))
    assert get_cause_rows(project) == {"More calls as a sub-agent": "0.035"}
    assert get_cause_rows(project, "lead") == {"More runs": "0.0035"}


def test_call_of_run_that_started_in_previous_period_is_not_a_sub_agent_call(api, project):
    send_runs(api, 1)
    send_runs(api, 0)
    root = make_agent_step(start_us=now_us() - 13 * HOUR_US, seconds=7200)
    api.send(root, make_model_step(root, start_us=now_us() - 11 * HOUR_US))
    assert get_cause_rows(project) == {"More calls per run": "0.0035"}


def test_median_is_exact_for_few_runs_and_rounded_for_many(api, monkeypatch):
    api.send(*(make_step_with_cost("0.35", agent="bot") for _ in range(3)))
    for max_exact_count, expected in ((3, ("0.35", True)), (2, ("0.34", False))):
        monkeypatch.setattr(run_costs, "MAX_EXACT_RUN_COUNT", max_exact_count)
        insight = api.get("/insights/agent", name="bot")
        assert (insight["median_run_cost_usd"], insight["are_percentiles_exact"]) == expected


def test_agent_insight_reports_waste_users_and_run_cost_percentiles(api):
    failed = make_agent_step(status="error")
    looping = make_agent_step(status="error")
    succeeded = make_agent_step(user="acme")
    api.send(
        failed,
        looping,
        succeeded,
        make_step_with_cost(1, failed),
        make_step_with_cost(2, looping),
        make_step_with_cost(40, succeeded),
    )
    api.send(*(make_tool_step(looping, fingerprint="same") for _ in range(5)))
    insight = api.get("/insights/agent", name="bot")
    assert insight["waste"] == {
        "failed": {"runs": 1, "cost_usd": "1"},
        "looping": {"runs": 1, "cost_usd": "2"},
        "abandoned": {"runs": 0, "cost_usd": "0"},
    }
    assert {user["name"]: user["usage"]["cost_usd"] for user in insight["users"]} == {"acme": "40"}
    assert float(insight["median_run_cost_usd"]) == pytest.approx(2, rel=0.05)
    assert float(insight["p95_run_cost_usd"]) == pytest.approx(40, rel=0.05)
    assert api.request("get", "/insights/agent?name=nobody").status_code == 404


def test_partial_period_is_compared_with_same_part_of_previous_period(api):
    api.send(
        *(make_step_with_cost(usd, start_us=now_us() - hours * HOUR_US) for usd, hours in ((1, 1), (2, 25), (4, 22)))
    )
    overview = api.get("/insights/overview", period="today")
    assert overview["current"]["usage"]["cost_usd"] == "1"
    assert overview["previous"]["usage"]["cost_usd"] == "2"


def test_agents_beyond_series_limit_are_summed_into_one_series(api):
    api.send(*(make_step_with_cost(usd, agent=f"agent-{usd}") for usd in range(1, 14)))
    overview = api.get("/insights/overview")
    last_costs = {series["name"]: series["costs_usd"][-1] for series in overview["spend"]["series"]}
    assert last_costs == {**{f"agent-{usd}": str(usd) for usd in range(4, 14)}, None: "6"}
    assert len(overview["agents"]) == 13


@pytest.mark.parametrize(
    ("zone", "day", "hours"),
    [
        ("Asia/Kolkata", "2026-06-10", 24),
        ("Asia/Kathmandu", "2026-06-10", 24),
        ("America/New_York", "2026-03-08", 23),
        ("America/New_York", "2026-11-01", 25),
        ("America/Santiago", "2026-09-06", 23),  # this day has no midnight
        ("Australia/Lord_Howe", "2026-10-04", 23.5),
        ("Australia/Lord_Howe", "2026-04-05", 24.5),
        ("Pacific/Chatham", "2026-09-27", 23),  # the transition is at 02:45
        ("Pacific/Chatham", "2026-04-05", 25),
    ],
)
def test_chart_buckets_follow_project_time_zone(api, project, zone, day, hours):
    Project.objects.update(time_zone=zone, policy_version=zone[-16:])
    project.refresh_from_db()
    midnight_us = to_us(datetime.fromisoformat(day).replace(tzinfo=project.zone))
    quarters = int(4 * hours)
    api.send(
        *(
            make_step_with_cost(1, start_us=midnight_us + index * 15 * MINUTE_US, seconds=0)
            for index in range(-2, quarters + 2)
        )
    )
    with time_machine.travel((midnight_us + 36 * HOUR_US) / 1e6):
        for _ in ("pending", "merged"):
            yesterday = api.get("/insights/overview", period="yesterday")
            week = api.get("/insights/overview", period="7d")
            assert yesterday["current"]["usage"]["cost_usd"] == str(quarters)
            assert yesterday["previous"]["usage"]["cost_usd"] == "2"
            by_hour = list(map(Decimal, yesterday["spend"]["series"][0]["costs_usd"]))
            assert sum(by_hour) == quarters
            assert by_hour.count(4) >= hours - 3
            assert week["spend"]["series"][0]["costs_usd"][-3:] == ["2", str(quarters), "2"]
            merge_pending_deltas()


def test_tool_insights_report_latency_trend_and_failure_groups(api):
    def make_failure(error_type, message):
        return make_tool_step(agent="ada", status="error", error_type=error_type, error_message=message)

    api.send(
        *(make_tool_step(agent="bob", seconds=seconds) for seconds in (*[2] * 14, 30, 30)),
        make_tool_step(name="reliable"),
    )
    api.send(make_failure("NotFound", "no order 81723"), make_failure("NotFound", "no order a9f-22"))
    api.send(make_failure("HTTPError", "status 429"), make_failure("HTTPError", "status 503"))
    search, reliable = api.get("/insights/tools")["tools"]
    assert api.get("/insights/tools", limit=1)["tool_count"] == 2
    assert api.get("/insights/tools", limit=1)["tools"] == [search]
    assert search["calls"] == 20
    assert search["failure_rate"] == 0.2
    assert reliable["failure_rate"] == 0
    assert search["p50_us"] == pytest.approx(2e6, rel=0.05)
    assert search["p95_us"] == pytest.approx(30e6, rel=0.05)
    assert search["calls_trend"] == [0] * 6 + [20]
    assert search["failures_trend"] == [0] * 6 + [4]

    tool = api.get("/insights/tool", name="search")
    assert [agent["name"] for agent in tool["agents"]] == ["ada", "bob"]
    assert [agent["failure_rate"] for agent in tool["agents"]] == [1, 0]
    assert {(group["error_type"], group["template"]): group["count"] for group in tool["failure_groups"]} == {
        ("NotFound", "no order *"): 2,
        ("HTTPError", "status 429"): 1,
        ("HTTPError", "status 503"): 1,
    }
    assert api.get("/runs/{run_id}/steps/{step_id}".format(**tool["failure_groups"][0]["examples"][0]))["tool_failures"]
    assert api.get("/insights/tool", name="search", agent="bob")["failure_groups"] == []


def test_period_longer_than_limit_is_rejected(api):
    response = api.request("get", "/insights/overview?since=2020-01-01")
    assert response.status_code == 422
    assert "at most 732 days" in response.text


def test_percentiles_of_most_of_a_month_exclude_its_other_days(api):
    """This period is read as the month's rollup, less those of its first two days."""
    month_start_us = to_us(datetime(2026, 11, 1, tzinfo=UTC))
    for agent, day, seconds in [("a", 0, 100), ("a", 1, 100), ("a", 1, 1), ("a", 9, 1), ("b", 0, 100)]:
        start_us = month_start_us + day * DAY_US
        api.send(make_tool_step(agent=agent, start_us=start_us, seconds=seconds))
    merge_pending_deltas()
    tool = api.get("/insights/tool", name="search", since="2026-11-03", until="2026-12-01T00:00:00Z")
    assert [agent["name"] for agent in tool["agents"]] == ["a"]
    for stats in (tool, *tool["agents"]):
        assert stats["calls"] == 1
        assert stats["p50_us"] == stats["p95_us"] == pytest.approx(10**6, rel=0.05)
