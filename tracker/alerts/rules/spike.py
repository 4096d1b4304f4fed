"""Alerts when an agent's spend is far above its baseline for this time of day, by more than noise explains."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial
from itertools import pairwise, repeat
from math import inf, sqrt
from statistics import fmean
from typing import NamedTuple

from runtab.core.money import format_usd, to_nanos
from tracker.alerts.models import Alert, Occurrence, RuleSettings, Severity
from tracker.alerts.rules import messages
from tracker.alerts.rules.base import Rule, Trigger
from tracker.alerts.rules.context import RuleContext, build_dedup_key
from tracker.common import page_urls
from tracker.common.timestamps import DAY_US, HOUR_US, MINUTE_US, SLOT_US, to_us
from tracker.usage.queries import query_usage

type Series = dict[int, int]  # amounts by slot index

KIND = "spike"
COOLDOWN_US = 6 * HOUR_US

SLOTS_PER_HOUR = HOUR_US // SLOT_US
SLOTS_PER_DAY = DAY_US // SLOT_US
SLOTS_PER_WEEK = 7 * SLOTS_PER_DAY
HISTORY_SLOTS = SLOTS_PER_WEEK + SLOTS_PER_DAY
# The evaluated windows, as the age in slots of their first and last slot. Slow calls and late steps still add to the
# slot that has just ended, and an agent with few runs needs an hour of data for a significant result.
WINDOW_AGES = ((0, 0), (1, 0), (1, 1), (4, 0))
RECENT_SLOTS = 10  # the longest window, the preceding slot in which a spike may have begun, and the hour before that
MIN_ACTIVE_SLOTS = 4  # the number of slots with spend that a baseline requires
MIN_WINDOW_US = 5 * MINUTE_US  # a slot that has just begun is compared with the baseline for this duration
# Minimum z-scores. Call counts have no heavy tail, so they reveal a spike sooner than costs do.
MIN_COST_Z_SCORE = 3.2
MIN_CALLS_Z_SCORE = 2.6
MIN_NOISE = 0.5  # even a perfectly regular job can make one or two extra calls


class SpendSeries(NamedTuple):
    cost_nanos: Series
    calls: Series


class Window(NamedTuple):
    slots: range
    duration_us: int

    def sum_series(self, series: Series) -> int:
        return sum(series.get(slot, 0) for slot in self.slots)

    def extrapolate_previous_hour(self, series: Series) -> float:
        """Return the window's expected sum at the rate of the hour that ends one slot before it."""
        previous_hour = _get_preceding_slots(self.slots.start, hours=1)
        return sum(series.get(slot, 0) for slot in previous_hour) * self.duration_us / HOUR_US


class Spike(NamedTuple):
    since_us: int
    duration_us: int
    spent_nanos: int
    baseline_nanos: int


class _Deviation(NamedTuple):
    baseline: float
    z_score: float  # the excess over the baseline, as a multiple of the noise


def find_alerts(context: RuleContext) -> Iterator[Alert]:
    for agent, recent_spend in _load_spend(context, RECENT_SLOTS).items():
        load_history = cache(partial(_load_history, context, agent))
        spike = detect_spike(context.settings, context.now_us, recent_spend, load_history)
        if not spike:
            continue
        dedup_key = build_dedup_key(KIND, agent)
        if dedup_stage := context.get_stage_after_cooldown(dedup_key, COOLDOWN_US):
            yield Alert(
                dedup_key=dedup_key,
                dedup_stage=dedup_stage,
                severity=Severity.WARNING,
                agent=agent,
                title=f"{agent} has spent {format_usd(spike.spent_nanos)} in {spike.duration_us // MINUTE_US} min, "
                f"where {format_usd(spike.baseline_nanos)} is usual",
                detail=messages.describe_top_cost_in_range(context.project, spike.since_us, None, agent, "usd"),
                link=page_urls.build_agent_url(context.project.id, agent),
                facts={
                    "minutes": spike.duration_us // MINUTE_US,
                    **messages.build_amount_facts("usd", spent=spike.spent_nanos, usual=spike.baseline_nanos),
                },
            )


def detect_spike(
    settings: RuleSettings, now_us: int, recent_spend: SpendSeries, load_history: Callable[[], SpendSeries]
) -> Spike | None:
    """Return the spike in the first window that has one.

    `load_history` is called only if a window is far above the rate of its previous hour.
    """
    current_slot = now_us // SLOT_US
    for first_slot_age, last_slot_age in WINDOW_AGES:
        slots = range(current_slot - first_slot_age, current_slot - last_slot_age + 1)
        since_us = slots.start * SLOT_US
        window = Window(slots, duration_us=max(MIN_WINDOW_US, min(now_us, slots.stop * SLOT_US) - since_us))
        spent_nanos = window.sum_series(recent_spend.cost_nanos)
        extrapolated_nanos = window.extrapolate_previous_hour(recent_spend.cost_nanos)
        if spent_nanos < max(settings.spike_floor_nanos, settings.spike_factor * extrapolated_nanos):
            continue
        cost = _compute_deviation(window, load_history().cost_nanos)
        if spent_nanos < settings.spike_factor * cost.baseline:
            continue
        if (
            cost.z_score >= MIN_COST_Z_SCORE
            or _compute_deviation(window, load_history().calls).z_score >= MIN_CALLS_Z_SCORE
        ):
            return Spike(since_us, window.duration_us, spent_nanos, baseline_nanos=round(cost.baseline))
    return None


def _get_preceding_slots(first_slot: int, hours: int) -> range:
    """Return `hours` of slots before `first_slot`, skipping the adjacent one, in which a spike may have begun."""
    return range(first_slot - 1 - hours * SLOTS_PER_HOUR, first_slot - 1)


def _compute_deviation(window: Window, series: Series) -> _Deviation:
    """Compare `window` with its baseline, which is infinite if `series` has too little history."""
    first_slot = window.slots.start
    history = {slot: amount for slot, amount in series.items() if slot < first_slot - 1 and amount > 0}
    if len(history) < MIN_ACTIVE_SLOTS:
        return _Deviation(baseline=inf, z_score=0)
    noise = _estimate_noise(tuple(map(history.get, range(min(history), max(history) + 1), repeat(0))))
    max_slot_baseline = max(_estimate_slot_baseline(history, slot, first_slot, noise) for slot in window.slots)
    baseline = max(window.extrapolate_previous_hour(history), max_slot_baseline * window.duration_us / SLOT_US)
    # The square root stabilizes the variance: a sum of random calls then has about the same noise at any level.
    excess = sqrt(max(0, window.sum_series(series))) - sqrt(baseline)
    return _Deviation(baseline=baseline, z_score=excess / max(noise, MIN_NOISE))


def _estimate_slot_baseline(history: Series, slot: int, first_slot: int, noise: float) -> float:
    """Return the amount at the time of `slot` one week ago or, for a newer agent, the maximum on any earlier day.

    It is scaled down if the four hours before `first_slot` had less activity than on the reference day, as a Saturday
    has compared with a Friday.
    """
    age_slots = slot - min(history)
    lags = [SLOTS_PER_WEEK] if age_slots >= SLOTS_PER_WEEK else range(SLOTS_PER_DAY, age_slots + 2, SLOTS_PER_DAY)
    preceding_slots = _get_preceding_slots(first_slot, hours=4)
    baseline = 0.0
    for lag in lags:
        # The hourly mean has less variance, but would miss a daily job or the start of office hours.
        hourly_mean = fmean(history.get(slot - lag + offset, 0) for offset in range(-2, 2))
        slot_amount = history.get(slot - lag, 0)
        reference = slot_amount if sqrt(slot_amount) - sqrt(hourly_mean) > noise else hourly_mean
        if reference:
            current_activity = sum(history.get(index, 0) for index in preceding_slots)
            reference_activity = sum(history.get(index - lag, 0) for index in preceding_slots)
            scale = min(1, (current_activity + reference) / (reference_activity + reference))
            baseline = max(baseline, reference * scale)
    return baseline


@lru_cache(maxsize=64)  # a window's history is the same throughout a slot
def _estimate_noise(amounts: tuple[int, ...]) -> float:
    """Return the typical random change in the square root of the amount, between consecutive slots."""
    squared_changes = sorted(
        (previous - current) ** 2 / (previous + current)
        for previous, current in pairwise(amounts)
        if previous or current
    )
    # The largest 5% are trimmed: they come from the daily cycle and from earlier spikes.
    trimmed_mean = fmean(squared_changes[: len(squared_changes) - len(squared_changes) // 20])
    # An agent that is often idle is evaluated on single runs, whose costs have a heavy tail.
    idle_fraction = amounts.count(0) / len(amounts)
    return sqrt(trimmed_mean) * (1 + idle_fraction)


def _load_history(context: RuleContext, agent: str) -> SpendSeries:
    return _load_spend(context, HISTORY_SLOTS, agent)[agent]


def _load_spend(context: RuleContext, slot_count: int, agent: str | None = None) -> defaultdict[str, SpendSeries]:
    """Return the spend in the latest `slot_count` slots, by agent."""
    since_us = (context.now_us // SLOT_US - slot_count + 1) * SLOT_US
    spend: defaultdict[str, SpendSeries] = defaultdict(lambda: SpendSeries(cost_nanos={}, calls={}))
    for (name, slot_us), aggregate in query_usage(context.project, since_us, by=["agent", "slot"], agent=agent).items():
        totals = aggregate.totals
        spend[name].cost_nanos[slot_us // SLOT_US] = totals.cost_nanos
        spend[name].calls[slot_us // SLOT_US] = totals.model_calls
    return spend


def find_resolved(context: RuleContext, occurrences: Sequence[Occurrence]) -> Iterator[Occurrence]:
    """Yield those over an hour old whose agent's spend in the last hour is back within the spike factor or floor."""
    settings = context.settings
    for occurrence in occurrences:
        if to_us(occurrence.created_at) > context.now_us - HOUR_US:
            continue
        spend = _load_spend(context, SLOTS_PER_HOUR, occurrence.agent)[occurrence.agent]
        usual_hourly_nanos = to_nanos(occurrence.facts["usual"]) * 60 // occurrence.facts.get("minutes", 60)
        if sum(spend.cost_nanos.values()) < max(settings.spike_floor_nanos, settings.spike_factor * usual_hourly_nanos):
            yield occurrence


RULE = Rule(
    kind=KIND,
    label="Spend spike",
    description="An agent spends far faster than usual",
    trigger=Trigger.TREND,
    find_alerts=find_alerts,
    find_resolved=find_resolved,
)
