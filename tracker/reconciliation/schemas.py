"""The settings of a provider account, and the query of a comparison. The API and the page share both."""

from datetime import date, timedelta
from typing import Annotated, Self
from zoneinfo import available_timezones

from django.utils import timezone
from pydantic import AfterValidator, Field, StringConstraints, model_validator

from tracker.common.schemas import Nanos, Strict

DEFAULT_DAYS = 31
MAX_DAYS = 93


def _validate_time_zone(name: str) -> str:
    if name not in available_timezones():
        raise ValueError(f"must be an IANA time zone such as UTC or America/Los_Angeles, got {name[:60]!r}")
    return name


class AccountSettings(Strict):
    """An omitted field keeps its value."""

    admin_key: Annotated[str, StringConstraints(strip_whitespace=True, max_length=500)] | None = Field(
        None, description="Turns on the daily import from OpenAI or Anthropic; empty turns it off. Never returned."
    )
    time_zone: Annotated[str, AfterValidator(_validate_time_zone)] | None = Field(
        None, description="Of the provider's billing days; UTC at first"
    )
    delay_hours: int | None = Field(None, ge=0, le=120, description="How long the provider may revise a finished day")
    alert_percent: int | None = Field(None, ge=0, le=100, description="Of the day's billed amount")
    alert_min_usd: Nanos = None


class DayRange(Strict):
    """An inclusive range of the provider's billing days: by default, the last 31."""

    since: date | None = Field(None, ge=date(2000, 1, 1), le=date(2999, 1, 1))
    until: date | None = Field(None, ge=date(2000, 1, 1), le=date(2999, 1, 1))

    @property
    def bounds(self) -> tuple[date, date]:
        default_span = timedelta(days=DEFAULT_DAYS - 1)
        until = self.until or (self.since + default_span if self.since else timezone.now().date())
        return self.since or until - default_span, until

    @model_validator(mode="after")
    def validate_length(self) -> Self:
        since, until = self.bounds
        if not 0 <= (until - since).days < MAX_DAYS:
            raise ValueError(f"since to until must cover 1 to {MAX_DAYS} days, got {since} to {until}")
        return self
