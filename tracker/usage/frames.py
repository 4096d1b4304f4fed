"""Rows of usage as arrays, so that hundreds of thousands of groups are summed and ranked without a Python loop."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self
from zoneinfo import ZoneInfo

from tracker.columnar.arrays import Array, combine_keys, narrow_integers, np, sort_first
from tracker.columnar.cache import ColumnCache
from tracker.columnar.grouped_sums import Rows, sum_by_keys
from tracker.common.timestamps import SLOT_US, get_period_bounds
from tracker.usage.row_source import TAG_PREFIX, TIME_FIELDS

ITERATION_BATCH_SIZE = 2000

type Row = tuple[Any, ...]  # a value for each field, followed by the amounts


class NameSearch(NamedTuple):
    """Matches the rows that have a name that contains `text`, in any letter case."""

    text: str
    includes_tag_keys: bool = False  # whether the name of a tag is `key:value`, rather than its value


@dataclass(frozen=True)
class UsageFrame:
    """The key of a time field is a slot's number. That of any other field is a code in a dictionary of `cache`."""

    cache: ColumnCache
    keys: Mapping[str, Array]  # by field
    amounts: Mapping[str, Array]  # by name; there is at least one

    @classmethod
    def from_rows(cls, cache: ColumnCache, fields: Sequence[str], names: Sequence[str], rows: Sequence[Row]) -> Self:
        return cls.from_columns(cache, fields, names, [*zip(*rows, strict=True)] or [()] * (len(fields) + len(names)))

    @classmethod
    def from_columns(
        cls, cache: ColumnCache, fields: Sequence[str], names: Sequence[str], columns: Sequence[Sequence[Any]]
    ) -> Self:
        keys = {
            field: narrow_integers(np.array(values, np.int64) // SLOT_US)
            if field in TIME_FIELDS
            else cache.get_dictionary(field).encode(values)
            for field, values in zip(fields, columns, strict=False)
        }
        amounts = {
            name: narrow_integers(np.array(values, np.int64))
            for name, values in zip(names, columns[len(fields) :], strict=True)
        }
        return cls(cache, keys, amounts)

    def __len__(self) -> int:
        return len(next(iter(self.amounts.values())))

    def iterate_rows(self) -> Iterator[Row]:
        for offset in range(0, len(self), ITERATION_BATCH_SIZE):
            batch = self.select(slice(offset, offset + ITERATION_BATCH_SIZE))
            amounts = (values.tolist() for values in batch.amounts.values())
            yield from zip(*map(batch.decode_field, self.keys), *amounts, strict=True)

    def decode_field(self, field: str) -> list[Any]:
        """Return each row's name, or the timestamp of its slot."""
        if field in TIME_FIELDS:
            return [slot * SLOT_US for slot in self.keys[field].tolist()]
        return self.cache.get_dictionary(field).decode(self.keys[field])

    def select(self, rows: Array | slice) -> Self:
        """Return the rows that a slice, a mask or an array of indexes selects."""
        if not isinstance(rows, slice) and rows.dtype == bool:
            rows = slice(None) if rows.all() else np.flatnonzero(rows)
        return replace(
            self,
            keys={field: codes[rows] for field, codes in self.keys.items()},
            amounts={name: values[rows] for name, values in self.amounts.items()},
        )

    def select_nonzero(self, names: Iterable[str] = ()) -> Self:
        """Omit the rows in which each of the amounts `names` is zero. The default is every amount."""
        is_nonzero = np.zeros(len(self), bool)
        for name in names or self.amounts:
            is_nonzero |= self.amounts[name] != 0
        return self.select(is_nonzero)

    def search(self, search: NameSearch) -> Self:
        """Return the rows that `search` matches, or every row if the frame has no text field."""
        fields = [field for field in self.keys if field not in TIME_FIELDS]
        if not (search.text and fields):
            return self
        is_match = np.zeros(len(self), bool)
        for field in fields:
            has_prefix = search.includes_tag_keys and field.startswith(TAG_PREFIX)
            prefix = f"{field.removeprefix(TAG_PREFIX)}:" if has_prefix else ""
            is_match |= self.cache.get_dictionary(field).match_substring(self.keys[field], search.text, prefix)
        return self.select(is_match)

    def prefix_amounts(self, prefix: str) -> Self:
        return replace(self, amounts={prefix + name: values for name, values in self.amounts.items()})

    def negate(self) -> Self:
        return replace(self, amounts={name: -values.astype(np.int64) for name, values in self.amounts.items()})

    def sum_groups(self) -> UsageFrame:
        """Sum the rows that have the same keys. The result is in ascending order of its keys."""
        return sum_frames([self], self.amounts)

    def add_groups(self, other: Self) -> Self:
        """Return the sums of two results of `sum_groups`, without grouping this frame's rows again."""
        if not (len(self) and len(other)):
            return self if len(self) else other
        keys = [np.concatenate([codes, other.keys[field]]) for field, codes in self.keys.items()]
        numbers, _ = combine_keys(keys, len(self) + len(other))
        own_numbers, other_numbers = np.split(numbers, [len(self)])
        indexes = np.searchsorted(own_numbers, other_numbers)  # of each of the other's keys in this frame
        is_shared = own_numbers.take(indexes, mode="clip") == other_numbers
        sums = concatenate_frames([self, other.select(~is_shared)])
        for name, values in other.amounts.items():
            sums.amounts[name][indexes[is_shared]] += values[is_shared]
        return replace(self, keys=sums.keys, amounts=sums.amounts)

    def build_sort_keys(self, *amounts: Array) -> list[Array]:
        """Return the keys that order the rows by their times, and then by descending `amounts`."""
        return [
            *(slots for field, slots in self.keys.items() if field in TIME_FIELDS),
            *(-values for values in amounts),
        ]

    def sort_page(self, sort_keys: Sequence[Array], offset: int = 0, limit: int | None = None) -> Self:
        """Return `limit` rows from `offset` on, in ascending order of `sort_keys` and then of their names."""
        end = len(self) if limit is None else min(offset + limit, len(self))
        if offset >= end:
            return self.select(slice(0))
        indexes = sort_first(sort_keys, end)
        is_new_rank = np.any([np.diff(key[indexes], prepend=0) != 0 for key in sort_keys], axis=0)
        ranks = np.cumsum(is_new_rank)
        # Only the page's rows, and those that tie with them, are sorted by name.
        first = int(np.searchsorted(ranks, ranks[offset], side="left"))
        tied = slice(first, np.searchsorted(ranks, ranks[end - 1], side="right"))
        candidates = self.select(indexes[tied])
        names = map(candidates.decode_field, self.keys)
        rows = sorted(zip(ranks[tied].tolist(), *names, range(len(candidates)), strict=True))
        return candidates.select(np.array([row[-1] for row in rows[offset - first : end - first]]))


def concatenate_frames(frames: Sequence[UsageFrame]) -> UsageFrame:
    """Return the rows of `frames`, which have the same cache and fields. An amount that a frame lacks is zero."""
    first = frames[0]
    names = dict.fromkeys(name for frame in frames for name in frame.amounts)
    return UsageFrame(
        first.cache,
        {field: np.concatenate([frame.keys[field] for frame in frames]) for field in first.keys},
        {
            name: np.concatenate([frame.amounts.get(name, np.zeros(len(frame), np.int8)) for frame in frames])
            for name in names
        },
    )


def sum_frames(frames: Sequence[UsageFrame], names: Iterable[str], zone: ZoneInfo | None = None) -> UsageFrame:
    """Return `sum_groups` of the concatenated `frames`, with the amounts `names`.

    With `zone`, the key of each hour, day, week and month is first rounded down to the start of that period.
    """
    fields = [*frames[0].keys]
    starts_by_field = {
        field: _list_period_starts([frame.keys[field] for frame in frames], field, zone)
        for field in fields
        if zone and field in TIME_FIELDS and field != "slot"
    }

    def get_key(frame: UsageFrame, field: str) -> Array:
        """Return the field's keys, with each period as its index, because consecutive keys are grouped faster."""
        if field in starts_by_field:
            return np.searchsorted(starts_by_field[field][1:], frame.keys[field], side="right")
        return frame.keys[field]

    sums = sum_by_keys(
        [Rows(len(frame), [get_key(frame, field) for field in fields], frame.amounts) for frame in frames]
    )
    keys = dict(zip(fields, sums.keys, strict=True))
    keys |= {field: starts.take(keys[field]) for field, starts in starts_by_field.items()}
    zeros = np.broadcast_to(np.int64(0), sums.row_count)  # takes no memory
    return UsageFrame(frames[0].cache, keys, {name: sums.amounts.get(name, zeros) for name in names})


def _list_period_starts(slot_parts: Sequence[Array], period: str, zone: ZoneInfo) -> Array:
    """Return the first slot of each period that contains one of the slots, in ascending order."""
    # A table is in order of its slots, so few differ from the previous one.
    changes = [part for slots in slot_parts for part in (slots[:1], slots[1:][slots[1:] != slots[:-1]])]
    starts_us: list[int] = []
    end_us = 0
    for slot in np.sort(np.concatenate(changes)).tolist():
        if not starts_us or slot * SLOT_US >= end_us:
            start_us, end_us = get_period_bounds(period, slot * SLOT_US, zone)
            starts_us.append(start_us)
    return narrow_integers(np.array(starts_us, np.int64) // SLOT_US)
