"""In-memory sums of rollup rows."""

from operator import add
from typing import Any

from msgspec import Struct, field

from tracker.runs import totals
from tracker.runs.totals import Totals
from tracker.usage import histogram
from tracker.usage.histogram import Histogram

# The columns that identify a rollup row within its project, cuboid and grain.
KEY_COLUMNS = ("dimension", "start_us", "agent", "name", "provider", "user", "tags")
# The columns that are summed.
AMOUNT_COLUMNS = ("runs", "histogram", *totals.TOTALS_COLUMNS)

# Plain tuples in the order of the columns above, because ingest builds several for every step.
type RollupKey = tuple[str, int, str, str, str, str, str]
type Amounts = tuple[Any, ...]


class UsageAggregate(Struct):
    """The usage accumulated under one key.

    `parts` holds unsummed rows of totals: appending is cheaper than adding, and they are summed once, when read.
    """

    runs: int = 0
    histogram: Histogram = field(default_factory=dict)
    parts: list[Any] = field(default_factory=list)

    @property
    def totals(self) -> Totals:
        return totals.sum_totals(self.parts)

    def add_sample(self, value: int, count: int) -> None:
        """Add `value` to the histogram `count` times. A negative `count` removes it."""
        bucket = histogram.get_bucket(value)
        self.histogram[bucket] = self.histogram.get(bucket, 0) + count

    def to_amounts(self) -> Amounts:
        """Return the values of AMOUNT_COLUMNS."""
        sums = self.parts[0] if len(self.parts) == 1 else self.totals
        return (self.runs, histogram.encode_histogram(self.histogram), *sums)


def sum_amounts(rows: list[Amounts]) -> Amounts:
    """Sum `rows` column by column, merging their encoded histograms."""
    if len(rows) == 1:
        return rows[0]
    if len(rows) == 2:  # usually a stored row and its increment
        first, second = rows
        sums = [*map(add, first, second, strict=True)]
        if first[1] and second[1]:  # otherwise `add` has concatenated a histogram and an empty string
            sums[1] = histogram.sum_encoded((first[1], second[1]))
        return tuple(sums)
    run_counts, encoded_histograms, *total_columns = zip(*rows, strict=True)
    merged = histogram.sum_encoded(encoded_histograms) if any(encoded_histograms) else ""
    return (sum(run_counts), merged, *map(sum, total_columns))
