from datetime import timedelta

import pytest
import time_machine
from django.contrib.auth.models import User
from django.core.management import CommandError, call_command
from django.test import Client
from django.utils import timezone

from tests.support.accounts import (
    PASSWORD,
    choose_password,
    create_member,
    get_link_path,
    is_signed_in,
    log_in,
    make_signed_in_client,
)
from tracker.accounts.login_tokens import create_login_link, create_owner_link
from tracker.accounts.models import LoginToken, Member
from tracker.server.startup import print_welcome_message


def create_owner(link, username="Root@Example.com ", password=PASSWORD, client=None):
    return (client or Client()).post(
        get_link_path(link), {"username": username, "password1": password, "password2": password}
    )


def travel_forward(**delta):
    return time_machine.travel(timezone.now() + timedelta(**delta))


def test_owner_link_creates_an_admin_of_every_project(project, client):
    call_command("create_key", project="before")
    assert create_owner(create_owner_link(), client=client).url == "/"
    call_command("create_key", project=" made  later ")

    assert is_signed_in(client)
    assert set(Member.objects.values_list("user__username", "project__name", "role")) == {
        ("root@example.com", name, "admin") for name in ("default", "before", "made later")
    }


def test_owner_links_are_invalid_once_an_owner_exists(project, client):
    used = create_owner_link()
    other = create_owner_link()
    assert client.get(get_link_path(used)).status_code == 200  # a GET does not consume it
    create_owner(used)

    for link in (used, other, create_owner_link()):
        assert client.get(get_link_path(link)).status_code == create_owner(link, "second").status_code == 410
    assert User.objects.count() == 1


def test_owner_link_works_after_members_were_invited_by_key(api, capsys):
    api.post("/members", {"username": "ann"})
    print_welcome_message()
    [link] = [word for word in capsys.readouterr().out.split() if "/welcome/" in word]

    assert create_owner(link, "Ann").context["form"].errors.keys() == {"username"}
    assert create_owner(link).url == "/"
    assert [member["owner"] for member in api.get("/members")["results"]] == [False, True]


@pytest.mark.parametrize("password", ["short", "password123", "739184620573", "root@example.com"])
def test_weak_password_is_rejected_without_consuming_the_link(project, password):
    link = create_owner_link()
    assert create_owner(link, password=password).context["form"].errors.keys() == {"password2"}
    assert create_owner(link).status_code == 302


def test_login_link_works_once_and_is_stored_hashed(project, client):
    link = create_login_link(create_member(project, "ann").user)
    assert link.rpartition("/")[2] not in str(LoginToken.objects.values().get())
    assert client.head(get_link_path(link)).status_code == 405

    assert client.get(get_link_path(link)).url == "/"
    assert is_signed_in(client)
    assert Client().get(get_link_path(link)).status_code == 410


def test_login_link_is_invalid_when_expired_or_replaced(project, client):
    user = create_member(project, "ann").user
    replaced = create_login_link(user)
    link = create_login_link(user)
    assert client.get(get_link_path(replaced)).status_code == 410
    with travel_forward(days=7, minutes=1):
        assert client.get(get_link_path(link)).status_code == 410


def test_login_starts_a_session_and_logout_ends_it(project, client):
    create_member(project, "ann")
    assert client.get("/password").url == "/login?next=/password"
    assert log_in(" Ann ", client=client, query_params={"next": "/password"}).url == "/password"
    assert is_signed_in(client)
    assert client.post("/logout").url == "/login"
    assert not is_signed_in(client)


def test_login_does_not_redirect_to_another_host(project):
    create_member(project, "ann")
    assert log_in("ann", query_params={"next": "https://elsewhere.example/"}).url == "/"


def test_account_from_createsuperuser_is_an_owner(project):
    User.objects.create_superuser("Admin", password=PASSWORD)
    assert log_in("Admin").status_code == 302
    assert project.members.get().role == "admin"


@pytest.mark.parametrize("username", ["", "nobody", "a\0b", "x" * 5000, "<b>"])
def test_malformed_username_is_a_form_error(project, username):
    create_member(project, "ann")
    assert log_in(username).context["form"].errors


def test_five_failed_logins_lock_out_one_username_and_address_for_15_minutes(project):
    create_member(project, "ann")
    create_member(project, "bob")
    assert [log_in(name, "wrong").status_code for name in ("ann", "Ann", "ANN", " ann", "anN")] == [200] * 4 + [429]

    assert log_in("ann").status_code == 429
    assert log_in("bob").status_code == 302  # from the same address, as behind a proxy
    assert log_in("ann", REMOTE_ADDR="127.0.0.2").status_code == 302
    with travel_forward(minutes=14):
        assert log_in("ann").status_code == 429
    with travel_forward(minutes=16):
        assert log_in("ann").status_code == 302


def test_reset_password_command_restores_a_locked_out_owner(project):
    with pytest.raises(CommandError, match="no owner yet"):
        call_command("reset_password")
    old_session = make_signed_in_client(create_member(project, "root", "admin", owner=True))
    for _ in range(5):
        log_in("root", "wrong")

    assert choose_password(call_command("reset_password"), "another odd phrase").status_code == 302
    assert log_in("root", "another odd phrase").status_code == 302
    assert not is_signed_in(old_session)
    assert "/welcome/" in call_command("reset_password", "Root")
    with pytest.raises(CommandError, match="No account is named bob"):
        call_command("reset_password", "bob")


def test_password_change_requires_the_old_password_and_ends_other_sessions(project):
    ann = create_member(project, "ann")
    current_session = make_signed_in_client(ann)
    other_session = make_signed_in_client(ann)
    new_passwords = {"new_password1": "another odd phrase", "new_password2": "another odd phrase"}
    assert (
        "old_password"
        in current_session.post("/password", {"old_password": "wrong", **new_passwords}).context["form"].errors
    )

    assert current_session.post("/password", {"old_password": PASSWORD, **new_passwords}).status_code == 302
    assert is_signed_in(current_session)
    assert not is_signed_in(other_session)
    assert log_in("ann", "another odd phrase").status_code == 302
