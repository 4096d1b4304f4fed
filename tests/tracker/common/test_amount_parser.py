import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtab.core.money import to_nanos
from tracker.common import amount_parser


@pytest.mark.parametrize(
    "raw_amount",
    ["2M", "2 m", "2,000,000", "2.000.000", "2\u202f000\u202f000", "2_000_000", " 2000k tokens", "2e6", 2e6],
)
def test_token_amount_formats_are_parsed(raw_amount):
    assert amount_parser.parse_amount(raw_amount, "tokens") == 2_000_000


@pytest.mark.parametrize(
    ("raw_amount", "usd"),
    [
        ("$0.50", "0.5"),
        (".5", "0.5"),
        ("0,50 $", "0.5"),
        ("0,500", "0.5"),
        (0.1, "0.1"),
        (1e-7, "0.0000001"),
        ("1.250", "1.25"),
        ("$1,250", "1250"),
        ("US$ 1,234.56", "1234.56"),
        ("1.234,56 USD", "1234.56"),
        ("$1.5k", "1500"),
    ],
)
def test_dollar_amount_formats_are_parsed(raw_amount, usd):
    assert amount_parser.parse_amount(raw_amount, "usd") == to_nanos(usd)


@pytest.mark.parametrize(
    ("raw_amount", "unit", "message"),
    [
        ("2.000", "tokens", "ambiguous"),
        ("1,00,0", "usd", "ambiguous"),
        ("1.5", "tokens", "whole number"),
        ("$5", "tokens", "in dollars"),
        ("5 tokens", "usd", "in tokens"),
        ("€5", "usd", "US dollars"),
        ("-5", "usd", "above zero"),
        (0, "tokens", "above zero"),
        ("1e-12", "usd", "at least"),
        ("1e30", "usd", "at most"),
        (10**400, "tokens", "too large"),
        (float("nan"), "usd", "not an amount"),
        (True, "usd", "a number or a string"),
        (" ", "usd", "Enter an amount"),
    ],
)
def test_invalid_amount_is_rejected_with_its_reason(raw_amount, unit, message):
    with pytest.raises(ValueError, match=message):
        amount_parser.parse_amount(raw_amount, unit)


@given(st.integers(1, 10**15), st.sampled_from(["usd", "tokens"]))
def test_serialized_amount_parses_to_the_same_value(amount, unit):
    assert amount_parser.parse_amount(amount_parser.serialize_amount(amount, unit), unit) == amount
