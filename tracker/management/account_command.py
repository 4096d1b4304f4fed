"""The base class of the `reset-password` and `login-link` commands."""

from abc import ABC, abstractmethod
from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import BaseCommand, CommandError, CommandParser

from tracker.accounts.members import find_user
from tracker.accounts.validators import normalize_username
from tracker.server.startup import migrate_database


class AccountCommand(BaseCommand, ABC):
    """A command that prints a link for one account."""

    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("username", nargs="?", help="default: the owner")

    def handle(self, *args: Any, username: str | None, **options: Any) -> str:
        migrate_database(create=False)
        if username is None:
            if owner := User.objects.filter(is_superuser=True).first():
                return self.create_link(owner)
            raise CommandError("There is no owner yet. `runtab serve` prints the link that creates one.")
        if user := find_user(normalize_username(username)):
            return self.create_link(user)
        raise CommandError(f"No account is named {username}.")

    @abstractmethod
    def create_link(self, user: User) -> str: ...
