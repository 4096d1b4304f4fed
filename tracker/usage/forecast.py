"""Projects the spend of a period that is under way to its end."""

from collections.abc import Callable
from zoneinfo import ZoneInfo

from tracker.common.timestamps import SLOT_US, get_period_bounds

# There is no forecast in the first part of a period, which predicts the rest too poorly.
MIN_ELAPSED_PERCENT = 5


def forecast_period_total(
    spent: int, period: str, at_us: int, zone: ZoneInfo, query_spend: Callable[[int, int], int]
) -> int | None:
    """Return the projected total of the period of `at_us`, in which `spent` has been spent, or None if it is too early.

    The projection is linear, but is lowered if the previous period's spend was front-loaded, as it is on weekdays.
    `query_spend` returns the spend between two timestamps.
    """
    start_us, end_us = get_period_bounds(period, at_us, zone)
    elapsed_us = at_us - start_us
    if not spent or elapsed_us * 100 < (end_us - start_us) * MIN_ELAPSED_PERCENT:
        return None
    total = spent * (end_us - start_us) // elapsed_us

    previous_start_us, _ = get_period_bounds(period, start_us - 1, zone)
    split_us = min(start_us, previous_start_us + elapsed_us // SLOT_US * SLOT_US + SLOT_US)
    spent_before_split = query_spend(previous_start_us, split_us)
    if spent_before_split > 0:
        total = min(total, spent * (spent_before_split + query_spend(split_us, start_us)) // spent_before_split)
    return total
