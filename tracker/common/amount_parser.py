"""Parses dollar and token amounts from user input, such as `2M`, `2,000,000`, `$0.50` and `500k`.

Invalid input raises ValueError, with a message that is shown to the user.
"""

import re
import unicodedata
from decimal import Decimal

from runtab.core.money import MAX_AMOUNT_USD, NANOS_PER_USD, to_usd

MAX_TOKENS = 10**15
MAX_LENGTH = 60

_SCALE_EXPONENTS = {"": 0, "k": 3, "thousand": 3, "m": 6, "million": 6, "b": 9, "billion": 9}
_AMOUNT = re.compile(
    r"(?P<prefix>(?:us)?\$|usd)? ?(?P<number>[0-9.,][0-9.,_' ]*?)(?:e(?P<exponent>[+-]?[0-9]{1,2}))?"
    rf" ?(?P<scale>{'|'.join(_SCALE_EXPONENTS)}) ?(?P<suffix>\$|usd|dollars?|tokens?)?"
)
# Groups of three digits with one thousands separator, and a different separator before any fraction.
_GROUPED_NUMBER = re.compile(
    r"(?P<whole>[1-9]\d{0,2}(?P<separator>[.,_' ])\d{3}(?:(?P=separator)\d{3})*)"
    r"(?:(?!(?P=separator))[.,](?P<fraction>\d+))?"
)
_UNGROUPED_NUMBER = re.compile(r"(?=.*\d)(?P<whole>\d*)(?:[.,](?P<fraction>\d*))?")
# In `2.000`, the point could be a decimal separator or a thousands separator.
_AMBIGUOUS_POINT = re.compile(r"[1-9]\d{0,2}\.\d{3}")


def parse_amount(value: object, unit: str, *, allow_zero: bool = False) -> int:
    """Parse a positive amount: to nano-dollars if `unit` is `usd`, and otherwise to tokens."""
    text = _normalize_text(value)
    match = _AMOUNT.fullmatch(text)
    if not match:
        example = "5 or $0.50" if unit == "usd" else "500k or 2,000,000"
        raise ValueError(f"{text!r} is not an amount in {'US dollars' if unit == 'usd' else unit}, such as {example}.")

    stated_units = {"tokens" if word.startswith("token") else "usd" for word in match.group("prefix", "suffix") if word}
    if stated_units - {unit}:
        raise ValueError(f"{text!r} is in {'tokens' if unit == 'usd' else 'dollars'}, and this limit is not.")

    number = match["number"].strip()
    exponent = _SCALE_EXPONENTS[match["scale"]] + int(match["exponent"] or 0)
    if unit == "tokens" and not exponent and _AMBIGUOUS_POINT.fullmatch(number):
        digits = number.replace(".", "")
        raise ValueError(f"{text!r} is ambiguous: the point may mark thousands or a fraction. Write {digits}.")

    amount = _parse_number(number).scaleb(exponent)
    if amount:
        return _to_nanos(amount) if unit == "usd" else _to_tokens(amount)
    if allow_zero:
        return 0
    raise ValueError(f"The amount must be above zero, got {text!r}.")


def serialize_amount(amount: int, unit: str) -> str | int:
    """Return the JSON value of an amount: a decimal string for dollars, an integer for tokens."""
    return to_usd(amount) if unit == "usd" else amount


def _normalize_text(value: object) -> str:
    """Return `value` as lowercase text with single spaces. Reject it if it is empty, negative or too long."""
    if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal):
        raise ValueError(f"An amount must be a number or a string, got {type(value).__name__}.")
    # The integer check comes first because `str` raises on an integer with thousands of digits.
    if isinstance(value, int) and value > MAX_TOKENS:
        raise ValueError(f"The amount is too large: it must be at most {MAX_TOKENS:,}.")
    text = str(value)
    if len(text) > MAX_LENGTH:
        raise ValueError(f"The amount is too large: it must have at most {MAX_LENGTH} characters, got {len(text)}.")
    # Spreadsheets group digits with no-break spaces or curly apostrophes.
    text = " ".join(unicodedata.normalize("NFKC", text).replace("\u2019", "'").lower().split())
    if not text:
        raise ValueError("Enter an amount.")
    if text.lstrip("$ ").startswith("-"):
        raise ValueError(f"The amount must be above zero, got {text!r}.")
    return text


def _parse_number(text: str) -> Decimal:
    grouped_match = None if _AMBIGUOUS_POINT.fullmatch(text) else _GROUPED_NUMBER.fullmatch(text)
    match = grouped_match or _UNGROUPED_NUMBER.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is ambiguous: its digits are not in groups of three. Write it with no separators.")
    whole_digits = re.sub(r"\D", "", match["whole"])
    return Decimal(f"0{whole_digits}.{match['fraction'] or 0}")


def _to_nanos(usd: Decimal) -> int:
    if usd > MAX_AMOUNT_USD:
        raise ValueError(f"The amount must be at most ${MAX_AMOUNT_USD:,}, got ${usd:,f}.")
    nanos = round(usd * NANOS_PER_USD)
    if not nanos:
        raise ValueError(f"The amount must be at least ${to_usd(1)}, got ${usd:f}.")
    return nanos


def _to_tokens(count: Decimal) -> int:
    if count > MAX_TOKENS:
        raise ValueError(f"The amount must be at most {MAX_TOKENS:,} tokens, got {count:,f}.")
    if count != int(count):
        raise ValueError(f"{count:f} is not a whole number of tokens.")
    return int(count)
