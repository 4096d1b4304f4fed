"""The run page, its live updates and the pages that it leads to, in a browser."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.alerts import evaluate_alerts
from tests.support.looping_run import ERROR_MESSAGE, send_looping_run
from tests.support.pages import PHONE_VIEWPORT, get_page_url, open_browser_page, save_screenshot
from tests.support.steps import as_running, make_agent_step, make_model_step, make_tool_step
from tracker.common.timestamps import HOUR_US, MINUTE_US, now_us
from tracker.dashboard import waterfall

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def page(admin, live_server, chromium):
    with open_browser_page(chromium, live_server.url, admin) as browser_page:
        yield browser_page


@pytest.mark.cluster
def test_alert_leads_to_cause_in_three_clicks(api, project, page):
    send_looping_run(api)
    evaluate_alerts()
    page.goto(get_page_url("overview", project))
    page.get_by_role("link", name="Alerts", exact=True).click()
    page.get_by_role("link", name="A run of restocker is looping").click()
    findings = page.get_by_label("Findings")
    expect(findings).to_contain_text("gpt-4o → get_stock repeated 330 times")
    expect(findings).to_contain_text("get_stock failed 330 times with PermissionError")
    expect(page.get_by_role("treeitem")).to_have_count(3)
    expect(page.get_by_role("treeitem", selected=True)).to_contain_text("\N{MULTIPLICATION SIGN}330")
    expect(page.get_by_role("img", name="The first prompt had 1,500 tokens, and the largest 117,000")).to_be_visible()
    save_screenshot(page, "looping-run")
    findings.get_by_role("link", name="get_stock", exact=True).click()
    expect(page.get_by_role("treeitem", selected=True)).to_contain_text("get_stockFailed")
    expect(page.get_by_role("treeitem", selected=True)).to_be_in_viewport()
    expect(page.get_by_label("Selected step")).to_contain_text(ERROR_MESSAGE)

    page.get_by_role("link", name="Compare with a typical run").click()
    expect(page.get_by_label("Aligned steps").get_by_role("row", name="get_stock")).to_contain_text("330 failed")
    save_screenshot(page, "comparison")


def test_selected_step_of_long_deep_run_is_loaded_and_visible(api, project, page, monkeypatch):
    monkeypatch.setattr(waterfall, "MAX_EAGER_STEP_COUNT", 100)
    monkeypatch.setattr(waterfall, "RANGE_SIZE", 50)
    chain = [make_agent_step(start_us=now_us() - HOUR_US, seconds=9)]
    for depth in range(12):
        chain.append(make_agent_step(f"delegate-{depth}", chain[-1]))
    tools = [make_tool_step(chain[-1], f"fetch_document_{index}") for index in range(200)]
    for index in (45, 170):
        tools[index] |= {"status": "error", "error_message": f"document {index} is locked"}
    api.send(*chain, *tools)
    page.set_viewport_size(PHONE_VIEWPORT)
    page.goto(get_page_url("run", project, chain[0]["trace_id"], step=tools[45]["id"]))
    selected = page.get_by_role("treeitem", selected=True)
    expect(selected).to_be_in_viewport(ratio=0.9)
    assert selected.locator(".truncate").bounding_box()["width"] > 70
    page.get_by_role("button", name="Next failure").click()
    expect(page.get_by_label("Selected step")).to_contain_text("document 170 is locked")
    expect(selected).to_be_in_viewport(ratio=0.9)
    save_screenshot(page, "deep-run")
    page.get_by_role("tree").press("ArrowLeft")  # selects the range
    page.keyboard.press("ArrowUp")
    expect(selected).to_contain_text(re.compile("Steps 101.150"))
    page.keyboard.press("ArrowRight")
    expect(selected).to_have_attribute("aria-expanded", "true")
    page.keyboard.press("PageDown")
    expect(selected).to_contain_text("fetch_document_119")
    expect(selected).to_be_in_viewport(ratio=0.9)


def test_live_label_is_true_and_ended_run_reopens(api, project, page):
    root = make_agent_step("web")
    worker = make_agent_step("worker", root)
    api.send(root)
    page.context.grant_permissions(["clipboard-write"])
    page.clock.install()
    page.goto(get_page_url("run", project, root["trace_id"]))
    label = page.locator(".live")
    expect(label).to_have_count(0)
    api.send(as_running(worker))
    page.clock.run_for(10_000)
    expect(label).to_have_text("Live")
    expect(page.get_by_role("button", name="Stop")).to_be_visible()

    page.get_by_role("button", name="Copy id").press("Enter")
    page.wait_for_function("() => document.querySelector('[data-copy]').dataset.label && getSelection().isCollapsed")
    api.send(make_model_step(worker))
    page.clock.run_for(2000)
    expect(page.get_by_role("treeitem")).to_have_count(3)
    expect(page.locator("[data-copy]")).to_be_focused()

    page.locator("#run-id").select_text()
    page.clock.run_for(2000)
    expect(label).to_have_text("Updates paused")
    page.evaluate("getSelection().removeAllRanges()")
    page.clock.run_for(2000)
    expect(label).to_have_text("Live")


def test_run_list_reports_outage_and_resets_filter_on_back(api, project, admin, live_server, chromium):
    api.send(make_agent_step("crawler"))
    # The failed polls are console errors, which the `page` fixture would report.
    page = chromium.new_page(base_url=live_server.url)
    page.context.add_cookies(
        [{"name": c.key, "value": c.value, "url": live_server.url} for c in admin.cookies.values()]
    )
    page.clock.install()
    page.goto(get_page_url("runs", project))
    for is_offline, expected_label in ((True, "Not updating"), (False, "Live")):
        page.context.set_offline(is_offline)
        page.clock.run_for(3000)
        expect(page.locator(".live")).to_contain_text(expected_label)
    page.get_by_label("Status").select_option("error")
    page.wait_for_url("**status=error*")
    page.go_back()
    expect(page.get_by_role("rowheader")).to_contain_text("crawler")
    expect(page.get_by_label("Status")).to_have_value("")


def test_conversation_leads_to_whole_prompt_of_its_last_turn(api, project, page):
    exchanges = [("Where is order 7?", "It left Porto today."), ("When will it arrive?", "On Tuesday, before noon.")]
    previous_message = {"role": "system", "content": "You are a support agent."}
    for index, (question, answer) in enumerate(exchanges):
        root = make_agent_step(
            "support", conversation="ticket-7", user="acme", start_us=now_us() - (5 - index) * MINUTE_US
        )
        messages = [previous_message, {"role": "user", "content": question}]
        previous_message = {"role": "assistant", "content": answer}
        content = {"input": messages, "output": [previous_message], "attributes": {"earlier_messages": 2 * index}}
        api.send(root, make_model_step(root, 1000 * (index + 1), **content), make_tool_step(root, "find_order"))
    page.goto(get_page_url("runs", project))
    page.get_by_role("link", name="Conversations").click()
    save_screenshot(page, "conversations")
    page.get_by_role("link", name="ticket-7").click()
    expect(page.locator(".stat").first).to_contain_text("$0.0095")
    expect(page.locator(".turn .num")).to_have_text(["$0.0035", "$0.0060"])
    expect(page.locator(".message p")).to_have_text([text for exchange in exchanges for text in exchange])
    save_screenshot(page, "conversation")
    page.get_by_role("link", name="Turn 2").click()
    save_screenshot(page, "short-run")
    page.get_by_role("link", name="Whole prompt").click()
    expect(page.locator(".message p")).to_have_text(["You are a support agent.", *exchanges[0], exchanges[1][0]])
    save_screenshot(page, "prompt")
