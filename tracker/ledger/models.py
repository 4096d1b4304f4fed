"""The ledger's own state. The runs and steps that it writes are defined in `tracker.runs`."""

from django.db import models

from tracker.accounts.models import Project


class CallSource(models.Model):
    """A source that has reported model calls. Deduplication starts, and no rows are added, once a project has two."""

    project = models.ForeignKey(Project, models.CASCADE)
    name = models.TextField()


class ProviderJob(models.Model):
    """Where the results of a batch or a background response are stored."""

    project = models.ForeignKey(Project, models.CASCADE)
    key = models.TextField()  # the provider's id
    trace_id = models.TextField()
    span_id = models.TextField()  # of the step that started it; empty if a result arrived first
    started_us = models.BigIntegerField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "key"], name="ledger_providerjob_key")]
