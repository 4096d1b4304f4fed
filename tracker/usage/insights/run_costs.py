"""Percentiles of the cost of an agent's runs."""

from math import ceil
from statistics import median
from typing import NamedTuple

from tracker.runs.models import Run
from tracker.runs.time_range import TimeRange
from tracker.usage.histogram import Histogram, get_percentile

MAX_EXACT_RUN_COUNT = 2000


class RunCosts(NamedTuple):
    median_nanos: int | None
    p95_nanos: int | None
    is_exact: bool


def compute_run_costs(project_id: int, period: TimeRange, agent: str, histogram: Histogram) -> RunCosts:
    """Read the percentiles from the runs if they are few, and otherwise from their `histogram`, to two digits."""
    if sum(histogram.values()) > MAX_EXACT_RUN_COUNT:
        median_nanos, p95_nanos = (round(float(f"{get_percentile(histogram, percent):.2g}")) for percent in (50, 95))
        return RunCosts(median_nanos, p95_nanos, is_exact=False)
    runs = Run.objects.filter(
        project=project_id, agent=agent, started_us__gte=period.since_us, started_us__lt=period.until_us
    )
    costs_nanos = sorted(runs.filter_visible().values_list("cost_nanos", flat=True))
    if not costs_nanos:
        return RunCosts(None, None, is_exact=True)
    return RunCosts(round(median(costs_nanos)), costs_nanos[ceil(0.95 * len(costs_nanos)) - 1], is_exact=True)
