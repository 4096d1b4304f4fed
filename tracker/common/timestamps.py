"""Timestamps as integer microseconds since the epoch, and the calendar periods that contain them.

The high-volume tables store time this way because integers are cheap to bind, compare and divide.
"""

import time
from datetime import UTC, date, datetime, timedelta, tzinfo
from functools import lru_cache

SECOND_US = 1_000_000
MINUTE_US = 60 * SECOND_US
HOUR_US = 60 * MINUTE_US
DAY_US = 24 * HOUR_US
# In every time zone, hours and days start on a quarter hour, so each consists of whole slots.
SLOT_US = 15 * MINUTE_US

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def now_us() -> int:
    return time.time_ns() // 1000


def round_up_to_slot(time_us: int) -> int:
    return -(-time_us // SLOT_US) * SLOT_US


def to_us(timestamp: datetime) -> int:
    return (timestamp - _EPOCH) // _MICROSECOND


def to_optional_us(timestamp: datetime | None, default_zone: tzinfo) -> int | None:
    """Convert a request's timestamp. A naive one is in `default_zone`, and one before the epoch becomes 0."""
    if timestamp is None:
        return None
    return max(0, to_us(timestamp.replace(tzinfo=timestamp.tzinfo or default_zone)))


def to_datetime(us: int, zone: tzinfo = UTC) -> datetime:
    return (_EPOCH + us * _MICROSECOND).astimezone(zone)


def get_midnight_us(day: date, zone: tzinfo) -> int:
    return to_us(datetime(day.year, day.month, day.day, tzinfo=zone))


def get_period_bounds(period: str, at_us: int, zone: tzinfo) -> tuple[int, int]:
    """Return the start and the exclusive end of the local hour, day, week (from Monday) or month of `at_us`."""
    if period == "hour":
        slot_us = at_us // SLOT_US * SLOT_US
        return _find_hour_boundary(slot_us, -SLOT_US, zone), _find_hour_boundary(slot_us + SLOT_US, SLOT_US, zone)
    start_day = to_datetime(at_us, zone).date()
    if period == "day":
        end_day = start_day + timedelta(days=1)
    elif period == "week":
        start_day -= timedelta(days=start_day.weekday())
        end_day = start_day + timedelta(days=7)
    else:
        start_day = start_day.replace(day=1)
        end_day = (start_day + timedelta(days=31)).replace(day=1)
    return get_midnight_us(start_day, zone), get_midnight_us(end_day, zone)


@lru_cache(maxsize=8192)
def get_period_start(period: str, at_us: int, zone: tzinfo) -> int:
    """Return the start of the period of `at_us`. Cached, because callers pass the same slot and day starts often."""
    return get_period_bounds(period, at_us, zone)[0]


def _find_hour_boundary(slot_us: int, step_us: int, zone: tzinfo) -> int:
    """Advance from `slot_us` by `step_us` to the first slot that starts a local hour.

    It iterates because an hour that contains a 30-minute clock change is not 60 minutes long.
    """
    while to_datetime(slot_us, zone).minute * MINUTE_US >= SLOT_US:
        slot_us += step_us
    return slot_us
