import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import OperationalError, connection
from django.test import Client

from tests.support.accounts import PASSWORD, create_member, get_link_path, is_signed_in, make_signed_in_client
from tests.support.forms import clone_browser, find_form, parse_forms
from tests.support.install import build_url_parameters, get_all_rows, populate_project
from tests.support.pages import get_page_url, sign_in_as
from tracker.accounts.login_tokens import create_login_link
from tracker.dashboard.views import api_keys
from tracker.server import form_middleware
from tracker.submissions import store
from tracker.submissions.models import Submission

pytestmark = pytest.mark.slow

NEW_PASSWORD = "another long phrase"


@pytest.fixture(autouse=True)
def long_replay_window(monkeypatch):
    monkeypatch.setattr(form_middleware, "REDIRECT_REPLAY_US", form_middleware.PAGE_REPLAY_US)


@pytest.fixture
def browser(project):
    return clone_browser(sign_in_as(project))


@pytest.fixture
def key_form(project, browser):
    return find_form(browser.get(get_page_url("keys", project)), "Create key")


def find_key(response):
    return re.search(r"rt_[\w-]{30,}", response.text)[0]


def test_repeat_of_each_form_changes_nothing_and_gets_the_first_response(project, browser, receiver):
    ids = build_url_parameters(populate_project(project, receiver.url))
    values_by_page = {
        get_page_url("approval", project, ids["approval_id"]): {},
        get_page_url("budget_new", project): {"limit": "5"},
        get_page_url("channel_new", project, "webhook"): {"url": receiver.url},
        get_page_url("channels", project): {},
        get_page_url("keys", project): {},
        get_page_url("members", project): {"username": "newcomer", "role": "admin"},
        get_page_url("prices", project): {"model": "house", "free": "on"},
        get_page_url("statement", project, ids["statement_id"]): {},
        get_page_url("statements", project): {},
        get_page_url("budget", project, ids["budget_id"]): {},
        "/projects/new": {"name": "second"},
    }
    own_member_url = f"{get_page_url('members', project)}/{project.members.get(user__username='admin').id}/"
    changing_actions = set()
    for page_url, values in values_by_page.items():
        for form in parse_forms(browser.get(page_url)):
            if form.action.startswith(("/logout", own_member_url)):
                continue
            initial_rows = get_all_rows()
            first = form.submit(browser, **values)
            rows, request_count = get_all_rows(), len(receiver.requests)
            repeat = form.submit(browser, **values)
            assert first.status_code < 400, form.action
            assert (repeat.status_code, repeat.get("Location")) == (first.status_code, first.get("Location"))
            assert repeat.text == first.text, form.action
            assert get_all_rows() == rows, form.action
            assert len(receiver.requests) == request_count, form.action
            if rows != initial_rows:
                changing_actions.add(form.action)
    assert len(changing_actions) >= 15


def test_same_values_from_another_rendering_of_the_page_are_a_new_submission(browser, key_form):
    first = key_form.submit(browser, name="ci")
    assert find_key(find_form(first, "Create key").submit(browser, name="ci")) != find_key(first)
    assert find_key(key_form.submit(browser, name="other")) != find_key(first)


def test_result_is_encrypted_and_shown_only_to_its_live_session(project, browser, key_form):
    key = find_key(key_form.submit(browser))
    same_cookies = clone_browser(browser)
    assert key[10:] not in str(list(Submission.objects.values()))
    assert find_key(key_form.submit(same_cookies)) == key

    colleague = make_signed_in_client(create_member(project, "colleague", "admin"))
    browser.logout()
    for client in (colleague, Client(), same_cookies):
        assert key not in key_form.submit(client, follow=True).text
    assert project.keys.count() == 1


def test_late_repeat_leads_to_the_page_with_a_notice(project, browser, key_form, monkeypatch):
    key = find_key(key_form.submit(browser))
    monkeypatch.setattr(form_middleware, "PAGE_REPLAY_US", -1)
    page = key_form.submit(browser, follow=True).text
    assert form_middleware.ALREADY_SUBMITTED_MESSAGE in page
    assert key not in page
    assert project.keys.count() == 1


def test_flash_message_is_shown_once_whether_or_not_the_first_redirect_was_followed(project, browser):
    for is_followed in (False, True):
        form = find_form(browser.get(get_page_url("alert_rules", project)), "Save rules")
        form.submit(browser, follow=is_followed)
        assert form.submit(browser, follow=True).text.count("The rules are saved.") == 1


def test_files_with_different_content_are_different_submissions(project, browser):
    form = find_form(browser.get(get_page_url("reconciliation", project)), "CSV file")
    for day in ("2026-11-12", "2026-11-13", "2026-11-13"):
        form.submit(browser, file=SimpleUploadedFile("a.csv", f"date,cost\n{day},1".encode()), **{"import": ""})
    assert project.provider_accounts.get().days.count() == 2
    assert Submission.objects.count() == 2


@pytest.mark.parametrize("has_first_cookies", [False, True])
def test_repeat_of_a_form_that_changes_the_session_stays_signed_in(project, has_first_cookies):
    def submit_twice(browser, url, button_label, **values):
        form = find_form(browser.get(url), button_label)
        earlier_browser = clone_browser(browser)
        form.submit(browser, **values)
        repeating_browser = browser if has_first_cookies else earlier_browser
        assert form.submit(repeating_browser, **values)["Location"] == "/"
        assert is_signed_in(repeating_browser)
        return repeating_browser

    link = get_link_path(create_login_link(create_member(project, "ada").user, choose_password=True))
    passwords = {"new_password1": PASSWORD, "new_password2": PASSWORD}
    browser = submit_twice(clone_browser(Client()), link, "Save and sign in", **passwords)
    assert browser.get(link).url == "/"
    assert Client().get(link).status_code == 410
    passwords = {"old_password": PASSWORD, "new_password1": NEW_PASSWORD, "new_password2": NEW_PASSWORD}
    submit_twice(browser, "/password", "Change password", **passwords)
    submit_twice(clone_browser(Client()), "/login", "Sign in", username="ada", password=NEW_PASSWORD)


def test_submission_that_failed_can_be_retried(project, browser, key_form, monkeypatch):
    def raise_outage(*_, **__):
        raise OperationalError("the database is down")

    with monkeypatch.context() as patch:
        patch.setattr(api_keys, "create_key", raise_outage)
        assert key_form.submit(browser).status_code == 503
    assert find_key(key_form.submit(browser))


def test_submission_of_a_killed_process_is_not_run_again(project, browser, key_form, monkeypatch):
    key_form.submit(browser)
    Submission.objects.update(encrypted_result="")
    monkeypatch.setattr(store, "WAIT_TIMEOUT_US", 0)
    assert form_middleware.UNFINISHED_MESSAGE in key_form.submit(browser, follow=True).text
    assert project.keys.count() == 1


@pytest.mark.django_db(transaction=True)
def test_concurrent_submissions_create_one_key_and_all_show_it(project, browser, key_form, monkeypatch):
    barrier = threading.Barrier(4, timeout=30)
    claim = store.SubmissionStore._try_claim

    def claim_with_all_others(self):
        barrier.wait()
        return claim(self)

    def submit_form(client):
        with closing(connection):
            return find_key(key_form.submit(client))

    monkeypatch.setattr(store.SubmissionStore, "_try_claim", claim_with_all_others)
    with ThreadPoolExecutor(4) as executor:
        keys = set(executor.map(submit_form, [clone_browser(browser) for _ in range(4)]))
    assert len(keys) == project.keys.count() == 1
