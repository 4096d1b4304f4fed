"""Sums arrays of amounts by arrays of keys.

Touching new memory costs as much as the arithmetic does, so rows are processed in batches that stay in the CPU's cache.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

from tracker.columnar.arrays import Array, find_groups, narrow_integers, np

BATCH_SIZE = 2**15

# Up to this many possible combinations of keys for each row, each combination gets a sum, and no row is sorted.
_MAX_COMBINATIONS_PER_ROW = 0.5


class Rows(NamedTuple):
    row_count: int
    keys: Sequence[Array]
    amounts: Mapping[str, Array]  # by name; an amount that is absent is zero


def sum_by_keys(parts: Sequence[Rows]) -> Rows:
    """Return a row for each distinct combination of keys in `parts`, in ascending order, with 64-bit sums."""
    row_count = sum(part.row_count for part in parts)
    batches = [batch for part in parts for batch in _split_batches(part)]
    key_parts = [*zip(*(part.keys for part in parts), strict=True)]
    ranges = [*map(_find_range, key_parts)] if row_count else []
    if prod(map(len, ranges)) <= _MAX_COMBINATIONS_PER_ROW * row_count:
        return _sum_every_combination(batches, ranges)
    keys = [*map(np.concatenate, key_parts)]
    numbers, rows = find_groups(keys, row_count)
    batch_numbers = np.split(numbers, np.cumsum([batch.row_count for batch in batches], dtype=np.int64))[:-1]
    return Rows(len(rows), [key[rows] for key in keys], _sum_by_number(batches, batch_numbers, len(rows)))


def _split_batches(rows: Rows) -> Iterator[Rows]:
    for start in range(0, rows.row_count, BATCH_SIZE):
        end = min(start + BATCH_SIZE, rows.row_count)
        amounts = {name: values[start:end] for name, values in rows.amounts.items()}
        yield Rows(end - start, [key[start:end] for key in rows.keys], amounts)


def _find_range(key_parts: Sequence[Array]) -> range:
    key_parts = [key for key in key_parts if len(key)]
    return range(min(int(key.min()) for key in key_parts), max(int(key.max()) for key in key_parts) + 1)


def _sum_every_combination(batches: Sequence[Rows], ranges: Sequence[range]) -> Rows:
    """Sum into a table that has an entry for each combination of the values in `ranges`."""
    is_present = np.zeros(prod(map(len, ranges)), bool)

    def number_rows(batch: Rows) -> Array:
        numbers = np.zeros(batch.row_count, np.int64)
        for key, values in zip(batch.keys, ranges, strict=True):
            if len(values) > 1:
                numbers *= len(values)
                numbers += key
                numbers -= values.start
        is_present[numbers] = True
        return numbers

    sums = _sum_by_number(batches, map(number_rows, batches), len(is_present))
    numbers = np.flatnonzero(is_present)
    amounts = {name: values.take(numbers) for name, values in sums.items()}
    return Rows(len(numbers), _split_numbers(numbers, ranges), amounts)


def _split_numbers(numbers: Array, ranges: Sequence[range]) -> list[Array]:
    """Return the keys that `numbers` combine. `np.unravel_index` divides several times more slowly."""
    keys = []
    for values in reversed(ranges):
        quotients = numbers // len(values)
        keys.append(narrow_integers(numbers - quotients * len(values) + values.start))
        numbers = quotients
    return keys[::-1]


def _sum_by_number(batches: Sequence[Rows], batch_numbers: Iterable[Array], group_count: int) -> dict[str, Array]:
    sums: defaultdict[str, Array] = defaultdict(partial(np.zeros, group_count, np.int64))
    for batch, numbers in zip(batches, batch_numbers, strict=True):
        for name, values in batch.amounts.items():
            if values.any():
                np.add.at(sums[name], numbers, values.astype(np.int64, copy=False))
    return dict(sums)
