import re
from datetime import UTC
from decimal import Decimal
from html import unescape

import pytest
from django.utils.html import strip_tags
from playwright.sync_api import expect

from tests.support.accounts import PASSWORD
from tests.support.pages import get_embedded_json, get_page_url, open_browser_page, parse_csv_rows, wait_for_page
from tests.support.steps import make_agent_step, make_step_with_cost, make_tool_step
from tracker.alerts.models import Alert
from tracker.common.timestamps import DAY_US, HOUR_US, get_period_start, now_us, to_datetime
from tracker.dashboard.views import spend
from tracker.runs.time_range import TimeRange
from tracker.usage import forecast
from tracker.usage.rollups import merge_pending_deltas


def get_month_start(months_ago):
    start_us = get_period_start("month", now_us(), UTC)
    for _ in range(months_ago):
        start_us = get_period_start("month", start_us - 1, UTC)
    return start_us


def make_run(usd, tags=(), agent="bot", start_us=None, **fields):
    root = make_agent_step(agent, tags=list(tags), start_us=start_us, **fields)
    return [root, make_step_with_cost(usd, root)]


def make_company_steps():
    last_month_us = get_month_start(1)
    return [
        *make_run(30, ["team:core", "env:prod"], start_us=last_month_us),
        *make_run(12, ["team:search", "env:prod"], "finder", start_us=get_month_start(0) - HOUR_US, user="acme"),
        *make_run(3, ["env:prod"], start_us=last_month_us + DAY_US),
        *make_run(500, ["team:core", "env:staging"], start_us=last_month_us),
        *make_run(20, ["team:core", "env:prod"], start_us=last_month_us - HOUR_US),
        *make_run(700, ["team:core", "env:prod"], start_us=get_month_start(0)),
    ]


def read_rows(response):
    """Return the text of each cell of the first table's body."""
    rows = re.findall(r"<tr>.*?</tr>", response.text.partition("<tbody>")[2].partition("</tbody>")[0], re.S)
    return [[strip_tags(cell).strip() for cell in re.findall(r"<t[hd].*?</t[hd]>", row, re.S)] for row in rows]


def read_run_totals(response):
    return strip_tags(re.search(r'<p class="run-totals">.*?</p>', response.text)[0])


@pytest.mark.cluster
def test_last_month_production_spend_by_team_leads_to_its_runs(tracker, chromium):
    tracker.post("/steps", {"steps": make_company_steps()})
    with open_browser_page(chromium, tracker.url) as page:
        page.goto(re.findall(r"http\S+/welcome/\S+", tracker.read_log())[0])
        for name, value in {"username": "admin", "password1": PASSWORD, "password2": PASSWORD}.items():
            page.locator(f"[name={name}]").fill(value)
        page.keyboard.press("Enter")
        page.get_by_role("navigation", name="Main").get_by_role("link", name="Spend").click()
        page.get_by_role("link", name="Last month").click()
        page.wait_for_url("**/spend?period=last_month")
        page.get_by_label("Filter by env").select_option("env:prod")
        page.wait_for_url("**tag=env*")

        expect(page.get_by_label("Group by")).to_have_value("tag:team")
        expect(page.locator("tbody th")).to_have_text(["core", "search", "No team"])
        expect(page.locator("tbody .strong")).to_have_text(["$30.00", "$12.00", "$3.00"])
        expect(page.locator("tbody tr").first).to_contain_text("50%")
        expect(page.locator("tfoot")).to_contain_text("$45.00")
        wait_for_page(page)
        expect(page.locator(".trace.bars")).to_have_count(3)

        page.get_by_role("link", name="$30.00").click()
        expect(page.locator(".run-totals")).to_contain_text("1 run · $30.00")
        page.get_by_role("link", name="Remove the filter Tag env:prod").click()
        expect(page.locator(".run-totals")).to_contain_text("2 runs · $530.00")


@pytest.mark.parametrize("group_by", ["tag:team,model", "user,day", "provider", "agent,month", "tool", "day"])
def test_every_spend_figure_leads_to_runs_with_that_cost(api, project, admin, group_by):
    api.send(*make_company_steps())
    query = {"group_by": group_by, "period": "last_month", "tag": "env:prod"}
    response = admin.get(get_page_url("spend", project, **query))
    links = re.findall(r'<td class="num(?: strong)?"><a href="([^"]+)">(\$[\d.]+)</a>', response.text)
    assert links[-1][1] == "$45.00"
    for url, amount in links:
        assert f"· {amount} ·" in read_run_totals(admin.get(unescape(url))), url
    assert sum(y or 0 for bars in get_embedded_json(response, "spend")["data"] for y in bars["y"]) == 45
    csv_rows = parse_csv_rows(admin.get(get_page_url("spend", project, csv="spend", **query)))
    assert [Decimal(row["cost_usd"]) for row in csv_rows] == [Decimal(amount[1:]) for _, amount in links[:-1]]


def test_calendar_month_is_compared_with_whole_previous_month():
    for months_ago in range(1, 13):
        month = TimeRange(get_month_start(months_ago), get_month_start(months_ago - 1), UTC)
        assert month.get_previous_range() == TimeRange(get_month_start(months_ago + 1), month.since_us, UTC)


def test_month_end_forecast_extrapolates_filtered_spend(api, project, admin, monkeypatch):
    monkeypatch.setattr(forecast, "MIN_ELAPSED_PERCENT", 0)
    start_us = get_month_start(0)
    month_us = get_period_start("month", start_us + 31 * DAY_US, UTC) - start_us
    monkeypatch.setattr("tracker.usage.insights.spend.now_us", lambda: start_us + month_us // 4)
    api.send(*make_run(10, ["env:prod"], start_us=start_us), *make_run(99, start_us=start_us))
    assert "$40.00" in admin.get(get_page_url("spend", project, tag="env:prod")).text


def test_lists_are_searched_and_paged(api, project, admin, monkeypatch):
    monkeypatch.setattr(spend, "PAGE_SIZE", 2)
    for index in range(1, 6):
        api.send(*make_run(index, agent=f"Agent_{index}", user=f"User%{index}"))
    api.send(*make_run(9, agent="idle", start_us=get_month_start(3)))
    api.post("/controls", {"agent": "idle", "suspended": True})

    def read_names(url_name, **query):
        return [row[0] for row in read_rows(admin.get(get_page_url(url_name, project, period="7d", **query)))]

    assert read_names("spend_agents", cursor="4") == ["Agent_1", "idle Suspended"]
    assert read_names("spend_agents", q="agent_3") == ["Agent_3"]
    assert read_names("spend_users", cursor="2") == ["User%3", "User%2"]
    assert read_names("spend_users", q="R%4") == ["User%4"]
    assert read_names("spend_users", q="_") == []
    assert read_names("spend_users", agent="Agent_2") == ["User%2"]
    assert read_names("spend_models") == ["gpt-4o"]


@pytest.mark.parametrize("query", [{}, {"agent": "bot"}, {"status": "error"}, {"tag": "env:prod"}])
def test_run_list_totals_cover_every_page(api, project, admin, query):
    start_us = get_month_start(1)
    for index in range(24):
        status = "error" if index % 3 else "ok"
        run_start_us = start_us + index * HOUR_US // 6
        api.send(*make_run(index, ["env:prod"], ("bot", "other")[index % 2], run_start_us, status=status, seconds=900))
        if index == 12:
            merge_pending_deltas()
    bounds = {"since": start_us + HOUR_US + 1, "until": start_us + 3 * HOUR_US + 1}
    for time_query in ({}, {name: to_datetime(time_us).isoformat() for name, time_us in bounds.items()}):
        runs = api.get("/runs", **query, **time_query)["results"]
        response = admin.get(get_page_url("runs", project, limit=2, **query, **time_query))
        assert read_run_totals(response).startswith(
            f"{len(runs)} runs · ${sum(int(run['cost_usd']) for run in runs)}.00"
        )


def test_agent_spend_by_model_equals_its_tile(api, project, admin):
    root = make_agent_step()
    models = [make_step_with_cost(1, root, model=f"model-{index}") for index in range(10)]
    api.send(root, *models, make_tool_step(root, "paid", call={"cost_usd": "10"}), make_tool_step(root, "free"))
    rows = read_rows(admin.get(get_page_url("agent", project, name="bot")))
    assert (rows[0][:2], rows[-1][:2]) == (["paid (tool)", "$10.00"], ["4 others", "$4.00"])
    assert sum(Decimal(row[1][1:]) for row in rows) == 20
    csv_rows = parse_csv_rows(admin.get(get_page_url("agent", project, name="bot", csv="models")))
    assert sum(Decimal(row["cost_usd"]) for row in csv_rows) == 20


def test_overview_of_33_agents_has_distinct_colors_and_critical_alerts_first(api, project, admin):
    for index in range(33):
        api.send(*make_run(100 if index % 12 < 3 else 1, agent=f"agent-{index:02}"))
    for index, severity in enumerate(["critical", *["warning"] * 5]):
        Alert.objects.create(
            project=project, kind="spike", dedup_key=index, severity=severity, title=severity, link="/"
        )
    response = admin.get(get_page_url("overview", project))
    colors = [bars["marker"]["color"] for bars in get_embedded_json(response, "spend")["data"]]
    assert len(set(colors)) == len(colors) == 11
    assert response.context["alerts"][0].severity == "critical"
    assert "The 20 costliest of 33 agents" in response.text
    assert len(read_rows(admin.get(get_page_url("spend_agents", project, period="7d")))) == 33
    assert len(parse_csv_rows(admin.get(get_page_url("overview", project, csv="agents")))) == 33


def test_pages_with_more_agents_than_they_list_say_so_and_take_any_name(api, project, admin, monkeypatch):
    monkeypatch.setattr("tracker.dashboard.query_params.MAX_INDEXED_AGENTS", 25)
    steps = [make_tool_step(agent=f"agent-{index:02}") for index in range(25)]
    api.send(*steps, make_tool_step(agent="agent-24", status="error"))
    response = admin.get(get_page_url("tools", project, name="search"))
    assert [row[0] for row in read_rows(response)[:2]] == ["agent-24", "agent-00"]
    assert "The 20 of 25 agents" in response.text
    assert '<input name="agent"' in response.text
