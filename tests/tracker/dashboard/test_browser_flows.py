import os
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.support.pages import audit_page, get_page_url, open_browser_page, save_screenshot, wait_for_page
from tests.support.steps import as_running, make_agent_step, make_model_step, make_step_with_cost, make_tool_step
from tracker.common.timestamps import DAY_US, SECOND_US, now_us

pytestmark = pytest.mark.django_db(transaction=True)

AGENT_SCRIPT = """
import runtab

runtab.init()
with runtab.run("writer"):
    for number in range(2):
        with runtab.model_call("gpt-4o", input_tokens=1000, max_output_tokens=100) as call:
            call.record(input_tokens=1000, output_tokens=100)
runtab.flush()
"""


@pytest.fixture
def page(admin, live_server, chromium):
    with open_browser_page(chromium, live_server.url, admin) as browser_page:
        yield browser_page


def test_overview_leads_to_costliest_step_in_three_clicks(api, page):
    root = make_agent_step("researcher", start_us=now_us() - DAY_US)
    costliest_step = make_step_with_cost(7, root, input=[{"role": "user", "content": "Read the whole wiki"}])
    api.send(
        root,
        make_step_with_cost(1, root),
        costliest_step,
        make_tool_step(root),
        make_step_with_cost(2, agent="researcher", start_us=root["start_us"]),
    )
    api.send(
        make_step_with_cost(5, agent="coder", start_us=root["start_us"]),
        make_step_with_cost(50, agent="coder", seconds=0),
    )
    page.goto("/")
    page.get_by_role("link", name="Yesterday").click()
    page.wait_for_url("**/?period=yesterday")
    page.get_by_role("rowheader").first.get_by_role("link", name="researcher").click()
    page.locator("section", has_text="Costliest runs").get_by_role("rowheader").first.get_by_role("link").click()
    panel = page.get_by_label("Selected step")
    expect(panel).to_contain_text(costliest_step["id"])
    expect(panel).to_contain_text("Read the whole wiki")
    expect(page.get_by_role("treeitem", selected=True)).to_contain_text("$7.00")


def test_plotted_bar_matches_api_and_links_to_its_runs(api, page):
    expected_step = make_step_with_cost("0.25", agent="ada", start_us=now_us() - 2 * DAY_US)
    api.send(
        expected_step,
        make_step_with_cost("0.75", agent="bob", start_us=expected_step["start_us"]),
        make_step_with_cost("0.000012", agent="ada"),
    )
    page.goto("/")
    wait_for_page(page)
    plotted_series = page.evaluate("document.getElementById('spend-plot').data.map((bars) => [bars.name, bars.y])")
    api_series = api.get("/insights/overview")["spend"]["series"]
    assert plotted_series == [
        [series["name"], [float(usd) or None for usd in series["costs_usd"]]] for series in api_series
    ]
    upper_bar = page.locator(".trace.bars").last.locator(".point").nth(4).bounding_box()
    page.mouse.click(upper_bar["x"] + 5, upper_bar["y"] + upper_bar["height"] - 5)
    expect(page.get_by_label("Runs").get_by_role("rowheader")).to_have_text([f"gpt-4o {expected_step['trace_id'][:8]}"])
    page.get_by_label("Period").select_option("7d")
    page.wait_for_url("**/runs?period=7d&involving=ada&sort=cost")


def test_paused_agent_continues_after_admin_grants_more(api, project, page, live_server, tmp_path):
    api.post("/budgets", {"agent": "writer", "period": "run", "limit_usd": "0.005", "action": "pause"})
    page.goto("/")
    expect(page.get_by_text("Waiting for the first run")).to_be_visible()
    audit_page(page)
    env = os.environ | {"RUNTAB_URL": live_server.url, "RUNTAB_API_KEY": api.key, "RUNTAB_SPOOL_DIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", AGENT_SCRIPT], env=env) as agent:
        try:
            expect(page.get_by_role("heading", level=1)).to_have_text("Overview")  # the poll reloaded the page
            page.get_by_role("link", name="Review").click()
            expect(page.get_by_role("heading", level=1)).to_have_text("writer is paused")
            assert agent.poll() is None
            assert api.get_totals()["model_calls"] == 1
            page.get_by_label("Amount to add").fill("$0.01")
            page.get_by_role("button", name="Grant and continue").click()
            assert agent.wait(60) == 0
        finally:
            agent.kill()
    page.get_by_role("link", name="this run").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("OK")
    expect(page.locator(".stat").first).to_contain_text("$0.007")
    expect(page.get_by_label("Decisions on this run")).to_contain_text("admin granted $0.01 more")


def test_run_list_and_timeline_update_during_live_run(api, project, page):
    root = make_agent_step("crawler")
    page.clock.install()
    page.goto(get_page_url("runs", project))
    api.send(as_running(root))
    page.clock.run_for(3000)
    page.get_by_role("rowheader").get_by_role("link").click()
    expect(page.get_by_role("treeitem")).to_have_count(1)
    api.send(make_model_step(root), make_tool_step(root, status="error", error_message="no route"), root)
    page.clock.run_for(2000)
    expect(page.get_by_role("treeitem")).to_have_count(3)
    expect(page.get_by_role("heading", level=1)).to_contain_text("OK")
    expect(page.locator(".live")).to_have_count(0)
    expect(page.locator(".waterfall #ruler")).to_contain_text("Cost so far")
    expect(page.locator("#ruler")).to_have_count(1)
    expect(page).to_have_title(f"crawler {root['trace_id'][:8]} · runtab")
    page.get_by_role("button", name="Next failure").click()
    expect(page.get_by_label("Selected step")).to_contain_text("no route")


def test_back_button_shows_whole_page_after_poll(api, project, page):
    page.clock.install()
    page.goto(get_page_url("runs", project))
    api.send(make_agent_step("crawler"))
    page.clock.run_for(3000)
    page.get_by_role("rowheader").get_by_role("link").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("crawler")
    page.go_back()
    expect(page.get_by_role("heading", level=1)).to_have_text("Runs")


def test_long_timeline_is_virtualized_and_keyboard_navigable(api, project, page):
    root = make_agent_step(start_us=now_us() - 60 * SECOND_US, seconds=30)
    steps = [make_tool_step(root, f"tool-{number}", start_us=root["start_us"] + number) for number in range(1, 2000)]
    api.send(root, *steps)
    page.goto(get_page_url("run", project, root["trace_id"], step=steps[999]["id"]))
    selected = page.get_by_role("treeitem", selected=True)
    expect(selected).to_contain_text("tool-1000")
    assert page.get_by_role("treeitem").count() < 100
    page.get_by_role("tree").press("End")
    expect(page.get_by_label("Selected step").get_by_role("heading", level=2)).to_have_text("tool-1999")
    assert page.url.endswith(f"?step={steps[-1]['id']}")
    page.keyboard.press("ArrowLeft")  # selects the parent
    page.keyboard.press("ArrowLeft")  # collapses it
    expect(page.get_by_role("treeitem")).to_have_count(1)


def test_form_error_is_in_view_and_focused_and_a_reload_creates_no_second_key(project, api, page):
    page.set_viewport_size({"width": 390, "height": 500})
    page.goto(get_page_url("prices", project))
    page.locator("#rule").get_by_label("Model", exact=True).fill("house")
    page.get_by_role("button", name="Save price").click()
    expect(page.get_by_role("alert")).to_be_in_viewport()
    expect(page.get_by_role("alert")).to_be_focused()

    budget_id = api.post("/budgets", {"period": "day", "limit_usd": "5"})["id"]
    page.goto(get_page_url("budget_edit", project, budget_id))
    page.get_by_label("Limit", exact=True).fill("plenty")
    page.get_by_role("button", name="Save budget").click()
    expect(page.get_by_role("alert")).to_be_in_viewport()
    expect(page.get_by_label("Limit", exact=True)).to_be_focused()
    api.patch(f"/budgets/{budget_id}", {"limit_usd": "7"})
    page.get_by_label("Limit", exact=True).fill("6")
    page.get_by_role("button", name="Save budget").click()
    expect(page.get_by_text("nothing was saved")).to_be_in_viewport()
    save_screenshot(page, "budget-conflict")

    page.goto(get_page_url("keys", project))
    page.get_by_role("button", name="Create key").dblclick()
    key = page.locator("#secret").inner_text()
    page.reload()
    expect(page.locator("#secret")).to_have_text(key)
    assert project.keys.count() == 2  # the other one is that of `api`
