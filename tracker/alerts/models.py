"""Alerts and their occurrences, rule settings, channels and the delivery outbox."""

import secrets
from collections.abc import Sequence

from django.conf import settings
from django.db import models
from django.db.models import Q
from django.utils import timezone

from runtab.core.money import NANOS_PER_USD
from tracker.accounts.models import Project
from tracker.common import page_urls


class Severity(models.TextChoices):
    INFO = "info"
    WARNING = "warning"
    CRITICAL = "critical"

    @classmethod
    def get_rank(cls, severity: str) -> int:
        """Return a number that increases with `severity`."""
        return cls.values.index(severity)


_IS_OPEN = Q(acknowledged_at=None, muted=False, resolved_at=None)


class AlertQuerySet(models.QuerySet["Alert"]):
    def open(self) -> AlertQuerySet:
        """Filter to the alerts that are not acknowledged, muted or resolved."""
        return self.filter(_IS_OPEN)

    def order_by_severity(self) -> AlertQuerySet:
        """Put the most severe alerts first, and the newest first among equally severe ones."""
        ranks = (models.When(severity=severity, then=Severity.get_rank(severity)) for severity in Severity.values)
        return self.order_by(models.Case(*ranks).desc(), "-id")


class Alert(models.Model):
    """An event that a rule has reported, with any repeats. `title`, `detail` and `link` are as first delivered."""

    project = models.ForeignKey(Project, models.CASCADE, related_name="alerts", db_index=False)
    kind = models.TextField()  # a key of tracker.alerts.rules.RULES
    # The key identifies the subject, and the stage distinguishes successive alerts about it. Each pair is unique.
    dedup_key = models.TextField()
    dedup_stage = models.TextField(blank=True)
    # Events with equal, non-empty group keys and one agent are repeats of one cause, and share an alert.
    group_key = models.TextField(blank=True, default="")
    group_title = models.TextField(blank=True, default="")  # follows the count: "runs were stopped"
    occurrence_count = models.IntegerField(default=1)
    severity = models.TextField(choices=Severity)
    agent = models.TextField(blank=True)
    title = models.TextField()
    detail = models.TextField(blank=True)
    link = models.TextField()  # the path of the related dashboard page
    facts = models.JSONField(default=dict)  # the ids and amounts of the title, in machine-readable form
    muted = models.BooleanField(default=False)  # recorded, but not delivered
    created_at = models.DateTimeField(default=timezone.now)
    acknowledged_at = models.DateTimeField(null=True, blank=True)
    acknowledged_by = models.TextField(blank=True)
    resolved_at = models.DateTimeField(null=True, blank=True)  # when the cause of its last occurrence ended

    objects = AlertQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["project", "dedup_key", "dedup_stage"], name="alert_unique_dedup_key")
        ]
        indexes = [
            models.Index("project", "id", name="alert_by_project"),
            models.Index("project", "id", name="alert_open", condition=_IS_OPEN),
            models.Index("project", "group_key", "created_at", name="alert_by_group"),
        ]

    @property
    def url(self) -> str:
        return f"{settings.PUBLIC_URL}{self.link}"

    @property
    def is_grouped(self) -> bool:
        return self.occurrence_count > 1

    @property
    def current_title(self) -> str:
        return f"{self.occurrence_count:,} {self.group_title}" if self.is_grouped else self.title

    @property
    def current_link(self) -> str:
        return page_urls.build_alert_url(self.project_id, self.id) if self.is_grouped else self.link


class Occurrence(models.Model):
    """One event of an alert, such as one end user reaching a threshold. `Alert` documents the fields."""

    project = models.ForeignKey(Project, models.CASCADE, related_name="+", db_index=False)
    alert = models.ForeignKey(Alert, models.CASCADE, related_name="occurrences", db_index=False)
    dedup_key = models.TextField()
    dedup_stage = models.TextField(blank=True)
    agent = models.TextField(blank=True)
    title = models.TextField()
    link = models.TextField()
    facts = models.JSONField(default=dict)
    created_at = models.DateTimeField()
    resolved_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["project", "dedup_key", "dedup_stage"], name="occurrence_unique_dedup_key")
        ]
        indexes = [
            models.Index("alert", "id", name="occurrence_by_alert"),
            models.Index("alert", "id", name="occurrence_unresolved", condition=Q(resolved_at=None)),
        ]

    @property
    def url(self) -> str:
        return f"{settings.PUBLIC_URL}{self.link}"


class Mute(models.Model):
    """Suppresses the delivery of one kind of alert about one agent, up to the time `until`."""

    project = models.ForeignKey(Project, models.CASCADE, related_name="mutes", db_index=False)
    kind = models.TextField()  # a key of tracker.alerts.rules.RULES
    agent = models.TextField(blank=True)
    until = models.DateTimeField()
    muted_by = models.TextField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "kind", "agent"], name="mute_unique_kind_agent")]


class RuleSettings(models.Model):
    """A project's settings for the alert rules."""

    project = models.OneToOneField(Project, models.CASCADE, primary_key=True, related_name="+")
    kinds_off = models.JSONField(default=list)  # the kinds of the disabled rules
    spike_factor = models.PositiveIntegerField(default=3)
    spike_floor_nanos = models.BigIntegerField(default=NANOS_PER_USD // 4)
    failure_percent = models.PositiveIntegerField(default=40)
    failure_min_calls = models.PositiveIntegerField(default=20)

    @classmethod
    def get_for_project(cls, project_id: int) -> RuleSettings:
        """Return the stored settings, or unsaved defaults if the project has none."""
        return cls.objects.filter(project_id=project_id).first() or cls(project_id=project_id)


class EvaluationCursor(models.Model):
    """The progress of rule evaluation for a project."""

    project = models.OneToOneField(Project, models.CASCADE, primary_key=True, related_name="+")
    # An optimistic lock: if two workers read the same version, only the first one commits.
    version = models.BigIntegerField(default=0)


class Channel(models.Model):
    """A destination for alerts."""

    project = models.ForeignKey(Project, models.CASCADE, related_name="channels")
    kind = models.TextField()  # a key of tracker.alerts.channels.BACKENDS
    name = models.CharField(max_length=100)
    secrets = models.JSONField()  # its URL and credentials: never shown, logged or returned by the API
    agents = models.JSONField(default=list)  # empty for all agents
    min_severity = models.TextField(choices=Severity, default=Severity.INFO)
    created_at = models.DateTimeField(auto_now_add=True)
    leased_until_us = models.BigIntegerField(default=0)  # until then, one worker is sending to it
    batch_until_us = models.BigIntegerField(default=0)  # until then, new alerts accumulate into one message

    def accepts_alert(self, alert: Alert) -> bool:
        is_severe_enough = Severity.get_rank(alert.severity) >= Severity.get_rank(self.min_severity)
        return is_severe_enough and (not self.agents or alert.agent in self.agents)


def new_message_id() -> str:
    return f"msg_{secrets.token_hex(16)}"


def describe_delivery_problem(error: str, rejected_recipients: Sequence[str]) -> str:
    if not rejected_recipients:
        return error
    return f"The mail server rejected {', '.join(rejected_recipients)}. {error}".rstrip()


class Message(models.Model):
    """A batch of deliveries. Every attempt to send it has the same id and the same alerts."""

    class Status(models.TextChoices):
        PENDING = "pending"
        SENT = "sent"
        FAILED = "failed"  # not attempted again unless a user requests a retry

    channel = models.ForeignKey(Channel, models.CASCADE, related_name="messages", db_index=False)
    public_id = models.CharField(max_length=36, default=new_message_id)
    title = models.TextField()
    alert_count = models.IntegerField()
    status = models.TextField(choices=Status, default=Status.PENDING)
    attempts = models.IntegerField(default=0)
    error = models.TextField(blank=True)  # why the last attempt failed
    completed_recipient_indexes = models.JSONField(default=list)  # the recipients that need no further attempt
    rejected_recipients = models.JSONField(default=list)  # the addresses among those that were rejected permanently
    created_us = models.BigIntegerField()
    due_us = models.BigIntegerField()
    sent_us = models.BigIntegerField(default=0)

    class Meta:
        indexes = [
            models.Index("channel", "created_us", name="message_by_channel"),
            models.Index("channel", "due_us", name="message_due", condition=Q(status="pending")),
        ]

    @property
    def problem(self) -> str:
        return describe_delivery_problem(self.error, self.rejected_recipients)


class DeliveryQuerySet(models.QuerySet["Delivery"]):
    def pending(self) -> DeliveryQuerySet:
        return self.filter(Q(message=None) | Q(message__status=Message.Status.PENDING))

    def failed(self) -> DeliveryQuerySet:
        return self.filter(message__status=Message.Status.FAILED)


class Delivery(models.Model):
    """An outbox entry: one alert to be sent to one channel. It is written in the same transaction as the alert."""

    alert = models.ForeignKey(Alert, models.CASCADE, related_name="deliveries", db_index=False)
    channel = models.ForeignKey(Channel, models.CASCADE, related_name="deliveries", db_index=False)
    message = models.ForeignKey(Message, models.CASCADE, null=True, related_name="deliveries")

    objects = DeliveryQuerySet.as_manager()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["alert", "channel"], name="delivery_unique_alert_channel")]
        indexes = [models.Index("channel", "message", "id", name="delivery_by_channel")]
