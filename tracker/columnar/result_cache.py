"""A cache of the arrays that queries computed from immutable data, such as segments."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence

from tracker.columnar.arrays import Array

MAX_RESULT_BYTES = 48 * 2**20
MAX_RESULT_COUNT = 256


class ResultCache:
    """Evicts the least recently used results. Threads may share it, so it makes a result's arrays read-only."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._results: OrderedDict[Hashable, Sequence[Array]] = OrderedDict()
        self._byte_count = 0

    def get_result(self, key: Hashable) -> Sequence[Array] | None:
        with self._lock:
            if key in self._results:
                self._results.move_to_end(key)
            return self._results.get(key)

    def add_result(self, key: Hashable, arrays: Sequence[Array]) -> None:
        """Store `arrays`, unless they alone exceed `MAX_RESULT_BYTES`."""
        for array in arrays:
            array.setflags(write=False)
        byte_count = _count_bytes(arrays)
        with self._lock:
            if byte_count > MAX_RESULT_BYTES or key in self._results:
                return
            self._results[key] = arrays
            self._byte_count += byte_count
            while self._byte_count > MAX_RESULT_BYTES or len(self._results) > MAX_RESULT_COUNT:
                _, evicted_arrays = self._results.popitem(last=False)
                self._byte_count -= _count_bytes(evicted_arrays)


def _count_bytes(arrays: Sequence[Array]) -> int:
    return sum(array.nbytes for array in arrays)
