from typing import Any

from django.core.management.base import BaseCommand

from tracker.savings.jobs import analyze_outdated_days
from tracker.server.startup import migrate_database


class Command(BaseCommand):
    help = "Bring the savings up to date at full speed, which the background job does slowly. Safe while serving."
    requires_system_checks = ()

    def handle(self, *args: Any, **options: Any) -> str:
        migrate_database(create=False)
        day_count = analyze_outdated_days()
        return f"The savings are up to date. Days analyzed, counted for each agent: {day_count:,}."
