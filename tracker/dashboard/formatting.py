"""Formats costs, counts and times as plain text."""

from collections.abc import Iterable
from datetime import tzinfo
from typing import Protocol

from django.utils import dateformat, timezone

from runtab.core.money import NANOS_PER_USD, format_usd
from tracker.common.timestamps import DAY_US, HOUR_US, MINUTE_US, SECOND_US, now_us, to_datetime
from tracker.runs.time_range import TimeRange

EN_DASH = "\N{EN DASH}"
MINUS_SIGN = "\N{MINUS SIGN}"
NO_VALUE = EN_DASH

_NANOS_PER_CENT = NANOS_PER_USD // 100
_MAGNITUDE_SUFFIXES = {1e12: "T", 1e9: "B", 1e6: "M", 1e3: "K"}
_RELATIVE_TIME_UNITS = {DAY_US: "d", HOUR_US: "h", MINUTE_US: "min"}
_SHOW_YEAR_AFTER_US = 180 * DAY_US
_STATUS_LABELS = {"ok": "OK", "error": "Failed"}


class HasCost(Protocol):
    """A run, a step or a sum of them."""

    @property
    def cost_nanos(self) -> int: ...
    @property
    def unpriced_calls(self) -> int: ...
    @property
    def estimated_calls(self) -> int: ...


def choose_decimal_places(amounts_nanos: Iterable[int], cents_from_usd: int = 1000) -> int:
    """Return the number of decimal places for a column of amounts. It is 2 if any amount reaches `cents_from_usd`."""
    magnitudes = {abs(nanos) for nanos in amounts_nanos} - {0}
    if all(nanos >= 10 * _NANOS_PER_CENT or nanos % _NANOS_PER_CENT == 0 for nanos in magnitudes):
        return 2
    if max(magnitudes) >= cents_from_usd * NANOS_PER_USD:
        return 2
    if max(magnitudes) >= _NANOS_PER_CENT:
        return 4
    return min(9, max(4, 11 - len(str(min(magnitudes)))))  # two significant digits for the smallest


def format_dollars(nanos: int, decimal_places: int | None = None) -> str:
    """Format an amount with the `decimal_places` of its column, or else with those that it needs by itself."""
    sign = MINUS_SIGN if nanos < 0 else ""
    if decimal_places is None:
        return sign + format_usd(abs(nanos))
    unit_nanos = 10 ** (9 - decimal_places)
    unit_count = (abs(nanos) + unit_nanos // 2) // unit_nanos
    dollars, fraction = divmod(unit_count or bool(nanos), 10**decimal_places)
    return f"{sign}{'<' if nanos and not unit_count else ''}${dollars:,}.{fraction:0{decimal_places}}"


def format_cost(totals: HasCost, decimal_places: int | None = None) -> str:
    """Format a cost. `$1.20+` excludes unpriced calls, and `~$1.20` includes estimated ones."""
    if totals.unpriced_calls and not totals.cost_nanos:
        return "unpriced"
    prefix = "~" if totals.estimated_calls else ""
    suffix = "+" if totals.unpriced_calls else ""
    return f"{prefix}{format_dollars(totals.cost_nanos, decimal_places)}{suffix}"


def format_count(number: int) -> str:
    return f"{number:,}"


def format_compact(number: float) -> str:
    """Format `number` in full up to 9,999, and with three significant digits above that: 12.3K, 4.56M."""
    if abs(number) < 10_000:
        return f"{round(number):,}"
    rounded = float(f"{number:.3g}")
    magnitude = next(magnitude for magnitude in _MAGNITUDE_SUFFIXES if abs(rounded) >= magnitude)
    return f"{rounded / magnitude:,g}{_MAGNITUDE_SUFFIXES[magnitude]}"


def format_percent(ratio: float | None) -> str:
    """Format `ratio` as a percentage. A ratio between 0 and 1 is never rounded to 0% or 100%."""
    if ratio is None:
        return NO_VALUE
    if 0 < ratio < 0.001:
        return "<0.1%"
    if 0.999 < ratio < 1:
        return ">99.9%"
    decimal_places = 1 if abs(ratio) < 0.1 or 0.99 < ratio < 1 else 0
    return f"{ratio * 100:,.{decimal_places}f}".removesuffix(".0") + "%"


def format_duration(duration_us: int | None) -> str:
    """Format a duration in its one or two largest units: `250 ms`, `1.5 s`, `2m 05s`, `3d 4h`."""
    if duration_us is None:
        return NO_VALUE
    if duration_us < 1000:
        return "<1 ms" if duration_us else "0 ms"
    if duration_us < 999_500:  # would not round to 1000 ms
        return f"{duration_us / 1000:.0f} ms"
    if duration_us < 59_950_000:  # would not round to 60.0 s
        return f"{duration_us / SECOND_US:.1f} s"
    minutes, seconds = divmod(round(duration_us / SECOND_US), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 24:
        return f"{hours // 24:,}d {hours % 24}h"
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {seconds:02}s"


def format_timestamp(timestamp_us: int, pattern: str = "", zone: tzinfo | None = None) -> str:
    """Format a timestamp in `zone`, by default the project's, with a `pattern` of Django's `date` filter.

    The default pattern includes the year only if the timestamp is 180 days or more from the current time.
    """
    local_time = to_datetime(timestamp_us, zone or timezone.get_current_timezone())
    if pattern:
        return dateformat.format(local_time, pattern)
    year = "" if abs(now_us() - timestamp_us) < _SHOW_YEAR_AFTER_US else f" {local_time.year}"
    return f"{local_time:%b} {local_time.day}{year}, {local_time.hour:02}:{local_time.minute:02}"


def format_relative_time(timestamp_us: int) -> str:
    """Format a timestamp relative to the current time: `5 min ago`, `in 3 h`."""
    elapsed_us = now_us() - timestamp_us
    for unit_us, unit in _RELATIVE_TIME_UNITS.items():
        if abs(elapsed_us) >= unit_us:
            amount = f"{abs(elapsed_us) // unit_us} {unit}"
            return f"{amount} ago" if elapsed_us > 0 else f"in {amount}"
    return "just now" if elapsed_us >= 0 else "in a moment"


def format_time_range(time_range: TimeRange) -> str:
    """Format a time range as `Mar 3 - Mar 9`. Times are included unless it consists of whole days."""
    if not time_range.is_whole_days:
        return f"{format_timestamp(time_range.since_us)} {EN_DASH} {format_timestamp(time_range.until_us)}"
    first_day = _format_day(time_range.since_us)
    last_day = _format_day(time_range.until_us - 1)
    return first_day if first_day == last_day else f"{first_day} {EN_DASH} {last_day}"


def format_status(status: str) -> str:
    return _STATUS_LABELS.get(status, status.capitalize())


def _format_day(timestamp_us: int) -> str:
    return format_timestamp(timestamp_us).partition(",")[0]
