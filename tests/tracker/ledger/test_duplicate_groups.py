"""Many overlapping equal calls are paired with a number of comparisons that is linear in the number of calls."""

import random
from collections import Counter
from unittest.mock import Mock

import pytest

from tests.support.steps import make_model_step
from tracker.common.timestamps import now_us
from tracker.ledger import call_matching
from tracker.ledger.duplicate_groups import MAX_CANDIDATES, group_duplicates
from tracker.ledger.preprocessing import parse_step

CALL_COUNT = 300


def make_rows(source, get_fields, max_offset_us):
    rng = random.Random(source)
    rows = []
    for index in range(CALL_COUNT):
        step = make_model_step(start_us=10**15 + rng.randint(0, max_offset_us), **get_fields(index))
        row = parse_step(step, source, now_us()).row
        row.run_id = int(step["trace_id"], 16)
        call_matching.set_lookup_keys(row, conversation=None)
        rows.append(row)
    return rows


def get_no_fields(_index):
    return {}


def get_unique_id(index):
    return {"call": {"response_id": f"r{index}"}}


def get_constant_id(index):
    return {"call": {"response_id": "r"}, "input_tokens": index}


def get_unique_user(index):
    return {"user": f"u{index}"}


@pytest.mark.parametrize("max_offset_us", [0, 500_000])
@pytest.mark.parametrize(
    ("field_getters", "expected_counts_by_size"),
    [
        ([get_unique_id, get_no_fields], {2: CALL_COUNT}),
        ([get_constant_id, get_constant_id], {2: CALL_COUNT}),
        ([get_unique_user, get_unique_user], {2: CALL_COUNT}),
        ([get_unique_user, get_no_fields], {2: CALL_COUNT}),
        ([get_unique_id, get_no_fields, get_unique_id], {3: CALL_COUNT}),
        ([lambda _: {"service": "a"}, lambda _: {"service": "b"}], {1: 2 * CALL_COUNT}),
    ],
)
def test_overlapping_calls_are_grouped_in_linear_comparisons(
    monkeypatch, field_getters, expected_counts_by_size, max_offset_us
):
    compare_calls = Mock(wraps=call_matching.may_be_duplicates)
    monkeypatch.setattr(call_matching, "may_be_duplicates", compare_calls)
    rows = [
        row for index, getter in enumerate(field_getters) for row in make_rows(f"source{index}", getter, max_offset_us)
    ]
    assert Counter(map(len, group_duplicates(rows))) == expected_counts_by_size
    assert compare_calls.call_count < 3 * MAX_CANDIDATES * len(rows)
