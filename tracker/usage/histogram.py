"""Logarithmic histograms that support addition and subtraction. Percentiles are accurate to within 5%."""

from collections.abc import Iterable
from math import exp, log

import orjson

# Sample counts by bucket index. The indexes are strings because they are stored as JSON keys.
type Histogram = dict[str, int]

_LOG_BUCKET_WIDTH = log(1.1)
_ZERO_BUCKET = "-1"


def get_bucket(value: int) -> str:
    return str(round(log(value) / _LOG_BUCKET_WIDTH)) if value > 0 else _ZERO_BUCKET


def merge_encoded(target: Histogram, encoded: str, multiplier: int = 1) -> None:
    """Add the counts of the `encoded` histogram, times `multiplier`, to `target` in place."""
    if not encoded:
        return
    counts = orjson.loads(encoded)
    if multiplier != 1:
        counts = {bucket: count * multiplier for bucket, count in counts.items()}
    for bucket in target.keys() & counts.keys():
        counts[bucket] += target[bucket]
    target.update(counts)


def sum_encoded(encoded_histograms: Iterable[str]) -> str:
    """Return the encoded sum of `encoded_histograms`, of which at least one must not be empty."""
    total, *addends = orjson.loads(f"[{','.join(filter(None, encoded_histograms))}]")
    for addend in addends:
        for bucket, count in addend.items():
            total[bucket] = total.get(bucket, 0) + count
    return encode_histogram(total)


def encode_histogram(histogram: Histogram) -> str:
    """Return the non-empty buckets as JSON, or an empty string if there are none."""
    if 0 in histogram.values():
        histogram = {bucket: count for bucket, count in histogram.items() if count}
    return orjson.dumps(histogram).decode() if histogram else ""


def get_percentile(histogram: Histogram, percent: float) -> int | None:
    """Return the midpoint of the bucket that contains the percentile, or None if there are no samples."""
    remaining_samples = sum(histogram.values()) * percent / 100
    for bucket in sorted(int(bucket) for bucket, count in histogram.items() if count):
        remaining_samples -= histogram[str(bucket)]
        if remaining_samples <= 0:
            return round(exp(bucket * _LOG_BUCKET_WIDTH)) if bucket >= 0 else 0
    return None
