"""Issued statements, and the schedules of reports."""

from zoneinfo import ZoneInfo

from django.db import models

from tracker.accounts.models import Project
from tracker.alerts.models import Channel


class Statement(models.Model):
    """One month's spend by one or two dimensions, as it was when it was issued. Only an erasure changes it."""

    project = models.ForeignKey(Project, models.CASCADE, related_name="statements", db_index=False)
    month = models.DateField()  # its first day
    group_by = models.TextField()  # as `usage.groups.parse_group_by` takes it
    # The month's bounds in the time zone that the project had. Adjustments are computed for the same range.
    time_zone = models.TextField()
    since_us = models.BigIntegerField()
    until_us = models.BigIntegerField()
    issued_us = models.BigIntegerField()
    issued_by = models.TextField()
    cost_nanos = models.BigIntegerField()
    lines_json = models.TextField()  # as `lines.encode_lines` writes them

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "month", "group_by"], name="one_statement")]

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.time_zone)

    @property
    def dimensions(self) -> list[str]:
        return self.group_by.split(",")


class Schedule(models.Model):
    """A report that is sent to one channel after each month or week."""

    class Kind(models.TextChoices):
        MONTHLY_STATEMENT = "monthly_statement", "Monthly statement"
        WEEKLY_DIGEST = "weekly_digest", "Weekly digest"

    project = models.ForeignKey(Project, models.CASCADE, related_name="report_schedules")
    channel = models.ForeignKey(Channel, models.CASCADE, related_name="+", db_index=False)
    kind = models.TextField(choices=Kind)
    group_by = models.TextField()
    # The first day of the next period to report. A date still names that period after the time zone has changed.
    next_period_start = models.DateField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["channel", "kind", "group_by"], name="one_report_schedule")]

    @property
    def period(self) -> str:
        return "month" if self.kind == self.Kind.MONTHLY_STATEMENT else "week"
