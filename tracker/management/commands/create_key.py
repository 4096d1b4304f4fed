from typing import Any

from django.core.exceptions import ValidationError
from django.core.management.base import BaseCommand, CommandError, CommandParser

from tracker.accounts.api_keys import create_key
from tracker.accounts.models import DEFAULT_PROJECT, ApiKey, Project
from tracker.accounts.projects import find_project, get_default_project, get_or_create_project
from tracker.server.startup import migrate_database


class Command(BaseCommand):
    help = "Create an API key, and print only the key. Creates the database, and a named project, if they do not exist."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--project", help=f"default: the only project, or the one named {DEFAULT_PROJECT}")
        parser.add_argument("--scope", choices=ApiKey.Scope.values, default=ApiKey.Scope.INGEST.value)
        parser.add_argument("--name", default="", help="what the key is for")
        parser.add_argument("--agent", default="", help="the agent of everything that the key sends")
        parser.add_argument("--user", default="", help="the end user of everything that the key sends")
        parser.add_argument(
            "--tag", action="append", default=[], metavar="KEY:VALUE", help="a tag that its sender cannot override"
        )

    def handle(
        self, *args: Any, project: str | None, scope: str, name: str, user: str, tag: list[str], **options: Any
    ) -> str:
        migrate_database()
        try:
            return create_key(self._select_project(project), scope, name, user, tag, options["agent"])
        except ValidationError as error:
            raise CommandError(error.message) from error

    def _select_project(self, name: str | None) -> Project:
        if name is None:
            return get_default_project()
        if project := find_project(name):
            return project
        project = get_or_create_project(name)
        self.stderr.write(f"Created the project {project.name!r}, which has no budgets.", style_func=str)
        return project
