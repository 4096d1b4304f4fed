from argparse import ArgumentTypeError
from pathlib import Path
from typing import Any

from django.core.management.base import CommandParser

from tracker.management.base import FileCommand, parse_path
from tracker.operations.backup import create_backup


class Command(FileCommand):
    help = "Copy a snapshot of the database, and print the copy's path. Safe while serving."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "path", type=_parse_destination, nargs="?", default=".", help="a new file, or a directory to create it in"
        )

    def handle(self, *args: Any, path: Path, **options: Any) -> str:
        return str(create_backup(path, self.report_progress))


def _parse_destination(raw_path: str) -> Path:
    """Reject a missing directory. `Path` drops the trailing slash, so it would become the name of the file."""
    path = parse_path(raw_path)
    if raw_path.endswith("/") and not path.is_dir():
        raise ArgumentTypeError(f"There is no directory {path}.")
    return path
