import pytest
from pydantic import ValidationError

from runtab.core.money import to_nanos
from tracker.dashboard.formatting import choose_decimal_places, format_dollars
from tracker.dashboard.validation_messages import describe_validation_error
from tracker.runs.filters import RunSearchParams


@pytest.mark.parametrize(
    ("amounts_usd", "expected"),
    [
        (["6.05", "0.7667", "-1.5", "0"], ["$6.05", "$0.77", "\N{MINUS SIGN}$1.50", "$0.00"]),
        (["296", "0.0035", "0.00001"], ["$296.0000", "$0.0035", "<$0.0001"]),
        (["0.0035", "0.000012"], ["$0.003500", "$0.000012"]),
        (["1200", "0.002"], ["$1,200.00", "<$0.01"]),
        (["0.05", "2"], ["$0.05", "$2.00"]),
        (["0.000000001"], ["$0.000000001"]),
    ],
)
def test_column_has_one_number_of_decimal_places(amounts_usd, expected):
    amounts_nanos = list(map(to_nanos, amounts_usd))
    decimal_places = choose_decimal_places(amounts_nanos)
    assert [format_dollars(nanos, decimal_places) for nanos in amounts_nanos] == expected


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"order": "up"}, "“order” must be one of desc or asc, not “up”."),
        ({"looping": "maybe"}, "“looping” must be yes or no, not “maybe”."),
        ({"limit": "0"}, "“limit” must be at least 1, not “0”."),
        ({"limit": "ten"}, "“limit” must be a whole number, not “ten”."),
        ({"since": "soon"}, "“since” must be a date or a time, such as 2026-06-01 or 2026-06-01T09:30, not “soon”."),
        ({"since": "9999-01-01"}, "“since” is not valid: the year must be between 2 and 9998, got 9999."),
    ],
)
def test_validation_error_is_described_in_plain_language(params, expected):
    with pytest.raises(ValidationError) as error:
        RunSearchParams.model_validate(params)
    assert describe_validation_error(error.value) == expected
