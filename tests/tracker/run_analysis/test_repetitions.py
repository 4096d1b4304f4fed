from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracker.run_analysis.repetitions import find_repetitions


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("", []),
        ("aaa", []),
        ("aaaaaaaa", [(0, 8, 1)]),
        ("xababababay", [(1, 9, 2)]),
        ("aaaab" * 4, [(0, 20, 5)]),
        ("aaaaababababab", [(0, 4, 1), (4, 14, 2)]),
        ("abcdefghi" * 4, []),
    ],
)
def test_repetitions_are_whole_cycles(keys, expected):
    assert find_repetitions(keys, min_count=4) == expected


@given(st.lists(st.tuples(st.text("abc", min_size=1, max_size=3), st.integers(1, 6)), max_size=6))
def test_repetitions_are_disjoint_and_repeat_their_cycle(parts):
    keys = "".join(cycle * count for cycle, count in parts)
    repetitions = find_repetitions(keys, min_count=3)
    assert all(first.end <= second.start for first, second in pairwise(repetitions))
    assert repetitions or all(count < 3 for _, count in parts)
    for start, end, cycle_length in repetitions:
        assert keys[start:end] == keys[start : start + cycle_length] * max(3, (end - start) // cycle_length)
