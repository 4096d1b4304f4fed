import pytest

from runtab.core.pricing.usage import normalize_usage_totals


@pytest.mark.parametrize(
    ("usage", "total_key", "expected_total"),
    [
        ({"output_tokens": 100, "output_reasoning_tokens": 110}, "output_tokens", 210),
        ({"output_tokens": 200, "output_reasoning_tokens": 150}, "output_tokens", 200),
        ({"input_tokens": 50, "cache_read_tokens": 900, "cache_write_tokens": 50}, "input_tokens", 1000),
        ({"input_tokens": 50, "cache_write_1h_tokens": 900}, "input_tokens", 950),
    ],
)
def test_child_counts_are_added_only_to_a_total_that_omits_them(usage, total_key, expected_total):
    assert normalize_usage_totals(usage)[total_key] == expected_total
