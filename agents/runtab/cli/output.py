"""Prints tables and JSON. Text from the tracker is escaped, so that it cannot control the terminal."""

import json
import os
import sys
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from runtab.core.money import format_usd, to_nanos


class Column(NamedTuple):
    header: str
    is_numeric: bool = False  # aligned to the right


def escape_text(text: str) -> str:
    """Replace control and format characters, such as ESC, newlines and bidi overrides, with backslash escapes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_cost(usage: Mapping[str, Any]) -> str:
    """Format `cost_usd`, with `~` if it is estimated and `+` if it omits unpriced calls."""
    cost = format_usd(to_nanos(usage["cost_usd"]))
    return f"{'~' if usage['estimated_calls'] else ''}{cost}{'+' if usage['unpriced_calls'] else ''}"


def list_cost_notes(usages: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the legend of the marks that `format_cost` gives `usages`."""
    notes = {"estimated_calls": "~ includes estimated calls", "unpriced_calls": "+ omits calls that have no price"}
    return [note for field, note in notes.items() if any(usage[field] for usage in usages)]


def print_json(value: object) -> None:
    print_lines(json.dumps(value, indent=2).split("\n"))


def print_table(columns: Sequence[Column], rows: Iterable[Sequence[str]]) -> None:
    cell_rows = [[column.header for column in columns], *([escape_text(cell) for cell in row] for row in rows)]
    widths = [max(map(_get_display_width, cells)) for cells in zip(*cell_rows, strict=True)]
    lines = []
    for cells in cell_rows:
        padded_cells = []
        for cell, column, width in zip(cells, columns, widths, strict=True):
            padding = " " * (width - _get_display_width(cell))
            padded_cells.append(padding + cell if column.is_numeric else cell + padding)
        lines.append("  ".join(padded_cells).rstrip())
    print_lines(lines)


def print_lines(lines: Iterable[str]) -> None:
    """Print escaped `lines` in the encoding of stdout. Exit quietly if the reader, such as `head`, has closed it."""
    text = "".join(f"{escape_text(line)}\n" for line in lines)
    encoding = sys.stdout.encoding
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes stdout again at exit
        sys.exit(1)


def _get_display_width(text: str) -> int:
    """Return the number of terminal columns: two for an East Asian wide character, and none for a combining one."""
    spacing_characters = [character for character in text if unicodedata.category(character) not in ("Mn", "Me")]
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in spacing_characters)
