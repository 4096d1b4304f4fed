"""The time range that a page or an endpoint queries, in the project's time zone."""

from dataclasses import dataclass
from datetime import datetime, time, timedelta
from functools import lru_cache
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo

from pydantic import BaseModel, Field

from tracker.common.schemas import Timestamp
from tracker.common.timestamps import (
    DAY_US,
    HOUR_US,
    SLOT_US,
    get_midnight_us,
    get_period_bounds,
    get_period_start,
    now_us,
    to_datetime,
    to_optional_us,
    to_us,
)

Preset = Literal["today", "yesterday", "7d", "30d", "90d", "this_month", "last_month"]

MAX_DAYS = 732
_MAX_HOURLY_RANGE_US = 3 * DAY_US + HOUR_US  # three local days, one of which may have 25 hours


class _PresetDays(NamedTuple):
    start_days_ago: int
    day_count: int


_PRESETS: dict[Preset, _PresetDays] = {
    "today": _PresetDays(start_days_ago=0, day_count=1),
    "yesterday": _PresetDays(start_days_ago=1, day_count=1),
    "7d": _PresetDays(start_days_ago=6, day_count=7),
    "30d": _PresetDays(start_days_ago=29, day_count=30),
    "90d": _PresetDays(start_days_ago=89, day_count=90),
}


class InvalidQueryError(ValueError):
    """The query parameters are inconsistent or out of range. The message is shown to the user."""


@dataclass(frozen=True)
class TimeRange:
    """The half-open interval from `since_us` to `until_us`, aligned to rollup slots."""

    since_us: int
    until_us: int
    zone: ZoneInfo

    @property
    def grain(self) -> Literal["hour", "day"]:
        """The bucket size of a time series over this range."""
        return "hour" if self.until_us - self.since_us <= _MAX_HOURLY_RANGE_US else "day"

    @property
    def is_whole_days(self) -> bool:
        return self._to_local_time(self.since_us).time() == self._to_local_time(self.until_us).time() == time()

    @property
    def is_month(self) -> bool:
        return get_period_bounds("month", self.since_us, self.zone) == (self.since_us, self.until_us)

    def get_bucket_starts(self) -> list[int]:
        """Return the start of each local hour or day in the range, according to `grain`."""
        return list(_compute_bucket_starts(self))

    def get_previous_range(self) -> TimeRange:
        """Return the range of the same local length that precedes this one, or the month before a calendar month.

        If this range has not ended yet, the result is shortened to the same elapsed time, so that the two compare.
        """
        local_since = self._to_local_time(self.since_us)
        local_until = self._to_local_time(self.until_us)
        length = local_until - local_since
        if length <= timedelta():  # for example, across the end of daylight saving time
            length = timedelta(microseconds=self.until_us - self.since_us)
        elapsed_until_us = max(self.since_us, min(self.until_us, _get_next_slot_start(now_us())))
        if self.is_month:
            previous_start_us = get_period_start("month", self.since_us - 1, self.zone)
            length = local_since - self._to_local_time(previous_start_us)
            if elapsed_until_us == self.until_us:
                return TimeRange(previous_start_us, self.since_us, self.zone)
        since_us = self._from_local_time(local_since - length)
        until_us = self._from_local_time(self._to_local_time(elapsed_until_us) - length)
        return TimeRange(since_us, max(since_us, min(until_us, self.since_us)), self.zone)

    def _to_local_time(self, timestamp_us: int) -> datetime:
        return to_datetime(timestamp_us, self.zone).replace(tzinfo=None)

    def _from_local_time(self, local_time: datetime) -> int:
        return to_us(local_time.replace(tzinfo=self.zone))


class TimeRangeParams(BaseModel):
    """The query parameters that select a time range."""

    period: Preset | None = Field(
        default=None, description="Local days or months. `7d`, `30d` and `90d` end with today"
    )
    since: Timestamp | None = Field(
        default=None, description="Overrides the start of `period`. The default time zone is the project's"
    )
    until: Timestamp | None = Field(default=None, description="Overrides the end of `period`. Exclusive")

    def get_bounds_us(self, zone: ZoneInfo) -> tuple[int | None, int | None]:
        """Return the exact start and end. A bound that no parameter sets is None."""
        since_us = to_optional_us(self.since, zone)
        until_us = to_optional_us(self.until, zone)
        if self.period:
            preset_since_us, preset_until_us = _get_preset_bounds(self.period, zone)
            since_us = preset_since_us if since_us is None else since_us
            until_us = preset_until_us if until_us is None else until_us
        if since_us is not None and until_us is not None and since_us > until_us:
            raise InvalidQueryError(f"`since` is after `until`, got {_format_bounds(since_us, until_us, zone)}.")
        return since_us, until_us

    def resolve_range(self, zone: ZoneInfo) -> TimeRange:
        """Return the range, widened to whole slots.

        The default end is the end of today, and the default start is a week before the end.
        """
        since_us, until_us = self.get_bounds_us(zone)
        week_start_us, today_end_us = _get_preset_bounds("7d", zone)
        if since_us is None:
            since_us = week_start_us if until_us is None else max(0, until_us - 7 * DAY_US)
        if until_us is None:
            until_us = max(since_us, today_end_us)
        if max(until_us - since_us, until_us - today_end_us) > MAX_DAYS * DAY_US:
            raise InvalidQueryError(
                f"A period may last at most {MAX_DAYS} days, and end at most {MAX_DAYS} days from today, "
                f"got {_format_bounds(since_us, until_us, zone)}."
            )
        return TimeRange(since_us // SLOT_US * SLOT_US, _get_next_slot_start(until_us - 1), zone)


@lru_cache(maxsize=64)
def _compute_bucket_starts(time_range: TimeRange) -> tuple[int, ...]:
    if time_range.grain == "hour":
        # Iterate over slots and not hours, because some zones change their offset by half an hour.
        slots = range(time_range.since_us, time_range.until_us, SLOT_US)
        return tuple(sorted({get_period_start("hour", slot_us, time_range.zone) for slot_us in slots}))
    starts = []
    end_us = time_range.since_us
    while end_us < time_range.until_us:
        start_us, end_us = get_period_bounds("day", end_us, time_range.zone)
        starts.append(start_us)
    return tuple(starts)


def _get_preset_bounds(preset: Preset, zone: ZoneInfo) -> tuple[int, int]:
    if preset in ("this_month", "last_month"):
        this_month = get_period_bounds("month", now_us(), zone)
        return this_month if preset == "this_month" else get_period_bounds("month", this_month[0] - 1, zone)
    days = _PRESETS[preset]
    start_date = to_datetime(now_us(), zone).date() - timedelta(days=days.start_days_ago)
    end_date = start_date + timedelta(days=days.day_count)
    return get_midnight_us(start_date, zone), get_midnight_us(end_date, zone)


def _get_next_slot_start(timestamp_us: int) -> int:
    return (timestamp_us // SLOT_US + 1) * SLOT_US


def _format_bounds(since_us: int, until_us: int, zone: ZoneInfo) -> str:
    return f"since={to_datetime(since_us, zone).isoformat()} and until={to_datetime(until_us, zone).isoformat()}"
