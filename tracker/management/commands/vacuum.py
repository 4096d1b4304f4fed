from typing import Any

from django.core.management.base import CommandError
from django.db import connection

from tracker.management.base import FileCommand
from tracker.operations.deleted_bytes import vacuum_database


class Command(FileCommand):
    help = "Rewrite the SQLite database, so that no erased data remains in its unused space. Writes wait meanwhile."

    def handle(self, *args: Any, **options: Any) -> str:
        if connection.vendor != "sqlite":
            raise CommandError("This command is for SQLite. On PostgreSQL, run the SQL statement VACUUM FULL.")
        vacuum_database()
        return "The database is vacuumed."
