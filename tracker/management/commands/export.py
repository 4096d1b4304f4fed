import sys
from pathlib import Path
from typing import Any

from django.core.management.base import CommandParser

from tracker.management.base import STANDARD_STREAM, FileCommand, parse_path
from tracker.operations.backup import write_export
from tracker.operations.transfer.exporter import generate_export


class Command(FileCommand):
    help = "Write every project, account and step as JSON Lines. Safe while serving."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("file", type=parse_path, help="a new file, gzipped if it ends in .gz; or - for stdout")

    def handle(self, *args: Any, file: Path, **options: Any) -> None:
        if file == STANDARD_STREAM:
            sys.stdout.buffer.writelines(generate_export(self.report_progress))
        else:
            write_export(file, self.report_progress)
            self.stdout.write(f"Exported to {file}.")
