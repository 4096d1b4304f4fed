"""Seeded synthetic traffic with daily and weekly cycles: Poisson arrivals of runs, with log-normal costs."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

from tracker.common.timestamps import MINUTE_US

MINUTES_PER_DAY = 24 * 60
START_US = 1_793_577_600 * 10**6  # Monday 2 November 2026, 00:00 UTC


def get_sinusoidal_load(hour):
    return 0.6 - 0.4 * math.cos((hour - 3) / 24 * 2 * math.pi)


def get_office_hours_load(hour):
    return 1 if 9 <= hour < 18 else 0.15


def get_nightly_load(hour):
    return 1 if 2 <= hour < 3 else 0


def get_hourly_load(hour):
    return 1 if hour % 1 < 0.05 else 0.01


class Profile(NamedTuple):
    peak_runs_per_hour: float
    mean_usd: float
    get_load: Callable[[float], float]  # the fraction of the peak rate, by hour of the day
    weekend_factor: float

    def get_runs_per_minute(self, minute):
        day, minute_of_day = divmod(minute, MINUTES_PER_DAY)
        return (
            self.peak_runs_per_hour
            / 60
            * self.get_load(minute_of_day / 60)
            * (self.weekend_factor if day % 7 >= 5 else 1)
        )

    def generate_costs(self, minute, rng, multiplier=1):
        """Yield the cost in nano-dollars of each run in `minute`, at `multiplier` times the normal rate."""
        expected_runs = multiplier * self.get_runs_per_minute(minute)
        arrival = rng.expovariate(1)
        while arrival < expected_runs:
            yield round(self.mean_usd * 10**9 * rng.lognormvariate(-0.32, 0.8))
            arrival += rng.expovariate(1)


PROFILES = {
    "support": Profile(peak_runs_per_hour=600, mean_usd=0.02, get_load=get_sinusoidal_load, weekend_factor=0.4),
    "research": Profile(peak_runs_per_hour=120, mean_usd=0.30, get_load=get_sinusoidal_load, weekend_factor=0.6),
    "coder": Profile(peak_runs_per_hour=240, mean_usd=0.15, get_load=get_office_hours_load, weekend_factor=0.3),
    "rare": Profile(peak_runs_per_hour=4, mean_usd=1.00, get_load=get_sinusoidal_load, weekend_factor=1),
    "cron": Profile(peak_runs_per_hour=3000, mean_usd=0.05, get_load=get_hourly_load, weekend_factor=1),
    "batch": Profile(peak_runs_per_hour=300, mean_usd=0.05, get_load=get_nightly_load, weekend_factor=1),
}


def generate_month(name, seed=0):
    """Return, for each minute of 30 days, the costs of the runs of the agent `name`."""
    rng = random.Random(f"{name} {seed}")
    return [list(PROFILES[name].generate_costs(minute, rng)) for minute in range(30 * MINUTES_PER_DAY)]


def get_timestamp_us(minute):
    return START_US + minute * MINUTE_US
