import pytest
from playwright.sync_api import expect

from tests.support.pages import audit_page, get_page_url, open_browser_page, save_screenshot
from tests.support.savings import make_conversation_steps, make_runaway_steps
from tests.support.steps import make_agent_step, make_model_step, make_tool_step
from tracker.runs import search
from tracker.savings.jobs import analyze_outdated_days

UNSAFE_TEXT = '<img src=x> "refund"'


@pytest.mark.django_db(transaction=True)
def test_savings_and_search_results_open_their_steps(api, project, admin, chromium, live_server, monkeypatch):
    loop_steps = make_runaway_steps("research-bot")
    api.send(*loop_steps)
    api.send(*make_conversation_steps([1000, 25_100, 25_300, 25_500], agent=UNSAFE_TEXT, status="error"))
    root = make_agent_step("support-bot", start_us=loop_steps[0]["start_us"] - 1)
    prompt = [{"role": "user", "content": f"{'My parcel is late. ' * 9}I wrote {UNSAFE_TEXT}. {'Please help. ' * 20}"}]
    failure = make_tool_step(root, status="error", error_type="Denied", error_message=f"No {UNSAFE_TEXT} is due")
    api.send(root, make_model_step(root, input=prompt), failure)
    analyze_outdated_days()
    monkeypatch.setattr(search, "TEXT_SCAN_TIMEOUT_S", -1)  # each request searches one run

    with open_browser_page(chromium, live_server.url, admin) as page:
        page.goto(get_page_url("agent", project, name="research-bot"))
        save_screenshot(page, "agent-savings")
        page.get_by_role("link", name="End runs that loop").click()
        page.get_by_label("Agent").select_option("")
        expect(page.locator(".saving .agent").last).to_have_text(UNSAFE_TEXT)
        page.get_by_label("Model").fill("claude-haiku-4-5")
        page.get_by_role("button", name="Compare").click()
        expect(page.locator("#what-if")).to_contain_text("does not judge quality")
        save_screenshot(page, "savings")
        audit_page(page)
        page.locator(".saving a.mono").first.click()
        page.wait_for_url(f"**/runs/{loop_steps[0]['trace_id']}?step={loop_steps[5]['id']}")

        page.goto(get_page_url("runs", project))
        page.get_by_label("Search prompts").fill(UNSAFE_TEXT.upper())
        page.keyboard.press("Enter")
        expect(page.get_by_text("The search has finished")).to_be_visible()
        expect(page.locator("mark")).to_have_text([UNSAFE_TEXT, UNSAFE_TEXT])
        save_screenshot(page, "search")
        audit_page(page)
        page.locator(".excerpt").first.click()
        page.wait_for_url(f"**/runs/{root['trace_id']}?step={failure['id']}")
