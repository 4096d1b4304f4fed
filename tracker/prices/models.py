"""Price rules, and the progress of repricing stored steps after a rule changes."""

from datetime import datetime
from zoneinfo import ZoneInfo

from django.db import models

from tracker.accounts.models import Project
from tracker.common.timestamps import to_datetime

_RULE_KEY = ("project", "provider", "model", "since_us")


class PriceRule(models.Model):
    """A project's price from `since_us` on: its own `rates`, those of the model `alias_of`, or a discount.

    Only a discount has a `provider`. With an empty `model`, it covers all of that provider's models.
    """

    project = models.ForeignKey(Project, models.CASCADE, related_name="price_rules")
    provider = models.CharField(max_length=200, blank=True, default="")
    model = models.CharField(max_length=200, blank=True)
    since_us = models.BigIntegerField(default=0)
    time_zone = models.CharField(max_length=64, default="UTC")  # the project's, when `since_us` was chosen
    rates = models.JSONField(default=dict, blank=True)
    alias_of = models.CharField(max_length=200, blank=True)
    discount_percent = models.CharField(max_length=20, blank=True, default="")  # a decimal

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=_RULE_KEY, condition=models.Q(discount_percent=""), name="one_price_rule"),
            models.UniqueConstraint(fields=_RULE_KEY, condition=~models.Q(discount_percent=""), name="one_discount"),
        ]

    @property
    def local_since(self) -> datetime | None:
        """The start as the user entered it, whatever the project's time zone has become, or None for all time."""
        return to_datetime(self.since_us, ZoneInfo(self.time_zone)).replace(tzinfo=None) if self.since_us else None


class Repricing(models.Model):
    """A pending repricing job: steps after `done_step_id`, up to `last_step_id`, have outdated prices."""

    project = models.OneToOneField(Project, models.CASCADE)
    done_step_id = models.BigIntegerField()
    last_step_id = models.BigIntegerField(null=True)  # set when the job starts

    @property
    def percent(self) -> int:
        return 100 * self.done_step_id // self.last_step_id if self.last_step_id else 0
