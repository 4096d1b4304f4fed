"""Whoever was given a link to an account gains no role in a project that they do not administer."""

import pytest
from django.test import Client

from tests.support.accounts import choose_password, create_member, get_link_path, make_signed_in_client
from tests.support.api import Api
from tests.support.pages import get_page_url
from tracker.accounts.login_tokens import LIFETIME
from tracker.accounts.models import Member, Project


@pytest.fixture
def eve(project):
    return make_signed_in_client(create_member(project, "eve", "admin"))


@pytest.fixture
def other_api(db):
    return Api(Project.objects.create(name="other"))


def invite(session, project):
    return session.post(get_page_url("members", project), {"username": "ann", "role": "viewer"}).context["login_url"]


def reset_password(session, project):
    member = project.members.get(user__username="ann")
    return session.post(get_page_url("member_reset", project, member.id)).context["login_url"]


def accept(link):
    session = Client()
    assert choose_password(link, client=session).status_code == 302
    return session


def can_view(session, project):
    return session.get(get_page_url("members", project)).status_code == 200


@pytest.mark.parametrize("source", ["invitation", "unused invitation", "reset", "key of a deleted account"])
def test_issuer_of_a_link_gains_no_role_in_another_project(api, project, eve, other_api, source):
    if source == "reset":
        create_member(project, "ann")
        link = reset_password(eve, project)
    elif source == "key of a deleted account":
        key = eve.post(get_page_url("keys", project), {"name": "ci", "scope": "admin"}).context["new_key"]
        create_member(project, "bob", "admin")
        api.delete(f"/members/{project.members.get(user__username='eve').id}?keep_keys=true")
        key_client = Client(headers={"Authorization": f"Bearer {key}"})
        link = key_client.post("/api/v1/members", {"username": "ann"}, "application/json").json()["link"]
    else:
        link = invite(eve, project)
    session = None if source == "unused invitation" else accept(link)

    invited = other_api.post("/members", {"username": "ann", "role": "admin"})

    session = session or accept(link)
    assert invited["pending"]
    assert can_view(session, project)
    assert not can_view(session, other_api.project)
    assert session.post("/projects/new", {"name": "mine"}).status_code == 403


def test_replacing_a_shared_link_makes_the_other_membership_pending(api, project, eve, other_api):
    api.post("/members", {"username": "ann"})
    invited = other_api.post("/members", {"username": "ann"})
    session = accept(reset_password(eve, project))
    assert not can_view(session, other_api.project)

    session.post(get_link_path(other_api.post(f"/members/{invited['id']}/reset-password")["link"]))
    assert can_view(session, other_api.project)


def test_only_the_invited_account_accepts_and_only_with_the_latest_link(project, eve, other_api, time_machine):
    ann = accept(invite(eve, project))
    invited = other_api.post("/members", {"username": "ann"})
    reset_path = f"/members/{invited['id']}/reset-password"
    expired_path = get_link_path(other_api.post(reset_path)["link"])
    assert ann.post(get_link_path(invited["link"])).status_code == 410
    time_machine.move_to(LIFETIME)
    assert ann.post(expired_path).status_code == 410

    path = get_link_path(other_api.post(reset_path)["link"])
    assert all("Sign in to accept" in session.post(path).text for session in (Client(), eve))
    assert "Accept the invitation" in ann.get(path).text
    assert not can_view(ann, other_api.project)
    assert ann.post(path).url == get_page_url("overview", other_api.project)
    assert can_view(ann, other_api.project)
    assert ann.get(path).url == "/"
    assert not other_api.get("/members")["results"][0]["pending"]


def test_one_link_serves_the_projects_of_its_issuer(project, eve, other_api):
    create_member(other_api.project, "eve", "admin")
    link = invite(eve, project)
    assert other_api.post("/members", {"username": "ann"})["link"] is None
    assert can_view(accept(link), other_api.project)


def test_reset_by_the_owner_ends_the_need_for_a_second_link(project, eve, other_api):
    owner = make_signed_in_client(create_member(project, "root", "admin", owner=True))
    accept(invite(eve, project))
    session = accept(reset_password(owner, project))
    other_api.post("/members", {"username": "ann"})
    assert can_view(session, other_api.project)


def test_second_project_sets_up_the_account_once_the_first_invitation_is_withdrawn(api, project, eve, other_api):
    invite(eve, project)
    invited = other_api.post("/members", {"username": "ann"})
    api.delete(f"/members/{project.members.get(user__username='ann').id}")
    link = other_api.post(f"/members/{invited['id']}/reset-password")["link"]
    assert can_view(accept(link), other_api.project)


def test_pending_membership_can_be_changed_and_withdrawn(project, eve, other_api):
    ann = accept(invite(eve, project))
    invited = other_api.post("/members", {"username": "ann"})
    other_api.patch(f"/members/{invited['id']}", {"role": "admin"})
    assert Member.with_pending.get(id=invited["id"]).role == "admin"
    assert other_api.request("post", "/members", {"username": "ann"}).status_code == 422

    other_api.delete(f"/members/{invited['id']}")
    assert ann.post(get_link_path(invited["link"])).status_code == 410
    assert can_view(ann, project)
