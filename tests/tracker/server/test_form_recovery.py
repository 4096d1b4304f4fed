import pytest
from django.conf import settings
from django.contrib.sessions.models import Session
from django.test import Client

from tests.support.accounts import PASSWORD, create_member, make_signed_in_client
from tests.support.forms import clone_browser, find_form
from tests.support.pages import get_page_url
from tracker.server.form_recovery import FORM_EXPIRED_MESSAGE, SESSION_ENDED_MESSAGE


@pytest.fixture
def browser(project):
    return clone_browser(make_signed_in_client(create_member(project, "ada", "admin")))


@pytest.fixture
def revoke_form(project, api, browser):
    return find_form(browser.get(get_page_url("keys", project)), "Revoke")


def log_in_from(browser, login_page):
    return find_form(login_page, "Sign in").submit(browser, follow=True, username="ada", password=PASSWORD)


@pytest.mark.parametrize("cause", ["session expired", "cookies deleted", "no referrer"])
def test_action_after_the_session_ended_leads_through_login_to_its_page(project, browser, revoke_form, cause):
    Session.objects.all().delete()
    if cause == "cookies deleted":
        browser.cookies.clear()
    if cause == "no referrer":
        login_page = browser.post(revoke_form.action, revoke_form.values, follow=True)
    else:
        login_page = revoke_form.submit(browser, follow=True)
    assert (FORM_EXPIRED_MESSAGE if cause == "cookies deleted" else SESSION_ENDED_MESSAGE) in login_page.text
    page = log_in_from(browser, login_page)
    assert page.status_code == 200
    assert page.wsgi_request.path == revoke_form.page_url
    assert project.keys.get().revoked_at is None


def test_form_from_before_a_login_in_another_tab_leads_back_to_its_page(project, browser, revoke_form):
    log_in_from(browser, browser.get("/login"))
    page = revoke_form.submit(browser, follow=True)
    assert page.wsgi_request.path == revoke_form.page_url
    assert FORM_EXPIRED_MESSAGE in page.text
    assert project.keys.get().revoked_at is None
    find_form(page, "Revoke").submit(browser)
    assert project.keys.get().revoked_at


def test_other_csrf_failures_get_a_403(project, browser, revoke_form):
    assert browser.post(revoke_form.action).status_code == 403
    other_origin = {"Origin": "https://other.example"}
    assert browser.post(revoke_form.action, revoke_form.values, headers=other_origin).status_code == 403
    assert project.keys.get().revoked_at is None
    login_form = find_form(Client().get("/login"), "Sign in")
    assert "Cookies must be allowed" in login_form.submit(clone_browser(Client())).text


@pytest.mark.parametrize(
    "referrer", ["https://other.example/", "http://testserver//other.example", f"{settings.PUBLIC_URL}/no-such-page"]
)
def test_referrer_that_is_not_a_page_is_ignored(db, referrer):
    assert Client().post("/password", headers={"Referer": referrer}).url == "/login?next=/password"
