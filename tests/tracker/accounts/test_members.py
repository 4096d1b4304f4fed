import pytest
from django.contrib.auth.models import User
from django.test import Client

from tests.support.accounts import (
    choose_password,
    create_member,
    get_link_path,
    is_signed_in,
    log_in,
    make_signed_in_client,
)
from tests.support.api import Api
from tests.support.pages import get_page_url
from tracker.accounts.models import LoginToken, Project


@pytest.fixture
def other_project(db):
    return Project.objects.create(name="other")


def get_validation_error(response):
    assert response.status_code == 422
    return response.json()["detail"]


def test_invitation_returns_a_link_that_sets_the_password(api, client):
    invited = api.post("/members", {"username": " Ann@Example.com"})
    assert invited["username"] == "ann@example.com"
    assert invited["role"] == "viewer"
    assert client.get(get_link_path(invited["link"])).status_code == 200
    assert not is_signed_in(client)

    choose_password(invited["link"], client=client)
    assert client.get(get_page_url("members", api.project)).status_code == 200
    assert choose_password(invited["link"], "a different phrase").status_code == 410
    assert log_in("ann@example.com").status_code == 302
    assert "already a member" in get_validation_error(api.request("post", "/members", {"username": "ANN@example.com"}))


@pytest.mark.parametrize("username", ["", "two words", "a\0", "\ud800", "x" * 151])
def test_invalid_username_is_rejected(api, username):
    assert get_validation_error(api.request("post", "/members", {"username": username}))
    assert not User.objects.exists()


def test_last_admin_and_owner_cannot_be_removed(api, project):
    ann = create_member(project, "ann", "admin")
    assert "last admin" in get_validation_error(api.request("patch", f"/members/{ann.id}", {"role": "viewer"}))
    assert "last admin" in get_validation_error(api.request("delete", f"/members/{ann.id}"))

    root = create_member(project, "root", "admin", owner=True)
    assert "owns this tracker" in get_validation_error(api.request("delete", f"/members/{root.id}"))
    assert api.patch(f"/members/{ann.id}", {"role": "viewer"})["role"] == "viewer"
    assert [member["role"] for member in api.get("/members")["results"]] == ["viewer", "admin"]


def test_account_is_deleted_with_its_last_membership(api, project, other_project):
    membership = create_member(project, "ann")
    other_membership = create_member(other_project, "ann")
    session = make_signed_in_client(membership)
    api.delete(f"/members/{membership.id}")
    assert session.get(get_page_url("members", project)).status_code == 404
    assert is_signed_in(session)

    Api(other_project).delete(f"/members/{other_membership.id}")
    assert not is_signed_in(session)
    assert not User.objects.exists()


def test_password_reset_invalidates_the_password_and_its_sessions(api, project):
    ann = create_member(project, "ann")
    session = make_signed_in_client(ann)
    link = api.post(f"/members/{ann.id}/reset-password")["link"]

    assert not is_signed_in(session)
    assert log_in("ann").status_code == 200
    choose_password(link, "another odd phrase")
    assert log_in("ann", "another odd phrase").status_code == 302


def test_admin_cannot_reset_an_account_with_permissions_in_other_projects(api, project, other_project):
    create_member(other_project, "ann")
    added = api.post("/members", {"username": "ann"})
    root = create_member(project, "root", "admin", owner=True)
    assert added["link"] is None

    eve = make_signed_in_client(create_member(project, "eve", "admin"))
    for member_id in (added["id"], root.id):
        assert "beyond your projects" in get_validation_error(
            api.request("post", f"/members/{member_id}/reset-password")
        )
        page = eve.post(get_page_url("member_reset", project, member_id), follow=True)
        assert "beyond your projects" in page.text
        assert "/welcome/" not in page.text
    assert log_in("ann").status_code == log_in("root").status_code == 302

    create_member(other_project, "eve", "admin")
    assert "/welcome/" in eve.post(get_page_url("member_reset", project, added["id"])).text


def test_one_link_serves_invitations_to_two_projects(api, project, other_project, client):
    other_api = Api(other_project)
    first = api.post("/members", {"username": "ann"})
    second = other_api.post("/members", {"username": "ann", "role": "admin"})
    assert second["link"] is None
    assert Client().get(get_link_path(first["link"])).status_code == 200

    # Only the project that had the link may replace it.
    response = other_api.request("post", f"/members/{second['id']}/reset-password")
    assert "invited ann first" in get_validation_error(response)
    choose_password(api.post(f"/members/{first['id']}/reset-password")["link"], client=client)
    assert [client.get(get_page_url("members", each)).status_code for each in (project, other_project)] == [200, 200]
    assert "beyond your projects" in get_validation_error(api.request("post", f"/members/{first['id']}/reset-password"))


def test_second_invitation_says_that_the_first_link_no_longer_works(api, other_project):
    api.post("/members", {"username": "ann"})
    LoginToken.objects.all().delete()
    bob = make_signed_in_client(create_member(other_project, "bob", "admin"))
    page = bob.post(get_page_url("members", other_project), {"username": "ann", "role": "viewer"}, follow=True)
    assert "no longer works" in page.text


def test_withdrawing_the_first_invitation_passes_its_link_to_the_second_project(api, other_project):
    other_api = Api(other_project)
    first = api.post("/members", {"username": "ann"})
    second = other_api.post("/members", {"username": "ann"})
    api.delete(f"/members/{first['id']}")
    assert Client().get(get_link_path(first["link"])).status_code == 410
    assert other_api.post(f"/members/{second['id']}/reset-password")["link"]


@pytest.mark.parametrize(
    ("method", "query", "expected_active_keys"),
    [
        ("delete", "", set()),
        ("delete", "?keep_keys=true", {"ci", "bot", "derived"}),
        ("patch", "", {"bot"}),
    ],
)
def test_former_admin_loses_their_keys_and_links(api, project, method, query, expected_active_keys):
    create_member(project, "bob", "admin")
    ann = create_member(project, "ann", "admin")
    session = make_signed_in_client(ann)
    session.post(get_page_url("keys", project), {"name": "bot", "scope": "ingest"})
    key = session.post(get_page_url("keys", project), {"name": "ci", "scope": "admin"}).context["new_key"]
    key_client = Client(headers={"Authorization": f"Bearer {key}"})
    key_client.post("/api/v1/keys", {"name": "derived", "scope": "admin"}, "application/json")
    link = key_client.post("/api/v1/members", {"username": "ann2", "role": "admin"}, "application/json").json()["link"]
    assert "Remove, keep 3 keys" in session.get(get_page_url("members", project)).text

    getattr(api, method)(f"/members/{ann.id}{query}", *([{"role": "viewer"}] if method == "patch" else []))
    keys = [key for key in api.get("/keys")["results"] if key["name"]]
    assert {key["name"]: key["created_by"] for key in keys} == {"bot": "ann", "ci": "ann", "derived": "key ci"}
    assert {key["name"] for key in keys if not key["revoked_at"]} == expected_active_keys
    assert Client().get(get_link_path(link)).status_code == 410


def test_members_of_another_project_are_not_found(api, other_project):
    ann = create_member(other_project, "ann")
    assert api.get("/members") == {"results": [], "next": None}
    assert api.request("patch", f"/members/{ann.id}", {"role": "admin"}).status_code == 404
    assert api.request("delete", f"/members/{ann.id}").status_code == 404
    assert api.request("post", f"/members/{ann.id}/reset-password").status_code == 404
    assert api.request("delete", f"/members/{10**30}").status_code == 404


def test_new_project_has_its_creator_and_the_owner_as_admins(project):
    create_member(project, "root", "admin", owner=True)
    ann = make_signed_in_client(create_member(project, "ann", "admin"))
    viewer = make_signed_in_client(create_member(project, "vic"))
    assert viewer.post("/projects/new", {"name": "mine"}).status_code == 403
    assert "already has this name" in ann.post("/projects/new", {"name": "default"}).text

    response = ann.post("/projects/new", {"name": "staging"})
    staging = Project.objects.get(name="staging")
    assert response.url == get_page_url("overview", staging)
    assert set(staging.members.values_list("user__username", "role")) == {("ann", "admin"), ("root", "admin")}
