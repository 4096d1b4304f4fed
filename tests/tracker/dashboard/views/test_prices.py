import re

import pytest
from playwright.sync_api import expect

from tests.support.pages import audit_page, get_page_url, open_browser_page, save_screenshot, sign_in_as
from tests.support.steps import make_model_step
from tracker.ledger import reprice
from tracker.operations.project_settings import set_time_zone
from tracker.prices.models import PriceRule


@pytest.mark.parametrize(
    ("raw_input", "expected_rate"), [("$2.50", "2.50"), ("2,5", "2.5"), ("0,075", "0.075"), ("1,250", None)]
)
def test_rate_field_parses_dollar_sign_and_decimal_comma(project, raw_input, expected_rate):
    form_data = {"model": "mine", "input_usd_per_million": raw_input, "output_usd_per_million": "0"}
    response = sign_in_as(project).post(get_page_url("prices", project), form_data)
    if expected_rate:
        assert PriceRule.objects.get().rates == {"input_mtok": expected_rate, "output_mtok": "0"}
    else:
        assert "no thousands separator" in response.text


RATES = {"input_usd_per_million": "2", "output_usd_per_million": "8"}


def get_prices_html(project):
    return sign_in_as(project).get(get_page_url("prices", project)).text


@pytest.mark.parametrize(
    ("token_rate", "expected_description", "expected_cost"), [("1", "$1 in, $1 out", "0.011"), ("0", "Free", "0")]
)
def test_blank_search_fee_is_called_free_only_if_it_is_not_charged(
    api, project, token_rate, expected_description, expected_cost
):
    rates = {"input_usd_per_million": token_rate, "output_usd_per_million": token_rate}
    form_data = {"model": "claude-sonnet-4-5", "web_search_usd_per_thousand": "", **rates}
    sign_in_as(project).post(get_page_url("prices", project), form_data)
    api.send(make_model_step(model="claude-sonnet-4-5", call={"usage": {"input_tokens": 1000, "web_searches": 1}}))
    assert api.get_totals()["cost_usd"] == expected_cost

    html = get_prices_html(project)
    [fee_input] = re.findall(r'<input[^>]*name="web_search_usd_per_thousand"[^>]*>', html)
    assert 'placeholder="As in the catalog"' in fee_input
    assert re.search(rf"<td[^>]*>\s*{re.escape(expected_description)}\s*</td>", html)


def test_local_model_with_a_catalog_name_can_be_fixed(api, project):
    api.send(make_model_step(model="deepseek-r1", call={"provider": "ollama"}))
    assert "Mark free" in get_prices_html(project)


def test_calls_without_usage_are_explained_and_offer_no_price(api, project):
    api.send(make_model_step(call={"usage": {}}))
    html = get_prices_html(project)
    assert "These calls reported no usage" in html
    assert "Mark free" not in html


def test_dated_rule_keeps_its_date_after_a_time_zone_change(api, project):
    rule = {"model": "custom", "since": "2026-06-01", **RATES}
    api.post("/prices", rule)
    set_time_zone(project.id, "America/Los_Angeles")
    assert "Jun 1 2026 (UTC)" in get_prices_html(project)
    api.post("/prices", rule)
    assert PriceRule.objects.get().time_zone == "America/Los_Angeles"


def test_alias_is_flagged_before_and_after_its_target_is_removed(api, project):
    target = api.post("/prices", {"model": "custom", **RATES})
    api.post("/prices", {"model": "team-chat", "alias_of": "Custom"})
    html = get_prices_html(project)
    assert "will have no price: team-chat" in html
    assert "Target has no price" not in html
    api.delete(f"/prices/{target['id']}")
    assert "Target has no price" in get_prices_html(project)
    assert api.get("/prices")["results"][0]["broken"]


@pytest.mark.django_db(transaction=True)
def test_discount_is_saved_and_estimate_is_explained_in_browser(api, project, chromium, live_server):
    usage = {"input_tokens": 1000, "cache_read_tokens": 400, "output_tokens": 100, "code_executions": 2}
    step = make_model_step(call={"usage": usage, "context": {"service_tier": "<b>scale</b>"}})
    api.send(step)
    with open_browser_page(chromium, live_server.url, sign_in_as(project)) as page:
        page.goto(get_page_url("prices", project))
        page.get_by_label("Provider").fill("openai")
        page.get_by_label("Percent off").fill("15 %")
        page.keyboard.press("Enter")
        expect(page.get_by_role("cell", name="15% off the catalog")).to_be_visible()
        expect(page.get_by_text("set the price of all openai models")).to_be_visible()
        save_screenshot(page, "prices-discount")
        while reprice.advance_repricings():
            pass
        page.goto(get_page_url("run", project, step["trace_id"], step=step["id"]))
        expect(page.get_by_text("No rate is known for code_executions (2).")).to_be_visible()
        expect(page.get_by_text("No rate is known for service_tier=<b>scale</b>.")).to_be_visible()
        audit_page(page)
        save_screenshot(page, "step-estimated")


@pytest.mark.django_db(transaction=True)
def test_alias_reprices_unpriced_model_in_browser(api, project, chromium, live_server):
    api.send(make_model_step(model="team-chat"), make_model_step(model="<b>local</b>"))
    with open_browser_page(chromium, live_server.url, sign_in_as(project)) as page:
        page.goto(get_page_url("prices", project))
        page.get_by_label("Price team-chat as").fill("gpt-4o")
        page.keyboard.press("Enter")
        expect(page.get_by_text("Pricing history again")).to_be_visible()
        audit_page(page)
        save_screenshot(page, "prices")
        while reprice.advance_repricings():
            pass
        expect(page.get_by_text("Pricing history again")).to_be_hidden()
        expect(page.locator("#pricing-status strong")).to_have_text("<b>local</b>")
    assert api.get_totals()["cost_usd"] == "0.0035"
