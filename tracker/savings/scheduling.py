"""Decides whether, and how soon, a stored result is computed again."""

from hashlib import sha256
from time import monotonic

from tracker.common.timestamps import SECOND_US, now_us

ANALYSIS_VERSION = 1  # increase it to have everything computed again
REPEAT_DELAY_FACTOR = 30  # a result whose inputs keep changing waits this many times as long as it took to compute


def compute_fingerprint(inputs: object) -> str:
    return sha256(repr((ANALYSIS_VERSION, inputs)).encode()).hexdigest()[:16]


def get_repeat_time_us(started_s: float) -> int:
    """Return the earliest time at which to repeat the work that began at the monotonic time `started_s`."""
    return now_us() + int((monotonic() - started_s) * REPEAT_DELAY_FACTOR * SECOND_US)
