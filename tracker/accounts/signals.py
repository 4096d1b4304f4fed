"""Signal receivers, which `AccountsConfig.ready` connects."""

from django.contrib.sessions.backends.db import SessionStore

from tracker.accounts.members import add_owners_to_all_projects
from tracker.accounts.models import DEFAULT_PROJECT, Project
from tracker.db.transactions import write_transaction


def create_default_project(**_: object) -> None:
    if not Project.objects.exists():
        Project.objects.create(name=DEFAULT_PROJECT)


def handle_login(**_: object) -> None:
    """Add any new owner to all projects, and delete expired sessions.

    An owner can be created by the first login link or by Django's `createsuperuser`. Both then have to log in.
    """
    with write_transaction():
        add_owners_to_all_projects()
        SessionStore.clear_expired()
