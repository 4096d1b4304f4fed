"""Reads a TOML file of budgets, and finds the lines that errors refer to. The tracker validates the fields."""

import re
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from runtab.cli.api_client import exit_with_error

_KEY = re.compile(r"""\s*(?:([\w-]+)|"([^"]*)"|'([^']*)')\s*(?:\.|$)""")
# The dotted key of a table header, or of an assignment.
_STATEMENT = re.compile(r"""\s*(?:\[+(?P<table>.*?)\]+\s*(?:#.*)?$|(?P<key>(?:"[^"]*"|'[^']*'|[^=#"'])+)=)""")


class BudgetFile(NamedTuple):
    path: str
    text: str
    budgets: dict[str, Any]  # the fields of each, by name

    def describe_location(self, keys: list[Any]) -> str:
        """Return the path, the line and the dotted form of `keys`, such as `budgets.toml:7: budgets.core.period`."""
        keys = list(map(str, keys))
        line_number = _find_line_number(self.text, keys)
        return f"{self.path}:{line_number}: {'.'.join(keys)}" if line_number else self.path


def read_budget_file(path: str) -> BudgetFile:
    """Parse the file, or exit with the cause. Floats are kept as text, so that no amount is rounded."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        document = tomllib.loads(text, parse_float=str)
    except OSError as error:
        exit_with_error(f"{path}: {error.strerror}")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        exit_with_error(f"{path}:{line_number}: a TOML file must be UTF-8. Save it with that encoding.")
    except tomllib.TOMLDecodeError as error:
        exit_with_error(f"{path}:{error.lineno}: invalid TOML at column {error.colno}: {error.msg}")

    file = BudgetFile(path, text, document.get("budgets", {}))
    for key, value in document.items():
        if key != "budgets" or not isinstance(value, dict):
            exit_with_error(f"{file.describe_location([key])}: expected one [budgets.NAME] table for each budget.")
    if not document:  # it may have been truncated, and --prune would then delete every named budget
        exit_with_error(f"{path} has no [budgets.NAME] table. To declare that there are none, write [budgets].")
    for name, fields in file.budgets.items():
        if not isinstance(fields, dict):
            location = file.describe_location(["budgets", name])
            exit_with_error(f"{location}: expected a [budgets.NAME] table, got {fields!r}.")
    return file


def _find_line_number(text: str, keys: list[str]) -> int | None:
    """Return the first line that defines the longest prefix of `keys`."""
    table_keys: list[str] = []
    best_length = 0
    best_line_number = None
    for line_number, line in enumerate(text.split("\n"), 1):
        if statement := _STATEMENT.match(line):
            line_keys = ["".join(groups) for groups in _KEY.findall(statement["table"] or statement["key"] or "")]
            if statement["key"]:
                line_keys = table_keys + line_keys
            else:
                table_keys = line_keys
            length = min(len(keys), len(line_keys))
            if length > best_length and keys[:length] == line_keys[:length]:
                best_length = length
                best_line_number = line_number
    return best_line_number
