from typing import Any

from django.core.management.base import BaseCommand, CommandError

from tracker.operations import job_health


class Command(BaseCommand):
    help = "Fail unless every background job has completed recently. For health checks."
    requires_system_checks = ()

    def handle(self, *args: Any, **options: Any) -> str:
        if jobs := job_health.get_stalled_jobs(since_us=0):
            raise CommandError(f"These jobs have stalled: {', '.join(jobs)}.")
        return "Every job is running."
