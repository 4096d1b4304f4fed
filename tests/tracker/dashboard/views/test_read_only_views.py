import re
from datetime import UTC, datetime
from decimal import Decimal
from html import unescape
from operator import itemgetter

import pytest
import time_machine
from django.utils.html import strip_tags

from tests.support.holds import request_hold
from tests.support.pages import get_embedded_json, get_page_url, parse_csv_rows
from tests.support.steps import as_running, make_agent_step, make_model_step, make_step_with_cost, make_tool_step
from tracker.common.timestamps import DAY_US, HOUR_US, now_us, to_us
from tracker.runs import search


@pytest.mark.parametrize("period", ["yesterday", "30d"])
@time_machine.travel(datetime(2026, 6, 10, 12, tzinfo=UTC), tick=False)
def test_spend_bar_equals_api_value_and_sum_of_linked_runs(api, project, admin, period):
    api.patch("/project", {"time_zone": "Asia/Kolkata"})
    for number in range(1, 12):
        start_us = now_us() - 4 * number * HOUR_US
        model = "gpt-4o-mini" if number % 2 else "gpt-4o"
        api.send(make_step_with_cost(number, agent="bob" if number % 3 else "ada", model=model, start_us=start_us))
    for name, query in (("overview", {}), ("agent", {"name": "bob"})):
        bars = get_embedded_json(admin.get(get_page_url(name, project, period=period, **query)), "spend")["data"]
        series = api.get(f"/insights/{name}", period=period, **query)["spend"]["series"]
        assert len(bars) == len(series) == 2
        for trace, expected in zip(bars, series, strict=True):
            assert trace["name"] == expected["name"]
            assert [str(int(y or 0)) for y in trace["y"]] == expected["costs_usd"]
            for y, link in zip(trace["y"], trace["customdata"], strict=True):
                runs = api.get(f"/runs?{link.partition('?')[2]}")["results"] if y else []
                assert sum(Decimal(run["cost_usd"]) for run in runs) == (y or 0)


def test_tool_chart_matches_api(api, project, admin):
    api.send(
        make_tool_step(),
        make_tool_step(status="error"),
        make_tool_step(start_us=now_us() - DAY_US),
        make_step_with_cost(2),
    )
    failed, succeeded = get_embedded_json(admin.get(get_page_url("tools", project, name="search")), "calls")["data"]
    tool = api.get("/insights/tool", name="search")
    assert failed["y"] == tool["failures_trend"]
    assert list(map(sum, zip(failed["y"], succeeded["y"], strict=True))) == tool["calls_trend"]


def test_burn_down_chart_matches_api(api, project, admin):
    api.send(make_step_with_cost(2))
    budget_id = api.post("/budgets", {"period": "total", "limit_usd": "5"})["id"]
    [trace] = get_embedded_json(admin.get(get_page_url("budget", project, budget_id)), "burn-down")["data"]
    assert trace["y"] == [5 - float(point["spent"]) for point in api.get(f"/budgets/{budget_id}/burn-down")["points"]]


def test_sub_agent_page_lists_parent_runs(api, project, admin):
    root = make_agent_step("lead")
    helper = make_agent_step("helper", root)
    api.send(root, helper, make_model_step(helper), make_model_step())
    response = admin.get(get_page_url("agent", project, name="helper"))
    assert [run.trace_id for run in response.context["runs"]] == [root["trace_id"]]


def test_agent_spend_links_include_own_and_parent_runs(api, project, admin):
    root = make_agent_step("lead")
    helper = make_agent_step("helper", root)
    api.send(
        root,
        helper,
        make_step_with_cost(2, helper),
        make_step_with_cost(1, agent="helper"),
        make_step_with_cost(4),
    )
    overview, agent = (admin.get(get_page_url(page, project, name="helper")) for page in ("overview", "agent"))
    links = [
        *(bars["customdata"][-1] for bars in get_embedded_json(overview, "spend")["data"] if bars["name"] == "helper"),
        get_embedded_json(agent, "spend")["data"][0]["customdata"][-1],
        *map(unescape, re.findall(r'href="([^"]*)">\s*(?:<span class="label">Spend<|gpt-4o<)', agent.text)),
    ]
    assert [[run.cost_nanos // 10**9 for run in admin.get(link).context["page"].runs] for link in links] == [[2, 1]] * 4


def test_relative_change_is_shown_only_for_nonzero_previous_value(api, project, admin):
    def get_notes():
        text = admin.get(get_page_url("overview", project)).text
        return [strip_tags(note) for note in re.findall(r'<span class="note">.*', text)]

    api.send(make_step_with_cost(3))
    assert get_notes() == ["$0.00 before", "0 before", "0 before", "No runs before"]
    api.send(make_step_with_cost(2, start_us=now_us() - 8 * DAY_US))
    assert get_notes() == ["↑&#8239;50% · $2.00 before", "0% · 1,100 before", "0% · 1 before", "0% before"]


def test_tiny_unpriced_and_estimated_costs_are_distinguished(api, project, admin):
    api.send(
        make_step_with_cost("0.000012"),
        make_model_step(model="unknown-model"),
        make_model_step(call={"estimated": True}),
    )
    text = admin.get(get_page_url("runs", project)).text
    assert all(amount in text for amount in (">$0.000012<", ">unpriced<", ">~$0.003500<"))
    assert "1 call has no price" in admin.get(get_page_url("overview", project)).text


def test_run_list_renders_cells_and_preserves_filters(api, project, admin):
    api.patch("/project", {"time_zone": "Asia/Kolkata"})
    start_us = to_us(datetime(2025, 6, 10, 12, tzinfo=UTC))
    api.send(
        make_step_with_cost(2, agent="<b>", user="a&b", start_us=start_us, end_us=start_us + 5), make_step_with_cost(1)
    )
    text = admin.get(get_page_url("runs", project, agent="<b>", status="ok", looping="false")).text
    assert re.findall(r'<option value="([^"]*)" selected', text) == ["&lt;b&gt;", "ok", "no"]
    cells = [strip_tags(cell) for cell in re.findall(r"<td.*?</td>", text)]
    assert cells == ["$2.00", "1,100", "&lt;1 ms", "1", "OK", "&lt;b&gt;", "a&amp;b", "Jun 10 2025, 17:30"]
    assert "runs?agent=%3Cb%3E&amp;status=ok&amp;looping=false&amp;user=a%26b" in text


def test_overview_orders_budgets_by_most_used_partition(api, project, admin):
    ada = as_running(make_agent_step("ada"))
    bob = as_running(make_agent_step("bob"))
    api.send(ada, bob, make_step_with_cost(3, ada), make_step_with_cost(1, bob, input_tokens=4900))
    for scope in (
        {"agent": "*", "period": "total", "limit_usd": "10", "action": "stop"},
        {"agent": "*", "period": "total", "limit_tokens": 10_000},
        {"agent": "bob", "period": "run", "limit_usd": "5", "action": "stop"},
        {"agent": "*", "period": "run", "limit_usd": "4"},
        {"agent": "idle", "period": "day", "limit_usd": "1"},
    ):
        api.post("/budgets", scope)
    request_hold(api, make_model_step(bob, agent="bob"))
    budgets = api.get("/budgets")["results"]
    assert budgets == [api.get(f"/budgets/{budget['id']}") for budget in budgets]
    assert [budget["spent"] for budget in budgets] == ["3", 5000, "1", "3", "0"]
    assert [budget["held"] for budget in budgets] == ["0", 1100, "0.0035", "0", "0"]
    budget_statuses = admin.get(get_page_url("overview", project)).context["budget_statuses"]
    assert [status.percent for status in budget_statuses] == [75, 50, 30, 20]


def test_timeline_sums_subtrees_and_marks_ancestors_of_failure(api, project, admin):
    root = make_agent_step(limit_usd="4")
    helper = make_agent_step("helper", root)
    cycle = make_tool_step(root, "cycle")
    api.send(
        root,
        make_step_with_cost(1, root),
        helper,
        make_step_with_cost(2, helper),
        make_tool_step(helper, status="error"),
    )
    api.send({**cycle, "parent_id": cycle["id"]})
    response = admin.get(get_page_url("run", project, root["trace_id"]))
    columns = get_embedded_json(response, "step-columns")
    field_names = ("depth", "name", "failureCount", "cost")
    rows = [{name: columns[name][index] for name in field_names} for index in range(len(columns["spanId"]))]
    assert sorted(rows, key=itemgetter("depth", "name")) == [
        {"depth": 0, "name": "bot", "failureCount": 1, "cost": "$3.00"},
        {"depth": 0, "name": "cycle", "failureCount": 0, "cost": ""},
        {"depth": 1, "name": "gpt-4o", "failureCount": 0, "cost": "$1.00"},
        {"depth": 1, "name": "helper", "failureCount": 1, "cost": "$2.00"},
        {"depth": 2, "name": "gpt-4o", "failureCount": 0, "cost": "$2.00"},
        {"depth": 2, "name": "search", "failureCount": 1, "cost": ""},
    ]
    assert "75% of its $4.00 limit" in response.text


def test_run_export_includes_every_page(api, project, admin, monkeypatch):
    monkeypatch.setattr(search, "MAX_PAGE_SIZE", 1)
    api.send(*(make_step_with_cost(usd, agent="bot") for usd in range(1, 11)), make_step_with_cost(1))
    rows = parse_csv_rows(admin.get(get_page_url("runs", project, agent="bot", sort="cost", limit=2, csv="runs")))
    assert [row["cost_usd"] for row in rows] == [str(usd) for usd in range(10, 0, -1)]


@pytest.mark.parametrize("name", ["overview", "runs", "tools"])
def test_query_string_gets_page_or_explained_400(api, project, admin, name):
    api.send(make_model_step(), make_tool_step())
    for query, expected_status in (
        ({"period": "", "since": " ", "agent": "\0", "name": "\0"}, 200),
        ({"since": "2026-03-01", "until": "2026-03-01"}, 200),
        ({"until": "1970-01-01"}, 200),
        ({"since": "1970-01-01", "until": "1970-02-01"}, 200),
        ({"period": "soon"}, 400),
        ({"since": "2026-03-02", "until": "2026-03-01"}, 400),
        ({"since": "9999-01-01"}, 400),
    ):
        response = admin.get(get_page_url(name, project, **query))
        assert response.status_code == expected_status, query
        assert ('role="alert"' in response.text) is (expected_status == 400), query


def test_overview_reports_dropped_paid_steps(api, project, admin):
    api.send(make_model_step())
    counts = [{"what": "paid_steps", "reason": "no_room", "count": 3}]
    api.post("/heartbeat", {"drops": {"process": "a" * 16, "service": "crawler", "counts": counts}})
    text = admin.get(get_page_url("overview", project)).text
    assert "crawler dropped 3 paid steps" in text
    assert "That spend is missing here." in text
