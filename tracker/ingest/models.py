"""The tables of ingestion: drop counts, and the names that count toward the cardinality limit."""

from typing import Literal, get_args

from django.db import models

from runtab.core.names import MAX_NAME_LENGTH
from runtab.core.protocol import DropCategory, DropReason
from tracker.accounts.models import Project

# An SDK's categories, and whole OTLP requests that the tracker rejected.
StoredDropCategory = Literal[DropCategory, "requests"]

# Each label completes a sentence such as "bot dropped 3 steps: ...".
DROP_REASON_LABELS: dict[DropReason, str] = {
    "no_room": "the SDK's memory or spool was full",
    "too_large": "too large for the tracker or a proxy before it",
    "rejected": "rejected by the tracker",
    "unreadable": "could not be encoded or read back",
}


class Drop(models.Model):
    """The cumulative number of drops of one category and reason in one SDK process, or of one OTLP service.

    The category is in `what`: `content` (the step and its cost were delivered), `steps` (steps without a cost),
    `paid_steps` (their spend is missing from every total) or `requests` (OTLP requests, which may contain either).
    """

    project = models.ForeignKey(Project, models.CASCADE, related_name="drops")
    process = models.CharField(max_length=32)  # a random id; counts are cumulative, so a resent report adds nothing
    service = models.CharField(max_length=MAX_NAME_LENGTH)
    what = models.TextField(choices=[(category, category) for category in get_args(StoredDropCategory)])
    reason = models.TextField(choices=[(reason, DROP_REASON_LABELS[reason]) for reason in get_args(DropReason)])
    count = models.BigIntegerField()
    last_us = models.BigIntegerField()  # when `count` last increased

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "process", "what", "reason"], name="one_drop")]
        indexes = [models.Index("project", "last_us", name="drop_by_time")]


class KnownName(models.Model):
    """An agent, model or tool name that a project has ingested."""

    project = models.ForeignKey(Project, models.CASCADE, related_name="+", db_index=False)
    kind = models.TextField()
    name = models.TextField()
    day = models.IntegerField()  # when it was first ingested, in days since the Unix epoch

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "kind", "name"], name="one_name")]
        indexes = [models.Index("project", "day", "kind", name="name_by_day")]
