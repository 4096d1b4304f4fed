from typing import Any

from django.core.management.commands import migrate

from tracker.db.schema import create_schema, is_database_empty

# With any of these, the user wants Django's own plan.
PLAN_OPTIONS = ("app_label", "fake", "fake_initial", "plan", "check_unapplied", "prune")


class Command(migrate.Command):
    """Django's command, which gives an empty database the current schema in one step."""

    def handle(self, *args: Any, **options: Any) -> None:
        if not any(options[name] for name in PLAN_OPTIONS) and is_database_empty():
            create_schema()
        super().handle(*args, **options)
