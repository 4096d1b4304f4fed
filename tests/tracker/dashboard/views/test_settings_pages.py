import re

import pytest

from tests.support.accounts import PASSWORD, create_member, get_link_path
from tests.support.pages import PHONE_VIEWPORT, audit_page, get_page_url, open_browser_page, save_screenshot, sign_in_as
from tests.support.steps import make_agent_step
from tracker.accounts.api_keys import authenticate_key
from tracker.accounts.login_tokens import create_owner_link
from tracker.runs.models import Content

HTML_NAME = "<img src=x onerror=alert(1)>"


def audit_and_capture(page, name):
    audit_page(page)
    save_screenshot(page, name)


def test_owner_sets_up_project_and_invites_member_in_browser(api, live_server, chromium):
    api.send(make_agent_step(user="acme", input="hello"))
    with open_browser_page(chromium, live_server.url) as page:
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(get_link_path(create_owner_link()))
        audit_and_capture(page, "welcome")
        page.get_by_label("Username").fill("root")
        page.get_by_label("Password", exact=True).fill(PASSWORD)
        page.get_by_label("Password again").fill(PASSWORD)
        page.get_by_role("button", name="Create account").click()

        page.get_by_role("link", name="Settings").click()
        page.get_by_label("Time zone").select_option("Asia/Kolkata")
        page.get_by_role("button", name="Save project").click()
        page.get_by_label("Days to keep content").fill("30")
        page.get_by_role("button", name="Save retention").click()
        page.get_by_text("Content is kept for 30 days.").wait_for()
        audit_and_capture(page, "settings")
        page.get_by_label("End user").fill("acme")
        page.get_by_role("button", name="Delete content").click()
        page.get_by_text("Deleted the content from 1 run.").wait_for()
        page.get_by_label("Id to erase").fill("acme")
        page.get_by_role("button", name="Erase end user").click()
        page.get_by_text("The end user is erased.").wait_for()
        saved_project = api.get("/project")
        assert saved_project["time_zone"] == "Asia/Kolkata"
        assert saved_project["retention_days"] == 30
        assert saved_project["content_bytes"] == 0

        page.get_by_role("link", name="API keys").click()
        page.get_by_label("Name").fill(HTML_NAME)
        page.get_by_role("button", name="Create key").click()
        key = page.locator("#secret").inner_text().rpartition("=")[2]
        assert authenticate_key(key).scope == "ingest"
        audit_and_capture(page, "keys")
        page.get_by_role("row", name=HTML_NAME).get_by_role("button", name="Revoke").click()
        page.get_by_text("is revoked").wait_for()
        assert authenticate_key(key) is None
        assert key not in page.content()

        page.get_by_role("link", name="Members").click()
        page.get_by_label("Username").fill("ann.with.a.long.address@example.com")
        page.get_by_role("button", name="Invite").click()
        invitation_url = page.locator("#secret").inner_text()
        audit_and_capture(page, "members")
        page.set_viewport_size(PHONE_VIEWPORT)
        page.get_by_role("button", name="Make admin").click()
        page.get_by_text("now has the admin role").wait_for()
        audit_page(page)

        page.goto(get_link_path(invitation_url))
        page.get_by_label("New password", exact=True).fill(PASSWORD)
        page.get_by_label("New password again").fill(PASSWORD)
        page.get_by_role("button", name="Save and sign in").click()
        page.get_by_label("Account").click()
        page.get_by_role("button", name="Sign out").click()
        page.get_by_role("heading", name="Sign in").wait_for()
        audit_and_capture(page, "login")
        page.get_by_label("Username").fill("Ann.with.a.long.address@example.com")
        page.get_by_label("Password").fill(PASSWORD)
        page.get_by_role("button", name="Sign in").click()
        page.get_by_label("Account").click()
        page.get_by_role("link", name="Change password").click()
        audit_and_capture(page, "password")


@pytest.mark.parametrize(
    ("url_name", "expected_controls"),
    [("settings", ["name", "time_zone", "retention_days"]), ("members", []), ("keys", [])],
)
def test_viewer_gets_no_enabled_form_control(api, project, url_name, expected_controls):
    create_member(project, "ann")
    content = sign_in_as(project, "viewer").get(get_page_url(url_name, project)).text.partition("<main")[2]
    assert "<button" not in content
    controls = re.findall(r'<(?:select|textarea|input(?! type="hidden"))[^>]*', content)
    is_disabled_by_name = {re.search(r' name="(\w+)"', control)[1]: " disabled" in control for control in controls}
    assert is_disabled_by_name == dict.fromkeys(expected_controls, True)


@pytest.mark.parametrize(
    ("url_name", "form_data", "expected_error"),
    [
        ("settings", {"name": "a\x07", "time_zone": "UTC"}, "control characters"),
        ("settings", {"name": "a", "time_zone": "Mars"}, "valid choice"),
        ("settings_retention", {"retention_days": "0"}, "greater than or equal to 1"),
        ("settings_erase", {"user": "", "trace_id": ""}, "either an end user or a run"),
        ("settings_erase", {"user": "Acme"}, "No run matches"),
        ("members", {"username": "two words", "role": "viewer"}, "letters, digits"),
        ("keys", {"name": "a\0", "scope": "read"}, "Null characters"),
    ],
)
def test_invalid_settings_form_shows_its_error(api, project, url_name, form_data, expected_error):
    api.send(make_agent_step(user="acme", input="hello"))
    assert expected_error in sign_in_as(project).post(get_page_url(url_name, project), form_data).text
    assert Content.objects.exists()


def test_admin_can_leave_project(project):
    create_member(project, "ann", "admin")
    client = sign_in_as(project)
    membership = project.members.get(user__username="admin")
    assert (
        client.post(get_page_url("member_remove", project, membership.id), follow=True).request["PATH_INFO"] == "/login"
    )
