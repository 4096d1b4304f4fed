from datetime import UTC, date

import pytest
from playwright.sync_api import expect

from tests.support.pages import get_page_url, open_browser_page, parse_csv_rows, save_screenshot
from tests.support.steps import make_model_step
from tracker.common.timestamps import HOUR_US, get_midnight_us

COST_FILE = """start_time_iso,amount_value,quantity,quantity_unit,line_item
2026-11-12,25.00,10000000,tokens,"gpt-4o-2024-08-06, input"
2026-11-12,12.00,1000000,tokens,"gpt-4o-2024-08-06, output"
2026-11-11,4.20,,,"=<img src=x>, input"
"""


@pytest.mark.django_db(transaction=True)
def test_uploaded_file_shows_the_difference_by_cause(api, project, admin, chromium, live_server):
    start_us = get_midnight_us(date(2026, 11, 12), UTC) + HOUR_US
    api.send(make_model_step(input_tokens=8_000_000, output_tokens=1_000_000, start_us=start_us))
    with open_browser_page(chromium, live_server.url, admin) as page:

        def upload_file(text):
            page.get_by_label("CSV file").set_input_files({"name": "costs.csv", "mimeType": "text/csv", "buffer": text})
            page.get_by_role("button", name="Import").click()

        page.goto(get_page_url("reconciliation", project))
        upload_file(b"date,cost\nyesterday,1")
        expect(page.get_by_role("alert").first).to_contain_text("Line 2")
        upload_file(COST_FILE.encode())
        expect(page.locator(".stat .value")).to_have_text(["+$11.20", "+$9.20", "$0.00", "+$2.00"])
        assert not page.locator("main img").count()
        save_screenshot(page, "reconciliation")
    rows = parse_csv_rows(admin.get(get_page_url("reconciliation", project, since="2026-11-01", csv="days")))
    assert {row["model"]: row["difference_usd"] for row in rows} == {"gpt-4o": "7", "'=<img-src=x>": "4.2"}


def test_saved_admin_key_is_not_shown(project, admin):
    form = {"provider": "openai", "time_zone": "UTC", "delay_hours": 24, "alert_percent": 5, "alert_min_usd": "$2"}
    admin.post(get_page_url("reconciliation", project), {**form, "admin_key": "sk-admin-secret"})
    response = admin.post(get_page_url("reconciliation", project), form, follow=True)
    assert project.provider_accounts.get().admin_key == "sk-admin-secret"
    assert "sk-admin-secret" not in response.text
