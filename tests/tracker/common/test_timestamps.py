from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from tracker.common.timestamps import DAY_US, MINUTE_US, get_period_bounds, to_us


@pytest.mark.parametrize("period", ["hour", "day", "week", "month"])
@pytest.mark.parametrize(
    ("zone", "transition_date"),
    [
        ("Australia/Lord_Howe", "2026-04-05"),
        ("Australia/Lord_Howe", "2026-10-04"),
        ("America/New_York", "2026-11-01"),
        ("America/Havana", "2026-03-08"),  # has no midnight
        ("America/Havana", "2026-11-01"),  # has two midnights
        ("America/Santiago", "2026-04-05"),
        ("Pacific/Chatham", "2026-09-27"),
        ("Asia/Kathmandu", "2026-06-01"),
    ],
)
def test_periods_cover_every_timestamp_once_across_a_clock_change(zone, transition_date, period):
    middle_us = to_us(datetime.fromisoformat(transition_date).replace(tzinfo=UTC))
    timestamps_us = range(middle_us - DAY_US, middle_us + DAY_US, 10 * MINUTE_US)
    bounds = [get_period_bounds(period, at_us, ZoneInfo(zone)) for at_us in timestamps_us]
    assert all(start <= at_us < end for at_us, (start, end) in zip(timestamps_us, bounds, strict=True))
    periods = sorted(set(bounds))
    assert [end for _, end in periods[:-1]] == [start for start, _ in periods[1:]]
