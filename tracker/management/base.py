"""The base class of the `backup`, `export`, `import` and `vacuum` commands."""

import signal
import sys
import time
from pathlib import Path
from typing import Any

from django.core.management.base import BaseCommand, CommandError
from django.db import OperationalError

from tracker.server.startup import migrate_database

PROGRESS_INTERVAL_S = 2
STANDARD_STREAM = Path("-")


def parse_path(raw_path: str) -> Path:
    return Path(raw_path).expanduser()


class FileCommand(BaseCommand):
    """A command that reads or writes a whole install. It migrates first, and reports I/O errors without a traceback."""

    requires_system_checks = ()
    # False for commands that write a file: a copy of a new, empty database could be mistaken for a backup.
    creates_install = False

    def execute(self, *args: Any, **options: Any) -> Any:
        self.stderr.style_func = str  # progress is not an error, so it is not colored
        self._reported_at = time.monotonic()
        # Raise SystemExit on SIGTERM, so that context managers delete the partial output file.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
        try:
            migrate_database(create=self.creates_install)
            return super().execute(*args, **options)
        except (OSError, OperationalError) as error:
            raise CommandError(error) from error

    def report_progress(self, processed_count: int, total_count: int) -> None:
        if time.monotonic() - self._reported_at >= PROGRESS_INTERVAL_S:
            self._reported_at = time.monotonic()
            self.stderr.write(f"{processed_count:,} of {total_count:,} rows")
