from datetime import UTC, datetime

import time_machine

from tests.support.accounts import PASSWORD, choose_password
from tests.support.pages import get_page_url, sign_in_as
from tracker.accounts.models import Project
from tracker.audit.actions import ACTIONS_BY_CATEGORY, Action
from tracker.audit.log import record_action
from tracker.audit.models import AuditEntry
from tracker.dashboard.views import audit_log
from tracker.operations import audit_api


def test_every_action_has_one_category():
    assert sorted(action for actions in ACTIONS_BY_CATEGORY.values() for action in actions) == sorted(Action)


def test_page_and_api_apply_the_same_filters(api, project):
    AuditEntry.objects.all().delete()
    with time_machine.travel(datetime(2026, 3, 1, 12, tzinfo=UTC)):
        record_action(project.id, "ann", Action.BUDGET_CREATED, "first", budget_id=7)
    record_action(project.id, "key CI", Action.PRICE_SET, "second, 100%")
    record_action(project.id, "ann", Action.PRICE_REMOVED, "<b>third</b>")
    record_action(Project.objects.create(name="other").id, "ann", Action.PRICE_SET, "elsewhere")
    viewer = sign_in_as(project, "viewer")

    for filters, expected_summaries in (
        ({}, ["<b>third</b>", "second, 100%", "first"]),
        ({"category": "prices"}, ["<b>third</b>", "second, 100%"]),
        ({"category": "prices", "actor": " Ann "}, ["<b>third</b>"]),
        ({"action": "price_set"}, ["second, 100%"]),
        ({"q": "ci"}, ["second, 100%"]),
        ({"q": "%"}, ["second, 100%"]),
        ({"q": "a\0b"}, []),
        ({"budget_id": 7}, ["first"]),
        ({"budget_id": 10**30}, []),
        ({"since": "2026-03-01", "until": "2026-03-02"}, ["first"]),
        ({"period": "7d"}, ["<b>third</b>", "second, 100%"]),
    ):
        assert [entry["summary"] for entry in api.get("/audit", **filters)["results"]] == expected_summaries, filters
        page = viewer.get(get_page_url("audit_log", project, **filters))
        assert [entry.summary for entry in page.context["entries"]] == expected_summaries, filters
        assert "<b>" not in page.text

    for query in ("category=nothing", "cursor=0", "since=2026-03-02&until=2026-03-01"):
        assert api.request("get", f"/audit?{query}").status_code == 422
        assert viewer.get(f"{get_page_url('audit_log', project)}?{query}").status_code == 400


def test_page_and_api_are_paginated_by_cursor(api, project, monkeypatch):
    monkeypatch.setattr(audit_api, "PAGE_SIZE", 2)
    monkeypatch.setattr(audit_log, "PAGE_SIZE", 2)
    for name in "abc":
        api.post("/controls", {"agent": name, "suspended": True})

    first_page = api.get("/audit", category="budgets")
    last_page = api.get("/audit", category="budgets", cursor=first_page["next"])
    assert [entry["agent"] for entry in first_page["results"] + last_page["results"]] == ["c", "b", "a"]
    assert last_page["next"] is None
    page = sign_in_as(project).get(get_page_url("audit_log", project, category="budgets"))
    assert f"?category=budgets&amp;cursor={first_page['next']}" in page.text


def test_changes_to_keys_members_and_the_project_are_recorded_without_secrets(api, project):
    admin = sign_in_as(project)
    key = admin.post(get_page_url("keys", project), {"name": "ci", "scope": "admin"}).context["new_key"]
    key_id = project.keys.get(name="ci").id
    api.client.defaults["HTTP_AUTHORIZATION"] = f"Bearer {key}"
    member = api.post("/members", {"username": "ann"})
    choose_password(member["link"])
    reset_link = api.post(f"/members/{member['id']}/reset-password")["link"]
    for _ in range(2):  # the second round changes nothing
        api.patch(f"/members/{member['id']}", {"role": "admin"})
        api.patch("/project", {"name": "prod", "retention_days": 30, "time_zone": "Asia/Tokyo"})
    api.delete(f"/members/{member['id']}")
    for _ in range(2):
        admin.post(get_page_url("key_revoke", project, key_id))

    entries = list(project.audit_entries.order_by("id"))[1:]
    assert [f"{entry.actor} {entry.summary}" for entry in entries] == [
        f"admin created the admin key ci ({key[:10]}…)",
        "key ci added ann with the viewer role",
        "ann chose a new password",
        "key ci reset the password of ann",
        "key ci changed the role of ann from viewer to admin",
        "key ci changed the project's name from default to prod",
        "key ci changed the project's retention days from unlimited to 30",
        "key ci changed the project's time zone from UTC to Asia/Tokyo",
        "key ci removed ann",
        f"admin revoked the admin key ci ({key[:10]}…)",
    ]
    page = admin.get(get_page_url("audit_log", project)).text
    assert not [secret for secret in (key, PASSWORD, member["link"][-20:], reset_link[-20:]) if secret in page]


def test_changes_to_a_providers_admin_key_are_recorded_without_its_value(api):
    for body in ({"admin_key": "sk-admin-1"}, {"admin_key": "sk-admin-1"}, {}, {"admin_key": "sk-admin-2"}):
        api.post("/reconciliation?provider=openai", body)
    api.delete("/reconciliation/openai")
    assert [entry["summary"] for entry in api.get("/audit", category="keys", q="provider")["results"]] == [
        f"{verb} the admin key of the provider openai" for verb in ("removed", "set", "set")
    ]
