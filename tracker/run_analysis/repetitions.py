"""Finds the ranges of a sequence that repeat one short cycle."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import cache
from itertools import count
from operator import eq
from typing import NamedTuple

MAX_CYCLE_LENGTH = 8
MAX_PRECHECKED_LENGTH = 256  # up to this length, each key's code is one byte


class Repetition(NamedTuple):
    """A range of whole cycles."""

    start: int
    end: int  # exclusive
    cycle_length: int


def find_repetitions(keys: Iterable[Hashable], min_count: int) -> list[Repetition]:
    """Return disjoint ranges that repeat a cycle of `keys` at least `min_count` times, in order.

    Where ranges overlap, the longer one is kept whole, with its shortest cycle.
    """
    codes_by_key: defaultdict[Hashable, int] = defaultdict(count().__next__)
    codes = list(map(codes_by_key.__getitem__, keys))
    if len(codes) <= MAX_PRECHECKED_LENGTH and not _compile_precheck(min_count).search(bytes(codes)):
        return []
    candidates = []
    for cycle_length in range(1, min(MAX_CYCLE_LENGTH, len(codes) // min_count) + 1):
        # A byte is 1 where a key equals the one a cycle later, so a repetition is a run of such bytes.
        matches = bytes(map(eq, codes, codes[cycle_length:], strict=False))
        for match in re.finditer(b"\x01{%d,}" % (cycle_length * (min_count - 1)), matches):
            candidates.append(Repetition(match.start(), match.end() + cycle_length, cycle_length))
    candidates.sort(key=lambda candidate: (candidate.start - candidate.end, candidate.cycle_length))

    is_taken = bytearray(len(codes))
    repetitions = []
    for start, end, cycle_length in candidates:
        start = is_taken.find(0, start, end)
        if start < 0:
            continue
        if (taken_index := is_taken.find(1, start, end)) >= 0:
            end = taken_index
        end -= (end - start) % cycle_length
        if end - start >= min_count * cycle_length:
            is_taken[start:end] = b"\x01" * (end - start)
            repetitions.append(Repetition(start, end, cycle_length))
    return sorted(repetitions)


@cache
def _compile_precheck(min_count: int) -> re.Pattern[bytes]:
    """Return a pattern that finds whether there is any repetition, which most short sequences lack."""
    return re.compile(rb"(.{1,%d})\1{%d}" % (MAX_CYCLE_LENGTH, min_count - 1), re.DOTALL)
