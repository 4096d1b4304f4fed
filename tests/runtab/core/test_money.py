import pytest

from runtab.core.money import format_usd, to_nanos, to_usd


@pytest.mark.parametrize(
    ("exact", "formatted"),
    [
        ("0", "$0.00"),
        ("0.000000005", "$0.000000005"),
        ("0.0035", "$0.0035"),
        ("0.5", "$0.50"),
        ("-1234.565", "-$1,234.57"),
    ],
)
def test_amount_round_trips_exactly_and_is_never_formatted_as_a_false_zero(exact, formatted):
    assert to_usd(to_nanos(exact)) == exact
    assert format_usd(to_nanos(exact)) == formatted
