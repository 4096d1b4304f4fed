"""A project's provider accounts, and what each provider billed per day."""

from zoneinfo import ZoneInfo

from django.db import models

from runtab.core.money import NANOS_PER_USD
from tracker.accounts.models import Project

MONITORED_DAYS = 14  # an older day raises no new alert


class ProviderAccount(models.Model):
    """The reconciliation settings for one provider."""

    project = models.ForeignKey(Project, models.CASCADE, related_name="provider_accounts")
    provider = models.TextField()  # a provider id of the price catalog
    admin_key = models.TextField(blank=True)  # write-only; blank if costs come only from files
    time_zone = models.TextField(default="UTC")  # of the provider's billing days
    delay_hours = models.IntegerField(default=24)  # how long after a day ends the provider may still revise it
    alert_percent = models.IntegerField(default=5)
    alert_min_nanos = models.BigIntegerField(default=NANOS_PER_USD)
    fetched_us = models.BigIntegerField(default=0)
    fetch_error = models.TextField(blank=True)
    next_run_us = models.BigIntegerField(default=0)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "provider"], name="one_account_per_provider")]

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.time_zone)


class BilledDay(models.Model):
    """One day of a provider's bill. `costs` and `tokens` map a model name, then a token type, to an amount."""

    account = models.ForeignKey(ProviderAccount, models.CASCADE, related_name="days")
    day = models.DateField()
    costs = models.JSONField(null=True)  # nano-dollars; None if only token counts have been imported
    tokens = models.JSONField(default=dict)
    imported_us = models.BigIntegerField(default=0)  # when `costs` was imported
    # Billed minus recorded spend when last compared, if that exceeded the account's threshold. Otherwise 0.
    alert_gap_nanos = models.BigIntegerField(default=0)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["account", "day"], name="one_bill_per_day")]
