"""The additive metrics of a step. Runs, rollups and budget counters store their sums."""

from collections.abc import Iterable
from typing import NamedTuple


class Totals(NamedTuple):
    """One value for each column of `TotalsModel`. Build it with keywords, or with `from_columns`."""

    model_calls: int = 0
    input_tokens: int = 0  # includes cache reads and writes
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0  # includes reasoning
    tool_calls: int = 0
    tool_failures: int = 0
    unpriced_calls: int = 0
    estimated_calls: int = 0
    unenforced_calls: int = 0  # from sources that no budget can block
    cost_nanos: int = 0
    cache_saved_nanos: int = 0
    definition_nanos: int = 0  # the part of `cost_nanos` that paid for tool definitions

    @classmethod
    def from_columns(cls, values: Iterable[int]) -> Totals:
        """Build totals from the values of a query that selected `TOTALS_COLUMNS`."""
        return cls._make(values)

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __neg__(self) -> Totals:
        return Totals._make([-amount for amount in self])


ZERO_TOTALS = Totals()
TOTALS_COLUMNS = Totals._fields


def sum_totals(addends: Iterable[Iterable[int]]) -> Totals:
    """Return the column-wise sum. Each addend is a `Totals`, or a row of `TOTALS_COLUMNS`."""
    return Totals._make(map(sum, zip(ZERO_TOTALS, *addends, strict=True)))
