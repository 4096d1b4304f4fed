from typing import Any

from django.core.management.base import BaseCommand, CommandError

from tracker.ledger.verify import find_mismatches
from tracker.server.startup import migrate_database


class Command(BaseCommand):
    help = "Recompute every run total, rollup and budget counter from the steps. Safe while serving."
    requires_system_checks = ()

    def handle(self, *args: Any, **options: Any) -> str:
        migrate_database(create=False)
        mismatch_count = 0
        for mismatch in find_mismatches():
            self.stdout.write(mismatch)
            mismatch_count += 1
        if mismatch_count:
            raise CommandError(f"{mismatch_count} totals differ from the steps.")
        return "Every total agrees with the steps."
