import pytest
from playwright.sync_api import expect

from tests.support.holds import request_hold
from tests.support.pages import audit_page, get_page_url, open_browser_page, parse_csv_rows, save_screenshot
from tests.support.steps import make_step_with_cost
from tracker.common.timestamps import get_period_bounds, now_us
from tracker.dashboard.views import budgets, statements


@pytest.mark.cluster
@pytest.mark.django_db(transaction=True)
def test_default_with_an_exception_is_created_in_the_browser_and_enforced(api, project, admin, chromium, live_server):
    api.send(*(make_step_with_cost(usd, agent="bot", user=user) for user, usd in (("acme", 40), ("zed", 4))))
    with open_browser_page(chromium, live_server.url, admin) as page:
        page.goto(get_page_url("budget_new", project, period="total", action="stop"))
        page.get_by_label("Name", exact=True).fill("customers")
        page.get_by_label("End user").fill("*")
        page.get_by_label("Limit", exact=True).fill("$5")
        page.get_by_role("button", name="Save budget").click()
        acme_row = page.get_by_role("row").filter(has_text="acme")
        expect(acme_row).to_contain_text("Over")

        acme_row.get_by_role("link", name="Make an exception").click()
        expect(page.get_by_label("End user")).to_have_value("acme")
        page.get_by_label("Limit", exact=True).fill("100")
        page.get_by_label("Tag", exact=True).fill("team:core")
        page.get_by_role("button", name="Save budget").click()
        expect(page.locator(".errorlist")).to_contain_text("customers counts all tags together")
        save_screenshot(page, "budget-exception-form")
        page.get_by_label("Tag", exact=True).fill("")
        page.get_by_role("button", name="Save budget").click()

        page.locator(".subtitle").get_by_role("link", name="customers").click()
        expect(page.get_by_role("region", name="Periods").get_by_role("row").nth(1)).to_contain_text("Exception")
        expect(page.get_by_role("region", name="Exceptions")).to_contain_text("$40.00")
        expect(page.get_by_label("How it stands")).to_contain_text("$4.00")
        save_screenshot(page, "budget-default")
        audit_page(page)
        page.goto(get_page_url("budgets", project))
        expect(page.get_by_role("row").nth(1)).to_contain_text("Default with 1 exception")
        save_screenshot(page, "budget-list")
        page.get_by_label("Find a budget").fill("acme")
        page.keyboard.press("Enter")
        expect(page.locator("tbody tr")).to_have_count(1)
        expect(page.locator("tbody tr")).to_contain_text("Exception to customers")
    statuses = [request_hold(api, make_step_with_cost(2, user=user))["status"] for user in ("acme", "zed")]
    assert statuses == ["granted", "refused"]


def test_budget_list_is_paged_and_filtered_by_state(api, project, admin, monkeypatch):
    monkeypatch.setattr(budgets, "BUDGETS_PER_PAGE", 2)
    for agent in ("ada", "bob", "eve"):
        api.post("/budgets", {"name": f"{agent}-daily", "agent": agent, "period": "day", "limit_usd": 1})
    api.post("/controls", {"agent": "bob", "suspended": True})

    def list_names(**query):
        rows = admin.get(get_page_url("budgets", project, **query)).context["rows"]
        return [status.budget.name for status, *_ in rows]

    assert list_names() == list_names(page="x") == ["ada-daily", "bob-daily"]
    assert list_names(page=2) == list_names(q="EVE daily") == ["eve-daily"]
    assert list_names(state="suspended") == ["bob-daily"]
    assert list_names(q="\0") == []


@pytest.mark.django_db(transaction=True)
def test_statement_is_issued_adjusted_and_scheduled_in_the_browser(
    api, project, admin, chromium, live_server, receiver
):
    start_us = get_period_bounds("month", now_us(), project.zone)[0] - 10**9
    costs = {"team:core": "1204.5", "team:<img src=x>": "31.25", "nightly": "2"}
    api.send(*(make_step_with_cost(usd, tags=[tag], start_us=start_us) for tag, usd in costs.items()))
    api.post("/channels", {"kind": "webhook", "url": receiver.url, "name": "Finance"})
    with open_browser_page(chromium, live_server.url, admin) as page:
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(get_page_url("statements", project))
        page.get_by_label("Group by").select_option("tag:team")
        page.get_by_role("button", name="View statement").click()
        page.get_by_role("button", name="Issue statement").click()
        expect(page.get_by_label("Totals")).to_contain_text("Total as issued$1,237.75")

        api.send(make_step_with_cost(3, tags=["team:core"], start_us=start_us))
        page.get_by_role("button", name="Send").click()
        expect(page.get_by_role("row").nth(1)).to_contain_text("$1,204.50 +$3.00 +1 call $1,207.50")
        expect(page.get_by_role("row").nth(2)).to_contain_text("<img src=x>")
        save_screenshot(page, "statement")
        audit_page(page)
        page.emulate_media(media="print")
        expect(page.get_by_role("button", name="Print")).to_be_hidden()
        page.emulate_media(media="screen")
        page.get_by_role("link", name="core").click()
        expect(page.locator("tbody tr")).to_have_count(2)

        page.goto(get_page_url("statements", project))
        page.get_by_role("button", name="Schedule").click()
        expect(page.get_by_role("listitem")).to_contain_text("Monthly statement by agent")
        save_screenshot(page, "statements")
    assert "Statement for" in admin.get(get_page_url("alerts", project, all="on")).text


def test_statement_page_sums_the_lines_of_other_pages(api, project, admin, monkeypatch):
    monkeypatch.setattr(statements, "LINES_PER_PAGE", 1)
    api.send(*(make_step_with_cost(usd, user=f"user {usd}", seconds=0) for usd in (1, 2, 4)))
    month = api.get("/usage", group_by="month")["groups"][0]["key"]
    response = admin.get(get_page_url("statement_draft", project, month=month, group_by="user"))
    assert (response.context["other_count"], response.context["other_line"].issued.cost_nanos) == (2, 3 * 10**9)
    assert "Issue statement" not in response.text
    rows = parse_csv_rows(admin.get(get_page_url("statement_draft", project, month=month, group_by="user", csv="")))
    assert [row["cost_usd"] for row in rows] == ["4", "2", "1"]
    assert admin.get(get_page_url("statement_draft", project, month="soon")).status_code == 400
