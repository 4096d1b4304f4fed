"""Reads one table of several segments as if it were a single set of arrays."""

from collections.abc import Collection, Iterable, Sequence

from tracker.columnar.arrays import Array, np
from tracker.columnar.cache import ColumnCache
from tracker.columnar.segments import BuiltSegment


class Table:
    """`required_column` is never 0, so it is stored wherever the table has rows. Use a table in one read snapshot."""

    def __init__(self, cache: ColumnCache, segments: Sequence[BuiltSegment], name: str, required_column: str) -> None:
        self.cache = cache
        self._name = name
        key = (name, required_column)
        self._segments = [segment for segment in cache.open_segments(segments) if key in segment.stored_keys]
        self._row_counts = [len(part) for part in cache.load_column(self._segments, key) if part is not None]

    def __len__(self) -> int:
        return sum(self._row_counts)

    def read_column(self, column: str) -> Array:
        """Return the column's integers or, if it is text, its codes in `cache.get_dictionary(column)`."""
        if not self.has_values(column):
            return np.zeros(len(self), np.int8)
        parts = self.cache.load_column(self._segments, (self._name, column))
        return np.concatenate(
            [
                np.zeros(row_count, np.int8) if part is None else part
                for part, row_count in zip(parts, self._row_counts, strict=True)
            ]
        )

    def read_rows(self, columns: Iterable[str], is_selected: Array) -> dict[str, Array]:
        """Return `read_column` of each of `columns`, for the rows that the mask `is_selected` selects."""
        if is_selected.all():
            return {column: self.read_column(column) for column in columns}
        indexes = np.flatnonzero(is_selected)
        return {
            column: self.read_column(column).take(indexes)
            if self.has_values(column)
            else np.zeros(len(indexes), np.int8)
            for column in columns
        }

    def has_values(self, column: str) -> bool:
        """Return whether any row has a value other than 0 or "" in the column."""
        key = (self._name, column)
        return any(key in segment.stored_keys for segment in self._segments)

    def match_any(self, column: str, strings: Collection[str]) -> Array:
        """Return whether each row has one of `strings` in the text column."""
        return self.cache.get_dictionary(column).match_any(self.read_column(column), strings)
