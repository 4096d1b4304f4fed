"""Dictionary encoding, by which a text column becomes an array of integers."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection
from itertools import count, repeat
from operator import contains

from tracker.columnar.arrays import Array, narrow_integers, np, take_in_batches


class Dictionary:
    """Gives each distinct string a code that never changes. The code of "" is 0. Threads may share a dictionary."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._codes: defaultdict[str, int] = defaultdict(count(1).__next__, {"": 0})
        self._strings = [""]

    def __len__(self) -> int:
        return len(self._codes)

    def encode(self, strings: Collection[str]) -> Array:
        with self._lock:
            return narrow_integers(np.fromiter(map(self._codes.__getitem__, strings), np.int32, len(strings)))

    def decode(self, codes: Array) -> list[str]:
        return list(map(self.list_strings().__getitem__, codes.tolist()))

    def list_strings(self) -> list[str]:
        """Return every string, at the index of its code."""
        with self._lock:
            if len(self._strings) < len(self._codes):
                self._strings = list(self._codes)
            return self._strings

    def match_any(self, codes: Array, strings: Collection[str]) -> Array:
        """Return whether each of `codes` stands for one of `strings`."""
        matching_codes = [code for code in map(self._codes.get, strings) if code is not None]
        if len(matching_codes) == 1:
            return np.equal(codes, narrow_integers(np.array(matching_codes)))
        is_match = np.zeros(len(self), bool)
        is_match[matching_codes] = True
        return take_in_batches(is_match, codes)

    def match_predicate(self, codes: Array, predicate: Callable[[str], bool]) -> Array:
        """Return whether the string of each of `codes` satisfies `predicate`."""
        strings = self.list_strings()
        return take_in_batches(np.fromiter(map(predicate, strings), bool, len(strings)), codes)

    def match_substring(self, codes: Array, text: str, prefix: str = "") -> Array:
        """Return whether the string of each of `codes`, after `prefix`, contains `text` in any letter case."""
        are_codes_few = len(codes) < len(self) // 2
        strings = self.decode(codes) if are_codes_few else self.list_strings()
        upper_strings = map(str.upper, map(prefix.__add__, strings) if prefix else strings)
        is_match = np.fromiter(map(contains, upper_strings, repeat(text.upper())), bool, len(strings))
        return is_match if are_codes_few else take_in_batches(is_match, codes)
