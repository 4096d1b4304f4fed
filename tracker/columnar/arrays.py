"""Encodes, groups and sorts arrays of integers."""

import os
from collections.abc import Sequence
from compression import zstd
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from django.utils.functional import SimpleLazyObject

__all__ = [
    "Array",
    "combine_keys",
    "decode_integers",
    "encode_integers",
    "find_groups",
    "narrow_integers",
    "np",
    "sort_first",
    "take_in_batches",
]


def _import_numpy() -> ModuleType:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the tracker does no linear algebra, so it needs no thread pool
    return import_module("numpy")


if TYPE_CHECKING:
    import numpy as np
else:
    np = SimpleLazyObject(_import_numpy)  # a process that only ingests never imports it

type Array = np.ndarray[Any, Any]

# Up to this many possible keys for each row, a table with an entry for each key is faster than sorting the rows.
_MAX_TABLE_ENTRIES_PER_ROW = 8
_TAKE_BATCH_SIZE = 2**15


def narrow_integers(values: Array) -> Array:
    """Return `values` in the smallest signed type that fits them."""
    magnitude = max(int(values.max(initial=0)), ~int(values.min(initial=0)))
    return values.astype(np.min_scalar_type(~magnitude), copy=False)


def encode_integers(values: Array) -> bytes:
    """Return the size of an item, in one byte, followed by the compressed little-endian items."""
    item_size = narrow_integers(values).itemsize
    return bytes([item_size]) + zstd.compress(values.astype(f"<i{item_size}").tobytes())


def decode_integers(data: bytes) -> Array:
    return np.frombuffer(zstd.decompress(data[1:]), f"<i{data[0]}")


def take_in_batches(values: Array, indexes: Array) -> Array:
    """Return `values[indexes]`. `take` is faster than indexing, but copies `indexes` to 64 bits, so it gets batches."""
    selected = np.empty(len(indexes), values.dtype)
    for start in range(0, len(indexes), _TAKE_BATCH_SIZE):
        batch = slice(start, start + _TAKE_BATCH_SIZE)
        selected[batch] = values.take(indexes[batch])
    return selected


def find_groups(keys: Sequence[Array], row_count: int) -> tuple[Array, Array]:
    """Number the distinct combinations of `keys` from 0, in ascending order.

    Return each row's number, and one row for each number.
    """
    if not keys or not row_count:
        return np.zeros(row_count, np.int64), np.zeros(min(1, row_count), np.int64)
    return _renumber_keys(*combine_keys(keys, row_count))


def combine_keys(keys: Sequence[Array], row_count: int) -> tuple[Array, int]:
    """Return one key that compares as the tuples of `keys` do, and its exclusive upper bound. `row_count` is not 0."""
    numbers = np.zeros(row_count, np.int32)
    key_count = 1
    for key in keys:
        minimum = int(key.min())
        value_count = int(key.max()) - minimum + 1
        if key_count * value_count >= 2**62:
            numbers, rows = _renumber_keys(numbers, key_count)
            key_count = len(rows)
        if key_count * value_count + abs(minimum) >= 2**31:
            numbers = numbers.astype(np.int64, copy=False)
        if key_count > 1:
            numbers *= value_count
        numbers += key
        if minimum:
            numbers -= minimum
        key_count *= value_count
    return numbers, key_count


def sort_first(sort_keys: Sequence[Array], count: int) -> Array:
    """Return, in ascending order of `sort_keys`, the indexes of at least the first `count` rows.

    Every row that ties with one of those is included.
    """
    indexes = np.arange(len(sort_keys[0]))
    settled = [indexes[:0]]
    for key in sort_keys:
        if count >= len(indexes):
            break
        if key.min() == key.max():  # it orders nothing, and partitioning equal values is slow
            continue
        values = key if len(indexes) == len(key) else key[indexes]
        last_value = np.partition(values, count)[count]
        settled.append(indexes[values < last_value])
        count -= len(settled[-1])
        indexes = indexes[values == last_value]
    indexes = np.concatenate([*settled, indexes])
    return indexes[np.lexsort([key[indexes] for key in reversed(sort_keys)])]


def _renumber_keys(keys: Array, key_count: int) -> tuple[Array, Array]:
    """Return `find_groups` of one key, whose values are in `range(key_count)`."""
    row_count = len(keys)
    if key_count <= _MAX_TABLE_ENTRIES_PER_ROW * row_count:
        table = np.full(key_count, -1, np.int32)  # by key: first one of its rows, and then its number
        table[keys] = np.arange(row_count, dtype=np.int32)
        distinct_keys = np.flatnonzero(table >= 0)
        rows = table[distinct_keys].astype(np.int64)
        table[distinct_keys] = np.arange(len(rows), dtype=np.int32)
        return table[keys], rows
    index_bits = row_count.bit_length()
    if key_count << index_bits < 2**63:  # sorting is several times faster than `argsort`
        sorted_keys = np.left_shift(keys, index_bits, dtype=np.int64)
        sorted_keys |= np.arange(row_count, dtype=np.int32)
        sorted_keys.sort()
        order = sorted_keys & (2**index_bits - 1)
        sorted_keys >>= index_bits
    else:
        order = np.argsort(keys)
        sorted_keys = keys.take(order)
    is_first = np.ones(row_count, bool)
    np.not_equal(sorted_keys[1:], sorted_keys[:-1], out=is_first[1:])
    numbers = np.empty(row_count, np.int32)
    numbers[order] = np.cumsum(is_first, dtype=np.int32) - 1
    return numbers, order[is_first]
