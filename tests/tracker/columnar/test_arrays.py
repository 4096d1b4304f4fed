"""Array functions, compared with plain Python."""

import random

import numpy as np
import pytest

from tracker.columnar.arrays import decode_integers, encode_integers, find_groups, sort_first


@pytest.mark.parametrize("bits", [7, 15, 31, 63])
def test_integers_at_the_limits_of_each_type_are_decoded_unchanged(bits):
    for values in ([], [2**bits - 1, 0], [-(2**bits)], [min(2**bits, 2**63 - 1), -1]):
        assert decode_integers(encode_integers(np.array(values, np.int64))).tolist() == values


@pytest.mark.parametrize("value_count", [1, 3, 100, 2**31])
def test_grouping_and_sorting_match_plain_python(value_count):
    rng = random.Random(value_count)
    values = [rng.randrange(value_count) for _ in range(5)]
    rows = [tuple(rng.choices(values, k=3)) for _ in range(200)]
    keys = list(np.array(rows).T)

    numbers, group_rows = find_groups(keys, len(rows))
    assert [rows[index] for index in group_rows] == sorted(set(rows))
    assert [rows[index] for index in group_rows[numbers]] == rows
    for count in (1, 50, 199, 200, 201):
        first_rows = [rows[index] for index in sort_first(keys, count)]
        assert len(first_rows) >= min(count, len(rows))
        assert first_rows == sorted(row for row in rows if row <= first_rows[-1])
