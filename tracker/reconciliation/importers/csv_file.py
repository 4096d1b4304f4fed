"""Reads a CSV file of costs or token counts, as a provider's console exports it or a spreadsheet saves it."""

import csv
import re
from collections.abc import Callable, Iterator
from datetime import date, timedelta, tzinfo
from functools import cache
from io import StringIO
from itertools import islice
from typing import Any, NamedTuple

from tracker.reconciliation.importers.cell_formats import build_day_parser, build_number_parser
from tracker.reconciliation.statement import Statement, StatementError, add_service_tier, split_line_item

MAX_FILE_BYTES = 16 * 2**20
MAX_PREAMBLE_ROWS = 20
MAX_DAYS = 800
MAX_TOKEN_COUNT = 10**15

# The accepted header names of each field, in order of preference.
_HEADERS_BY_FIELD = {
    "day": ("usage_date_utc", "start_time_iso", "start_time", "usage_date", "date", "day"),
    "cost": ("cost_usd", "amount_value", "amount_usd", "cost", "amount", "total_cost", "spend"),
    "currency": ("amount_currency", "currency"),
    "model": ("model", "model_version", "model_name"),
    "line_item": ("line_item",),
    "token_type": ("token_type",),
    "service_tier": ("service_tier", "usage_type"),
    "quantity": ("quantity",),
    "quantity_unit": ("quantity_unit",),
}
# The token columns of Anthropic's usage export. Each name is also the label of its token type.
_TOKEN_HEADER = re.compile(r"usage_(input|output)_tokens\w*")
_TOTAL_LABEL = re.compile(r"(grand |sub-?)?totals?:?|sum", re.IGNORECASE)


class _Row(NamedTuple):
    line_number: int
    cells: dict[str, str]  # by field, or by token header


class _Table(NamedTuple):
    delimiter: str
    header_by_field: dict[str, str]
    rows: list[_Row]


def parse_statement(data: bytes, zone: tzinfo) -> Statement:
    """Return the statement in a CSV file. It covers every day from the file's first to its last."""
    if len(data) > MAX_FILE_BYTES:
        raise StatementError(f"The file is over {MAX_FILE_BYTES // 2**20} MiB. Export a shorter period.")
    table = _read_table(data.decode("utf-8-sig", "replace"))
    if not table.rows:
        raise StatementError("The file has no rows below its header.")
    token_fields = [field for field in table.header_by_field if _TOKEN_HEADER.fullmatch(field)]
    # A semicolon delimiter suggests a decimal comma, but does not prove it.
    default_mark = None if table.delimiter == ";" else "."
    parsers: dict[str, Callable[[str], Any]] = {
        field: cache(build_number_parser((row.cells.get(field, "") for row in table.rows), default_mark))
        for field in ("cost", "quantity", *token_fields)
    }
    parsers["day"] = cache(build_day_parser((row.cells["day"] for row in table.rows), zone))

    def parse_cell(row: _Row, field: str) -> Any:
        try:
            value = parsers[field](row.cells.get(field, ""))
            if field not in ("day", "cost") and not 0 <= value <= MAX_TOKEN_COUNT:
                raise ValueError(f"a count must be from 0 to {MAX_TOKEN_COUNT:,}, got {value:.3g}")
        except ValueError as error:
            raise StatementError(f"Column {table.header_by_field[field]!r}: {error}.") from None
        return value

    statement = Statement()
    days: set[date] = set()
    for row in table.rows:
        try:
            days.add(day := parse_cell(row, "day"))
            model, label = split_line_item(row.cells.get("line_item", ""))
            model = row.cells.get("model", "").strip("-") or model
            model = add_service_tier(model, row.cells.get("line_item", "") + row.cells.get("service_tier", ""))
            label = row.cells.get("token_type") or label
            if "cost" in row.cells:
                statement.add_cost(day, model, label, parse_cell(row, "cost"), row.cells.get("currency") or "usd")
            if row.cells.get("quantity"):
                statement.add_quantity(
                    day, model, label, parse_cell(row, "quantity"), row.cells.get("quantity_unit", "")
                )
            for field in token_fields:
                statement.add_tokens(day, model, field, round(parse_cell(row, field)))
        except StatementError as error:
            raise StatementError(f"Line {row.line_number}: {error}") from None
    _cover_days(statement, min(days), max(days))
    return statement


def _read_table(text: str) -> _Table:
    """Find the header, under any common delimiter and below any title rows, and return the rows after it."""
    for delimiter in ",;\t|":
        reader = csv.reader(StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            for header in islice(filter(any, reader), MAX_PREAMBLE_ROWS):
                if index_by_field := _match_header(header):
                    rows = list(_iter_rows(reader, header, index_by_field))
                    return _Table(delimiter, {field: header[index] for field, index in index_by_field.items()}, rows)
        except csv.Error as error:
            raise StatementError(f"Line {reader.line_num}: {error}.") from None
    raise StatementError(
        "The file has no header with a date column and a cost column, such as `date,model,cost_usd`. "
        "It must be saved as CSV UTF-8."
    )


def _match_header(header: list[str]) -> dict[str, int] | None:
    """Return the column index of each known field, or None if `header` lacks the required ones."""
    names = [re.sub(r"[\W_]+", "_", cell.lower()).strip("_") for cell in header]
    index_by_field = {name: index for index, name in enumerate(names) if _TOKEN_HEADER.fullmatch(name)}
    has_token_columns = bool(index_by_field)
    for field, accepted_names in _HEADERS_BY_FIELD.items():
        if name := next((name for name in accepted_names if name in names), None):
            index_by_field[field] = names.index(name)
    if "day" not in index_by_field or not (has_token_columns or "cost" in index_by_field):
        return None
    for index in index_by_field.values():
        if names.count(names[index]) > 1:
            raise StatementError(f"The header has the column {header[index]!r} twice.")
    return index_by_field


def _iter_rows(reader: Any, header: list[str], index_by_field: dict[str, int]) -> Iterator[_Row]:
    """Yield the data rows, without blank rows, repeated headers, totals and notes."""
    for raw_cells in reader:
        cells = [cell.strip() for cell in raw_cells]
        if any(cells[len(header) :]):
            raise StatementError(f"Line {reader.line_num} has {len(cells)} cells, and the header has {len(header)}.")
        cells += [""] * (len(header) - len(cells))
        cell_by_field = {field: cells[index] for field, index in index_by_field.items()}
        has_values = any(cell for field, cell in cell_by_field.items() if field != "day")
        has_date = cell_by_field["day"][:1].isdigit()
        label_cells = [cell_by_field.get(field, "") for field in ("model", "line_item")] if has_date else cells
        is_total = any(map(_TOTAL_LABEL.fullmatch, label_cells))
        if (has_date or has_values) and not is_total and raw_cells != header:
            yield _Row(reader.line_num, cell_by_field)


def _cover_days(statement: Statement, first_day: date, last_day: date) -> None:
    day_count = (last_day - first_day).days + 1
    if day_count > MAX_DAYS:
        raise StatementError(f"A file may cover at most {MAX_DAYS} days, and this one has {first_day} to {last_day}.")
    for amounts_by_day in (statement.costs, statement.tokens):
        for offset in range(day_count if amounts_by_day else 0):
            amounts_by_day.setdefault(first_day + timedelta(days=offset), {})
