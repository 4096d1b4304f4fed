"""Validates the arguments of the public API. An invalid one raises TypeError or ValueError at once."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal

from runtab.core.money import MAX_AMOUNT_USD
from runtab.core.redaction import convert_to_text

MAX_QUOTED_LENGTH = 40


def validate_name(value: object) -> str:
    """Return `value` as an agent name, without surrounding whitespace."""
    if not isinstance(value, str):
        raise TypeError(f"An agent's name must be a string, not {type(value).__name__}.")
    name = convert_to_text(value).strip()
    if not name:
        raise ValueError("An agent's name must not be empty.")
    return name


def normalize_label(value: object) -> str | None:
    """Convert a user id, conversation id or tag, which is often a number or a UUID, to text. Blank becomes None."""
    return None if value is None else convert_to_text(value).strip() or None


def normalize_tags(tags: Iterable[object] | None) -> list[str]:
    """Convert one tag, an iterable of tags or a mapping to a list. A mapping's items become `key:value`."""
    if isinstance(tags, Mapping):
        tags = [f"{convert_to_text(key)}:{convert_to_text(value)}" for key, value in tags.items() if value is not None]
    elif tags is None or isinstance(tags, str):
        tags = [tags]
    elif not isinstance(tags, Iterable):
        raise TypeError(f"tags must be a list of strings, not {type(tags).__name__}.")
    return [label for tag in tags if (label := normalize_label(tag))]


def parse_checkpoint_name(value: object) -> str | None:
    """Convert a string, an integer or a UUID to a checkpoint's name. None means no checkpoint."""
    if value is None:
        return None
    if type(value) is not int and not isinstance(value, str) and type(value).__name__ != "UUID":
        raise TypeError(f"checkpoint must be a string, an integer or a UUID, not {type(value).__name__}.")
    if name := normalize_label(value):
        return name
    raise ValueError("checkpoint must not be empty. For no checkpoint, pass None.")


def parse_usd(parameter: str, value: object) -> Decimal | None:
    """Parse a dollar amount. `parameter` names it in the error message."""
    if value is None:
        return None
    with suppress(ArithmeticError):
        amount = Decimal(convert_to_text(value).strip().removeprefix("$"))
        if 0 <= amount <= MAX_AMOUNT_USD:
            return amount
    raise ValueError(
        f"{parameter} must be a number of dollars from 0 to {MAX_AMOUNT_USD:,}, not {_quote_value(value)}."
    )


def parse_count(parameter: str, value: object, minimum: int = 0) -> int | None:
    """Parse an integer that is at least `minimum`. `parameter` names it in the error message."""
    if value is None:
        return None
    with suppress(ArithmeticError):
        count = Decimal(convert_to_text(value))
        if minimum <= count < 2**63 and count == int(count):
            return int(count)
    raise ValueError(f"{parameter} must be a whole number, {minimum} or more, not {_quote_value(value)}.")


def _quote_value(value: object) -> str:
    return repr(value[:MAX_QUOTED_LENGTH]) if isinstance(value, str) else convert_to_text(value)[:MAX_QUOTED_LENGTH]
