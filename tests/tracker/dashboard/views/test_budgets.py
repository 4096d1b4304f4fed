from datetime import UTC, datetime

import pytest
import time_machine
from playwright.sync_api import expect

from tests.support.pages import audit_page, get_page_url, open_browser_page, save_screenshot, sign_in_as
from tests.support.steps import as_running, make_agent_step, make_model_step, make_step_with_cost
from tracker.audit.models import AuditEntry
from tracker.budgets.models import Budget, StoppedRun
from tracker.common.timestamps import DAY_US, HOUR_US, now_us
from tracker.dashboard.forms.common import format_amount_input
from tracker.runs.models import Agent

FORM_DATA = {"unit": "usd", "period": "day", "action": "stop", "on_outage": "stop", "pause_timeout_s": 60}


def send_daily_spend(api, *amounts):
    """Send one call per amount: the first yesterday, the second the day before, and so on."""
    api.send(
        *(
            make_step_with_cost(usd, agent="bot", start_us=now_us() - days * DAY_US)
            for days, usd in enumerate(amounts, 1)
        )
    )


@pytest.mark.parametrize(
    ("raw_input", "unit", "limit"),
    [("2M", "tokens", 2 * 10**6), ("2,000,000", "tokens", 2 * 10**6), (" $0.50", "usd", 5 * 10**8)],
)
def test_budget_form_parses_formatted_limit(project, raw_input, unit, limit):
    client = sign_in_as(project)
    client.post(
        get_page_url("budget_new", project), {**FORM_DATA, "limit": raw_input, "unit": unit, "thresholds": "50%, 90"}
    )
    budget = Budget.objects.get()
    assert budget.limit == limit
    assert budget.unit == unit
    assert budget.thresholds == [50, 90]
    initial_data = client.get(get_page_url("budget_edit", project, budget.id)).context["form"].initial
    client.post(get_page_url("budget_edit", project, budget.id), initial_data)
    assert AuditEntry.objects.in_category("budgets").count() == 1  # saving the unchanged form recorded no change


def test_amount_input_has_cents_and_full_precision():
    assert [format_amount_input(nanos, "usd") for nanos in (2_500_000_000, 10**10, 1)] == [
        "$2.50",
        "$10.00",
        "$0.000000001",
    ]


def test_ambiguous_limit_is_rejected_with_its_cause(project):
    response = sign_in_as(project).post(
        get_page_url("budget_new", project), {**FORM_DATA, "limit": "1.234", "unit": "tokens"}
    )
    assert "is ambiguous" in response.text
    assert not Budget.objects.exists()


def test_limit_suggestion_counts_periods_over_limit(api):
    send_daily_spend(api, 1, 2, 3, 7)
    expected = {"samples": 4, "median": "3", "peak": "7", "suggested": "10"}
    assert api.get("/budget-advice", agent="bot", period="day") == {**expected, "trips": 0}
    assert api.get("/budget-advice", agent="bot", period="run", limit="$2") == {**expected, "trips": 2}
    assert api.get("/budget-advice", agent="other", period="day")["suggested"] is None


@time_machine.travel(datetime(2026, 6, 10, 6, tzinfo=UTC), tick=False)
def test_forecast_extrapolates_current_spend_rate(api):
    api.send(
        make_step_with_cost(1, start_us=now_us() - 5 * HOUR_US), make_step_with_cost(2, start_us=now_us() - HOUR_US)
    )
    budget = api.post("/budgets", {"period": "day", "limit_usd": "6"})
    burn_down = api.get(f"/budgets/{budget['id']}/burn-down")
    assert [point["spent"] for point in burn_down["points"]] == ["0", "0", "1", "1", "3", "3"]
    assert burn_down["forecast"] == "12"
    assert burn_down["runs_out_at"] == "2026-06-10T12:00:00Z"


def test_budget_pages_show_partition_name_and_inexact_marker(api, project, admin):
    api.send(make_model_step(user="a*b", model="unknown-model"), make_model_step(user="a*b", call={"estimated": True}))
    budget = api.post("/budgets", {"user": "*", "period": "total", "limit_usd": "6"})
    expected_counts = {
        get_page_url("overview", project): 3,
        get_page_url("budgets", project): 1,
        get_page_url("budget", project, budget["id"]): 2,
    }
    for url, expected_count in expected_counts.items():
        text = admin.get(url).text
        assert text.count(">~$0.0035+<") == expected_count, url
        assert "a*b" in text, url


def test_period_export_escapes_formulas(api, project):
    api.send(make_step_with_cost(1, agent="=cmd()"))
    budget = api.post("/budgets", {"agent": "*", "period": "total", "limit_usd": "6"})
    response = sign_in_as(project, "viewer").get(get_page_url("budget", project, budget["id"], csv="periods"))
    assert b"".join(response.streaming_content).decode().splitlines()[1].endswith(",'=cmd(),,,usd,6,1,0,5,")


def test_admin_can_stop_run(api, project):
    root = as_running(make_agent_step())
    api.send(root)
    client = sign_in_as(project)
    client.post(get_page_url("run_stop", project, root["trace_id"]))
    assert StoppedRun.objects.get().stopped_by == "admin"


def test_admin_can_suspend_and_resume_agent(api, project):
    api.send(make_agent_step())
    client = sign_in_as(project)
    for value, expected in (("1", True), ("0", False), ("True", True), ("false", False)):
        client.post(get_page_url("agent_control", project), {"name": "bot", "suspended": value})
        assert Agent.objects.get().suspended is expected


@pytest.mark.django_db(transaction=True)
def test_token_budget_can_be_created_in_browser(api, project, chromium, live_server):
    send_daily_spend(api, 1, 2, 3)
    api.send(make_model_step(None, 400_000, agent="bot"))
    api.post("/budgets", {"agent": "*", "period": "month", "limit_usd": "1.20", "action": "pause"})
    with open_browser_page(chromium, live_server.url, sign_in_as(project)) as page:
        page.goto(get_page_url("budgets", project))
        page.get_by_role("link", name="New budget").click()
        page.get_by_label("Agent", exact=True).fill("bot")
        page.get_by_label("Unit").select_option("tokens")
        page.get_by_label("Stop the agent").check()
        page.get_by_label("Limit", exact=True).fill("2M")
        expect(page.get_by_text("2,000,000 tokens would have tripped 0 times out of the last 4")).to_be_visible()
        audit_page(page)
        save_screenshot(page, "budget-form")
        page.get_by_role("button", name="Save budget").click()
        expect(page.get_by_role("heading", level=1)).to_have_text("2,000,000 tokens per day for bot")
        expect(page.get_by_label("How it stands")).to_contain_text("1,599,900 tokens")
        audit_page(page)
        save_screenshot(page, "budget")
        page.get_by_role("link", name="Budgets").click()
        save_screenshot(page, "budgets")


def test_budget_list_has_one_number_of_decimal_places(api, project):
    api.post("/budgets", {"agent": "small", "period": "day", "limit_usd": "0.05"})
    api.post("/budgets", {"agent": "large", "period": "day", "limit_usd": "9"})
    api.send(make_step_with_cost(0.0123, agent="small"), make_step_with_cost(6.5, agent="large"))
    page = sign_in_as(project).get(get_page_url("budgets", project)).text
    assert all(f">{amount}<" in page for amount in ("$0.0123", "$0.0377", "$6.5000", "$2.5000", "$0.0000"))
