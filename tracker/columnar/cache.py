"""Each process's cache of decoded columns. A segment never changes, so no entry needs to be invalidated."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import orjson
from django.db import OperationalError

from tracker.columnar.arrays import Array, decode_integers
from tracker.columnar.dictionary import Dictionary
from tracker.columnar.models import Column, Segment
from tracker.columnar.result_cache import ResultCache
from tracker.columnar.segments import BuiltSegment

MAX_CACHE_BYTES = 160 * 2**20

_BYTES_PER_ENTRY = 200  # an estimate of Python's overhead for an array, or for a string and its code

type ColumnKey = tuple[str, str]  # the names of a table and of one of its columns


class SegmentDeletedError(OperationalError):
    """A segment was invalidated after it was found, which is possible only outside a read snapshot."""


@dataclass
class CachedSegment:
    id: int
    stored_keys: set[ColumnKey] = field(default_factory=set)
    arrays: dict[ColumnKey, Array] = field(default_factory=dict)  # of the stored columns that have been loaded
    byte_count: int = 0


class ColumnCache:
    """Read-only arrays, and the dictionaries of those that are text. Codes from two caches cannot be compared."""

    def __init__(self) -> None:
        self.results = ResultCache()  # has its own size limit
        self._dictionaries: dict[str, Dictionary] = {}
        self._segments_by_version: dict[str, CachedSegment] = {}

    def get_dictionary(self, column: str) -> Dictionary:
        """Return the dictionary that all columns with this name share."""
        return self._dictionaries.setdefault(column, Dictionary())

    def estimate_bytes(self) -> int:
        # Each `list` is a copy, because another thread may add an entry.
        array_bytes = sum(cached.byte_count for cached in list(self._segments_by_version.values()))
        return array_bytes + sum(map(len, list(self._dictionaries.values()))) * _BYTES_PER_ENTRY

    def open_segments(self, segments: Sequence[BuiltSegment]) -> list[CachedSegment]:
        """Return the entry of each of `segments`. It lists the stored columns, so that any other needs no query."""
        cached_by_id = {segment.id: self._segments_by_version.get(segment.version) for segment in segments}
        if missing_ids := [segment_id for segment_id, cached in cached_by_id.items() if cached is None]:
            loaded = _query_stored_keys(missing_ids)
            for version, cached in loaded.items():
                cached_by_id[cached.id] = self._segments_by_version.setdefault(version, cached)
        return [*filter(None, cached_by_id.values())]

    def load_column(self, segments: Sequence[CachedSegment], key: ColumnKey) -> list[Array | None]:
        """Return the column's array in each of `segments`, or None where it is not stored."""
        if missing := [segment for segment in segments if key not in segment.arrays and key in segment.stored_keys]:
            self._load_arrays(missing, table=key[0], name=key[1])
        return [segment.arrays.get(key) for segment in segments]

    def load_segment(self, segment: CachedSegment) -> None:
        """Load every column of `segment`."""
        if len(segment.arrays) < len(segment.stored_keys):
            self._load_arrays([segment])

    def evict_other_segments(self, segments: Collection[BuiltSegment]) -> None:
        """Free the columns of every segment that is not one of `segments`."""
        for version in set(self._segments_by_version).difference(segment.version for segment in segments):
            self._segments_by_version.pop(version, None)

    def _load_arrays(self, segments: Sequence[CachedSegment], **column_filters: str) -> None:
        cached_by_id = {segment.id: segment for segment in segments}
        columns = Column.objects.filter(segment__in=cached_by_id, **column_filters)
        rows = list(columns.values_list("segment", "table", "name", "data", "strings_json"))
        _check_loaded(cached_by_id, {row[0] for row in rows})
        for segment_id, table, name, data, strings_json in rows:
            cached = cached_by_id[segment_id]
            if (table, name) not in cached.arrays:
                array = self._decode_column(name, data, strings_json)
                if cached.arrays.setdefault((table, name), array) is array:
                    cached.byte_count += array.nbytes + _BYTES_PER_ENTRY

    def _decode_column(self, column: str, data: bytes | memoryview, strings_json: str) -> Array:
        array = decode_integers(bytes(data))
        if strings_json:
            array = self.get_dictionary(column).encode(orjson.loads(strings_json)).take(array)
        array.setflags(write=False)
        return array


_cache = ColumnCache()


def get_cache() -> ColumnCache:
    """Return the cache for one query to use throughout. A full one is replaced, since its codes cannot be freed."""
    global _cache
    if _cache.estimate_bytes() > MAX_CACHE_BYTES:
        _cache = ColumnCache()
    return _cache


def _query_stored_keys(segment_ids: Collection[int]) -> dict[str, CachedSegment]:
    """Return an entry without arrays for each segment, by its version."""
    segments: dict[str, CachedSegment] = {}
    rows = Segment.objects.filter(id__in=segment_ids).values_list("id", "version", "columns__table", "columns__name")
    for segment_id, version, table, name in rows:
        if version not in segments:
            segments[version] = CachedSegment(segment_id)
        segments[version].byte_count += _BYTES_PER_ENTRY
        if name is not None:  # the outer join gives an empty segment one row
            segments[version].stored_keys.add((table, name))
    _check_loaded(segment_ids, [segment.id for segment in segments.values()])
    return segments


def _check_loaded(requested_ids: Collection[int], loaded_ids: Collection[int]) -> None:
    if deleted_ids := set(requested_ids).difference(loaded_ids):
        raise SegmentDeletedError(f"Segment {min(deleted_ids)} was deleted while it was being read.")
