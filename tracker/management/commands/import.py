import gzip
import io
import sys
from pathlib import Path
from typing import Any, TextIO

from django.core.management.base import CommandError, CommandParser

from tracker.management.base import STANDARD_STREAM, FileCommand, parse_path
from tracker.operations.transfer.format import ImportRejectedError
from tracker.operations.transfer.importer import import_export_file


class Command(FileCommand):
    help = (
        "Replace this install's data with an export of this or an earlier release, atomically. Stop the tracker first."
    )
    creates_install = True

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("file", type=parse_path, help="an export, gzipped if it ends in .gz; or - for stdin")
        parser.add_argument("--replace", action="store_true", help="overwrite an install that is in use")

    def handle(self, *args: Any, file: Path, replace: bool, **options: Any) -> str:
        try:
            with _open_export(file) as lines:
                row_count = import_export_file(lines, self.report_progress, replace=replace)
        except ImportRejectedError as error:
            raise CommandError(f"{error} Nothing was imported.") from error
        return f"Imported {row_count:,} rows."


def _open_export(file: Path) -> TextIO:
    if file == STANDARD_STREAM:
        return io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig")
    return gzip.open(file, "rt", encoding="utf-8-sig") if file.suffix == ".gz" else file.open(encoding="utf-8-sig")
