"""Helpers for user accounts, sessions and login links."""

from urllib.parse import urlsplit

from django.contrib.auth.models import User
from django.test import Client

from tracker.accounts.models import Member

PASSWORD = "a long and odd phrase"


def create_member(project, username, role="viewer", owner=False):
    """Add `username` to `project`, and create the account with `PASSWORD` if it does not exist."""
    user = User.objects.filter(username=username).first() or User.objects.create_user(
        username, password=PASSWORD, is_superuser=owner
    )
    return Member.objects.create(project=project, user=user, role=role)


def make_signed_in_client(member):
    client = Client()
    client.force_login(member.user)
    return client


def log_in(username, password=PASSWORD, client=None, **extra):
    return (client or Client()).post("/login", {"username": username, "password": password}, **extra)


def is_signed_in(client):
    return client.get("/password").status_code == 200


def get_link_path(link):
    return urlsplit(link).path


def choose_password(link, password=PASSWORD, client=None):
    return (client or Client()).post(get_link_path(link), {"new_password1": password, "new_password2": password})
