"""Parses the dates and numbers of a CSV column, in the formats that spreadsheets save.

Each builder infers one format from the whole column. A cell that stays ambiguous raises ValueError.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable
from datetime import UTC, date, datetime, timedelta, tzinfo
from decimal import Decimal

from dateutil import parser

MAX_CELL_LENGTH = 100

_SPREADSHEET_EPOCH = date(1899, 12, 30)
_NUMERIC_DATE = re.compile(r"(\d{1,2})([/.-])(\d{1,2})\2(\d{4}|\d{2})\b")
_NUMBER_DECORATION = re.compile(r"usd|us\$|[$\s'\u2019]")
_THOUSANDS = r"[1-9]\d{{0,2}}(?:\{0}\d{{3}})+"
_NUMBER_BY_DECIMAL_MARK = {
    mark: re.compile(rf"[+-]?(?=\D?\d)(?:{_THOUSANDS.format(separator)}|\d*)(?:\{mark}\d*)?(?:e[+-]?\d{{1,4}})?")
    for mark, separator in (".,", ",.")
}


def build_day_parser(cells: Iterable[str], zone: tzinfo) -> Callable[[str], date]:
    """Return a parser for the dates in `cells`. A time with a UTC offset gives its day in `zone`."""
    matches = [match for cell in cells if (match := _NUMERIC_DATE.match(cell))]
    is_day_first = any(int(match[1]) > 12 or match[2] == "." for match in matches)
    is_order_known = is_day_first or any(int(match[3]) > 12 for match in matches)

    def parse_day(cell: str) -> date:
        if re.fullmatch(r"\d{10}", cell):
            return datetime.fromtimestamp(int(cell), zone).date()
        if re.fullmatch(r"\d{5}([.,]\d*)?", cell):
            return _SPREADSHEET_EPOCH + timedelta(days=int(cell[:5]))
        match = _NUMERIC_DATE.match(cell)
        if match and not is_order_known and int(match[1]) != int(match[3]):
            raise ValueError(f"{cell!r} may have the day or the month first. Write dates as YYYY-MM-DD")
        # Two different defaults reveal a missing year, month or day, which dateutil would fill in silently.
        timestamp: datetime
        try:
            timestamp, other = (
                parser.parse(cell[:MAX_CELL_LENGTH], default=default, dayfirst=bool(match and is_day_first))
                for default in (datetime(2000, 1, 1, tzinfo=zone), datetime(2004, 3, 2, tzinfo=zone))
            )
            if timestamp == other and timestamp.astimezone(UTC).year >= 2000:
                return timestamp.astimezone(zone).date()
        except ValueError, OverflowError:
            pass
        raise ValueError(f"{cell[:40]!r} is not a date. Write dates as YYYY-MM-DD")

    return parse_day


def build_number_parser(cells: Iterable[str], default_mark: str | None) -> Callable[[str], Decimal]:
    """Return a parser for the numbers in `cells`. `default_mark` is the decimal mark if no cell determines it."""
    certain_marks = {next(iter(values)) for cell in set(cells) if len(values := _parse_with_each_mark(cell)) == 1}
    column_mark = certain_marks.pop() if len(certain_marks) == 1 else None if certain_marks else default_mark

    def parse_number(cell: str) -> Decimal:
        value_by_mark = _parse_with_each_mark(cell)
        if not value_by_mark:
            raise ValueError(f"{cell[:40]!r} is not a number")
        if len(set(value_by_mark.values())) == 1:
            return next(iter(value_by_mark.values()))
        if column_mark is None:
            raise ValueError(
                f"{cell!r} may have a decimal or a thousands separator. Write it with a decimal point only"
            )
        return value_by_mark[column_mark]

    return parse_number


def _parse_with_each_mark(cell: str) -> dict[str, Decimal]:
    """Return the value of `cell` under each decimal mark for which it is a valid number."""
    text = _NUMBER_DECORATION.sub("", unicodedata.normalize("NFKC", cell).lower()).replace("\u2212", "-")
    if text.startswith("(") and text.endswith(")"):  # accounting format
        text = f"-{text[1:-1]}"
    if text in ("", "-"):
        text = "0"
    return {
        mark: Decimal(text.replace("," if mark == "." else ".", "").replace(",", "."))
        for mark, pattern in _NUMBER_BY_DECIMAL_MARK.items()
        if len(text) <= MAX_CELL_LENGTH and text.isascii() and pattern.fullmatch(text)
    }
