from typing import Self

from django.db import models

from tracker.audit.actions import ACTIONS_BY_CATEGORY, Category


class AuditEntryQuerySet(models.QuerySet["AuditEntry"]):
    def in_category(self, category: str) -> Self:
        return self.filter(action__in=ACTIONS_BY_CATEGORY[Category(category)])


class AuditEntry(models.Model):
    """A record of one change. It names its actor in text, so it outlives the account or the key."""

    project = models.ForeignKey("accounts.Project", models.CASCADE, related_name="audit_entries")
    at_us = models.BigIntegerField()
    actor = models.TextField()
    action = models.TextField()  # an `Action`
    summary = models.TextField()  # a sentence that follows the actor's name
    budget_id = models.BigIntegerField(null=True)
    agent = models.TextField(blank=True)
    trace_id = models.CharField(max_length=32, blank=True)

    objects = AuditEntryQuerySet.as_manager()

    class Meta:
        ordering = ["-id"]

    @property
    def category(self) -> Category:
        return next(category for category, actions in ACTIONS_BY_CATEGORY.items() if self.action in actions)
