import re
import subprocess
import sys
from datetime import timedelta
from urllib.parse import parse_qs, urlsplit

import pytest
import time_machine
from django.core.management import CommandError, call_command
from django.test import Client
from django.utils import timezone
from playwright.sync_api import expect

from tests.support.accounts import (
    PASSWORD,
    choose_password,
    create_member,
    get_link_path,
    is_signed_in,
    log_in,
    make_signed_in_client,
)
from tests.support.pages import DESKTOP_VIEWPORT, audit_page, save_screenshot
from tests.support.services import find_free_port
from tracker.accounts.login_tokens import create_owner_link

ANN = {"email": "ann@example.com", "email_verified": True}


@pytest.fixture
def ann(project, identity_provider):
    identity_provider.set_user("ann", **ANN)
    return create_member(project, "ann@example.com")


def test_owner_and_members_sign_in_with_sso_in_browser(identity_provider, live_server, chromium):
    identity_provider.configure(live_server.url, RUNTAB_OIDC_ROLES="group:platform=admin", RUNTAB_PASSWORD_LOGIN="off")
    identity_provider.set_user("root", email="root@example.com", email_verified=True)
    identity_provider.set_user("ann", **ANN, groups=["platform"])
    identity_provider.set_user("eve", email="eve@example.org", email_verified=True)
    page = chromium.new_page(base_url=live_server.url, viewport=DESKTOP_VIEWPORT)
    page.set_default_timeout(60_000)

    def authorize(subject):
        page.get_by_label("Subject").fill(subject)
        page.get_by_role("button", name="Authorize").click()

    def sign_in(subject, path):
        page.context.clear_cookies()
        page.goto(path)
        save_screenshot(page, "sso-login")
        expect(page.get_by_label("Password")).to_have_count(0)
        page.get_by_role("link", name="Sign in with SSO").click()
        authorize(subject)

    page.goto(create_owner_link())
    page.get_by_role("button", name="Continue with SSO").click()
    authorize("root")
    page.get_by_role("link", name="Settings").click()
    page.get_by_role("link", name="API keys").click()

    sign_in("ann", page.url)
    page.get_by_label("Name").fill("ci")
    page.get_by_role("button", name="Create key").click()
    expect(page.get_by_role("row", name="ci")).to_contain_text("ann@example.com")
    page.get_by_role("link", name="Members").click()
    expect(page.get_by_text("Role from single sign-on")).to_be_visible()
    save_screenshot(page, "sso-members")
    page.get_by_role("link", name="Audit log").click()
    expect(page.get_by_text("single sign-on added ann@example.com with the admin role")).to_be_visible()
    audit_page(page)
    save_screenshot(page, "audit-log")
    page.get_by_label("Category").select_option("keys")
    expect(page.get_by_role("listitem")).to_have_text([re.compile(r"ann@example.com created the ingest key ci")])

    sign_in("eve", "/")
    expect(page.get_by_role("alert")).to_contain_text("eve@example.org is not a member of any project")
    save_screenshot(page, "sso-error")


@pytest.mark.parametrize(
    ("next_url", "expected_url"),
    [("/p/1/runs?q=a+b", "/p/1/runs?q=a+b"), ("https://elsewhere.example/", "/"), ("//elsewhere.example", "/")],
)
def test_sign_in_returns_only_to_a_local_page(identity_provider, ann, client, next_url, expected_url):
    redirect = client.get("/sso/login", {"next": next_url})
    assert client.get(identity_provider.authorize(redirect, "ann")).url == expected_url


def test_request_uses_pkce_and_the_public_url_behind_a_proxy(identity_provider, ann, client):
    identity_provider.configure("https://runtab.example.com", RUNTAB_OIDC_ISSUER=f" {identity_provider.url}/ ")
    redirect = client.get("/sso/login", headers={"Host": "web:8740"})
    query = parse_qs(urlsplit(redirect.url).query)
    assert query["redirect_uri"] == ["https://runtab.example.com/sso/callback"]
    assert query["code_challenge_method"] == ["S256"]
    assert client.get(identity_provider.authorize(redirect, "ann")).url == "/"
    assert is_signed_in(client)


def test_callback_works_once_in_the_browser_that_started_it(identity_provider, ann, client):
    first_tab_url = identity_provider.authorize(client.get("/sso/login"), "ann")
    second_tab_url = identity_provider.authorize(client.get("/sso/login", {"next": "/password"}), "ann")
    other_browser = Client()
    assert "not started in this browser" in other_browser.get(first_tab_url).text
    assert other_browser.get("/sso/callback").status_code == 400
    assert not is_signed_in(other_browser)

    assert client.get(first_tab_url).url == "/"
    assert client.get(second_tab_url).url == "/password"
    assert client.get(second_tab_url).url == "/"
    with time_machine.travel(timezone.now() + timedelta(hours=12, minutes=1)):
        assert not is_signed_in(client)


def test_failure_at_the_provider_names_its_cause(identity_provider, ann, client):
    denied = client.get(identity_provider.authorize(client.get("/sso/login"), subject=""))
    assert denied.status_code == 403
    assert "access_denied" in denied.text

    callback_url = identity_provider.authorize(client.get("/sso/login"), "ann")
    assert "invalid_grant" in client.get(callback_url.replace("code=", "code=x")).text

    callback_url = identity_provider.authorize(client.get("/sso/login"), "ann")
    late_url = identity_provider.authorize(client.get("/sso/login"), "ann")
    with time_machine.travel(timezone.now() + timedelta(minutes=10)):
        assert "expired_token" in client.get(late_url).text

    identity_provider.configure(RUNTAB_OIDC_CLIENT_SECRET="hunter2")
    rejected = identity_provider.sign_in("ann", client, **ANN)
    assert "Check RUNTAB_OIDC_CLIENT_ID and RUNTAB_OIDC_CLIENT_SECRET" in rejected.text
    assert "hunter2" not in rejected.text

    identity_provider.configure(RUNTAB_OIDC_ISSUER=identity_provider.url.replace("127.0.0.1", "localhost"))
    assert "names another issuer" in client.get("/sso/login").text

    for issuer in (f"http://127.0.0.1:{find_free_port()}", f"{identity_provider.url}/wrong-realm"):
        identity_provider.configure(RUNTAB_OIDC_ISSUER=issuer)
        for response in (client.get("/sso/login"), client.get(callback_url)):
            assert response.status_code == 502
            assert f"{issuer} is unreachable" in response.text
    assert not is_signed_in(client)
    assert log_in("ann@example.com").status_code == 302


def test_passwords_off_closes_every_path_but_the_operators(identity_provider, api, project):
    old_session = make_signed_in_client(create_member(project, "ann"))
    invitation_link = api.post("/members", {"username": "bob"})["link"]
    owner_link = create_owner_link()
    identity_provider.configure(RUNTAB_PASSWORD_LOGIN="off")

    client = Client()
    assert not is_signed_in(old_session)
    assert "Passwords are turned off" in log_in("ann", client=client).text
    assert 'type="password"' not in choose_password(invitation_link, client=client).text
    client.post(get_link_path(owner_link), {"username": "root", "password1": PASSWORD, "password2": PASSWORD})
    assert not is_signed_in(client)
    assert [member["username"] for member in api.get("/members")["results"]] == ["ann", "bob"]
    with pytest.raises(CommandError, match="login-link"):
        call_command("reset_password", "ann")

    client.get(get_link_path(call_command("login_link", "ann")))
    assert is_signed_in(client)
    assert api.get("/audit")["results"][0]["summary"] == "created a login link for ann"
    new_passwords = {"new_password1": "another odd phrase", "new_password2": "another odd phrase"}
    assert client.post("/password", {"old_password": PASSWORD, **new_passwords}).status_code == 403
    late_link = call_command("login_link", "ann")
    with time_machine.travel(timezone.now() + timedelta(minutes=16)):
        assert Client().get(get_link_path(late_link)).status_code == 410


def test_sso_is_absent_unless_it_is_configured(project, client):
    assert client.get("/sso/login").status_code == client.get("/sso/callback").status_code == 404
    assert "SSO" not in client.get("/login").text


def test_loading_the_views_does_not_import_authlib():
    program = "import django, sys; django.setup(); import tracker.accounts.urls; sys.exit('authlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
