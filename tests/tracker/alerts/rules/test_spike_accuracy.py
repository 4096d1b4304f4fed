"""The spike rule, with default settings, on a month of steady traffic. Run with -s to print the metrics."""

import random
import statistics
from collections import Counter
from functools import cache

import pytest

from tests.support import traffic
from tracker.alerts.models import RuleSettings
from tracker.alerts.rules import spike
from tracker.common.timestamps import MINUTE_US, SLOT_US

DEFAULT_SETTINGS = RuleSettings()
SPIKE_COUNT = 100
BUSY_RUNS_PER_MINUTE = 1.5

generate_month = cache(traffic.generate_month)


def add_costs(spend, minute, costs):
    slot = traffic.get_timestamp_us(minute) // SLOT_US
    for series, amount in ((spend.cost_nanos, sum(costs)), (spend.calls, len(costs))):
        series[slot] += amount
        del series[slot - spike.HISTORY_SLOTS]


def find_alarm_minutes(spend, minutes):
    """Add each minute's costs to `spend`, and yield the minutes at whose end a spike is detected."""
    for minute, costs in minutes:
        add_costs(spend, minute, costs)
        now_us = traffic.get_timestamp_us(minute + 1)
        # In any other minute, windows get longer without gaining spend, so no spike can appear.
        if (costs or now_us % SLOT_US == 0) and spike.detect_spike(DEFAULT_SETTINGS, now_us, spend, lambda: spend):
            yield minute


def count_false_alarms(name, seed=0):
    count = 0
    cooldown_end = 0
    for minute in find_alarm_minutes(spike.SpendSeries(Counter(), Counter()), enumerate(generate_month(name, seed))):
        if minute >= cooldown_end:
            count += 1
            cooldown_end = minute + spike.COOLDOWN_US // MINUTE_US
    return count


def measure_detection_delays(name, seed=0):
    """Return the detection delay in minutes, by start minute, of tenfold spikes at random times after the first day.

    The delay is infinite if the spike is not detected within an hour.
    """
    rng = random.Random(seed)
    profile = traffic.PROFILES[name]
    month = generate_month(name, seed)
    spend = spike.SpendSeries(Counter(), Counter())
    next_minute = 0
    delays = {}
    for start in sorted(rng.sample(range(traffic.MINUTES_PER_DAY, len(month) - 60), SPIKE_COUNT)):
        for minute in range(next_minute, start):
            add_costs(spend, minute, month[minute])
        next_minute = start
        tenfold = (
            (minute, list(profile.generate_costs(minute, rng, multiplier=10))) for minute in range(start, start + 60)
        )
        delays[start] = (
            next(find_alarm_minutes(spike.SpendSeries(*map(Counter, spend)), tenfold), float("inf")) + 1 - start
        )
    return delays


@pytest.mark.parametrize("name", traffic.PROFILES)
def test_month_of_steady_traffic_raises_at_most_one_false_alarm(name):
    count = count_false_alarms(name)
    print(f"{name}: {count} false alarms")
    assert count <= 1


@pytest.mark.parametrize("name", ["support", "research", "coder"])
def test_tenfold_spike_is_detected_within_ten_minutes(name):
    """This always holds while the agent is busy. At low traffic, ten minutes can have too few runs for significance."""
    delays = measure_detection_delays(name)
    in_time = sum(delay <= 10 for delay in delays.values())
    busy = [
        delay
        for start, delay in delays.items()
        if traffic.PROFILES[name].get_runs_per_minute(start) >= BUSY_RUNS_PER_MINUTE
    ]
    print(
        f"{name}: {in_time} of {SPIKE_COUNT} within 10 min, median {statistics.median(delays.values()):g}; "
        f"the slowest of {len(busy)} while busy, {max(busy):g}"
    )
    assert max(busy) <= 10
    assert in_time >= 0.85 * SPIKE_COUNT
