"""Streams tables as CSV, with every cell escaped against formula injection."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from io import StringIO
from itertools import batched, chain

from django.http import StreamingHttpResponse
from django.utils.http import content_disposition_header

from tracker.runs.schemas import UsageOut, serialize_usage
from tracker.runs.totals import Totals

USAGE_COLUMNS = tuple(UsageOut.model_fields)

_ROWS_PER_CHUNK = 200
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")
# A spreadsheet whose list separator is a semicolon or a tab starts a new cell after that character, so a formula can
# also start in the middle of a value.
_FORMULA_START = re.compile(r"(^|[;\t\r\n])(?=[ \"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")


def build_csv_response(
    file_stem: str, header: Sequence[str], rows: Iterable[Iterable[object]]
) -> StreamingHttpResponse:
    """Return a download named `file_stem`.csv. `rows` is consumed during streaming, after the view has returned."""
    return StreamingHttpResponse(
        _encode_chunks(chain([header], rows)),
        content_type="text/csv; charset=utf-8",
        headers={"Content-Disposition": content_disposition_header(True, f"{file_stem}.csv")},
    )


def build_usage_cells(totals: Totals) -> list[object]:
    """Return the cells for `USAGE_COLUMNS`."""
    usage = serialize_usage(totals)
    return [usage[column] for column in USAGE_COLUMNS]


def _encode_chunks(rows: Iterable[Iterable[object]]) -> Iterator[str]:
    yield "\N{BYTE ORDER MARK}"  # without it, Excel assumes another encoding
    for chunk in batched(rows, _ROWS_PER_CHUNK, strict=False):
        buffer = StringIO()
        csv.writer(buffer).writerows(map(_escape_formulas, row) for row in chunk)
        yield buffer.getvalue()


def _escape_formulas(cell: object) -> object:
    """Insert an apostrophe wherever a spreadsheet would start a formula."""
    if not isinstance(cell, str) or _NEGATIVE_NUMBER.fullmatch(cell):
        return cell
    return _FORMULA_START.sub(r"\1'", cell)
