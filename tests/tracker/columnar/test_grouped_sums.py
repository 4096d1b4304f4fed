import random
from collections import Counter

import numpy as np
import pytest

from tracker.columnar import grouped_sums
from tracker.columnar.arrays import narrow_integers
from tracker.columnar.grouped_sums import Rows, sum_by_keys


@pytest.mark.parametrize("row_counts", [(0,), (1,), (300, 0, 200)])
@pytest.mark.parametrize(
    "key_choices",
    [
        [],
        [[7], [-128, -127, -125], [126, 127]],
        [[2**31 - 2, 2**31 - 1], [0, 1000]],
        [[-(2**31), 2**31 - 1], [0, 2**20], [-(2**20), 5]],
    ],
)
def test_sums_equal_a_recount_for_any_range_of_keys(monkeypatch, row_counts, key_choices):
    monkeypatch.setattr(grouped_sums, "BATCH_SIZE", 64)
    rng = random.Random(3)
    expected = {"cost": Counter(), "calls": Counter()}
    parts = []
    for row_count, name in zip(row_counts, ("cost", "cost", "calls"), strict=False):
        keys = [rng.choices(choices, k=row_count) for choices in key_choices]
        amounts = rng.choices([1, 127] if name == "calls" else [-5, 2**53 + 1], k=row_count)
        for *key, amount in zip(*keys, amounts, strict=True):
            expected[name][tuple(key)] += amount
        *key_arrays, amount_array = (narrow_integers(np.array(values, np.int64)) for values in (*keys, amounts))
        parts.append(Rows(row_count, key_arrays, {name: amount_array}))

    sums = sum_by_keys(parts)
    expected_keys = sorted({*expected["cost"], *expected["calls"]})
    assert [tuple(int(key[index]) for key in sums.keys) for index in range(sums.row_count)] == expected_keys
    assert {name: values.tolist() for name, values in sums.amounts.items()} == {
        name: [counts[key] for key in expected_keys] for name, counts in expected.items() if counts
    }
