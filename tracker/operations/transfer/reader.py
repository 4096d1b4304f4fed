"""Reads and validates an export line by line."""

import zlib
from base64 import b64decode
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import GenericAlias
from typing import Annotated, Any, TextIO

from django.db import connection, models
from pydantic import AfterValidator, AwareDatetime, Field, TypeAdapter, ValidationError

from tracker.operations.transfer.format import (
    Header,
    ImportRejectedError,
    ModelClass,
    ModelField,
    TableHeader,
    get_fields_by_column,
)

MAX_LINE_LENGTH = 64 * 2**20
BATCH_LENGTH = 2**20  # in characters


class ExportReader:
    """Reads the parts of an export in order. Invalid input raises ImportRejectedError, with the line number."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._line_number = 0

    def read_header(self) -> Header:
        try:
            return Header.model_validate_json(self._read_line())
        except ValidationError:
            raise ImportRejectedError("This is not a runtab export: its first line is not an export header.") from None

    def read_table_header(self) -> TableHeader:
        return self._parse_line(TableHeader.model_validate_json, self._read_required_line(), "the start of a table")

    def read_row_batches(self, table_header: TableHeader, model: ModelClass) -> Iterator[list[tuple[Any, ...]]]:
        """Yield the table's rows in batches, with values converted for the database driver."""
        fields = get_fields_by_column(model)
        row_type: Any = GenericAlias(tuple, tuple(_build_value_type(fields[name]) for name in table_header.columns))
        validate = TypeAdapter(row_type).validator.validate_json
        expected = f"a row of {table_header.table}"
        batch = []
        batch_length = 0
        for _ in range(table_header.rows):
            line = self._read_required_line()
            batch.append(self._parse_line(validate, line, expected, table_header.columns))
            batch_length += len(line)
            if batch_length > BATCH_LENGTH:
                yield batch
                batch = []
                batch_length = 0
        yield batch

    def check_end_of_file(self) -> None:
        if self._read_line():
            raise ImportRejectedError(f"Line {self._line_number} comes after the end of the export.")

    def _parse_line[T](self, validate: Callable[[str], T], line: str, expected: str, columns: Sequence[str] = ()) -> T:
        """Return `validate(line)`. In an error, `expected` describes the line and `columns` names a row's values."""
        try:
            return validate(line)
        except ValidationError as error:
            details = error.errors()[0]
        if details["type"] == "json_invalid" and not line.endswith("\n"):
            raise ImportRejectedError(f"The file is truncated, in the middle of line {self._line_number}.")
        location = [columns[key] if columns and isinstance(key, int) else str(key) for key in details["loc"][:1]]
        reason = ": ".join([*location, details["msg"]])
        raise ImportRejectedError(f"Line {self._line_number} should be {expected}. {reason}.")

    def _read_required_line(self) -> str:
        if line := self._read_line():
            return line
        raise ImportRejectedError(f"The file is truncated: it ends after line {self._line_number}.")

    def _read_line(self) -> str:
        """Return the next line that is not blank, or "" at the end of the file."""
        try:
            while line := self._file.readline(MAX_LINE_LENGTH):
                self._line_number += 1
                if len(line) == MAX_LINE_LENGTH:
                    raise ImportRejectedError(f"This is not a runtab export: line {self._line_number} is over 64 MiB.")
                if not line.isspace():
                    break
        except UnicodeDecodeError:
            raise ImportRejectedError(
                "The file is not UTF-8 text. If it is gzipped, its name must end in .gz, or it must be piped through "
                "gunzip. A SQLite backup is not imported: put it in an empty data directory as runtab.sqlite3."
            ) from None
        except (EOFError, OSError, zlib.error) as error:
            message = f"The file is truncated or corrupt, after line {self._line_number}: {error}."
            raise ImportRejectedError(message) from None
        return line


def _build_value_type(field: ModelField) -> Any:
    """Return the pydantic type of a column's values. SQLite itself would store any value in any column."""
    to_database_value = AfterValidator(partial(field.get_db_prep_save, connection=connection))
    value_type: Any
    match field:
        case models.IntegerField() | models.ForeignKey():
            value_type = Annotated[int, Field(ge=-(2**63), lt=2**63)]
        case models.CharField() | models.TextField():
            value_type = str
        case models.BooleanField():
            value_type = bool
        case models.BinaryField():
            value_type = Annotated[str, AfterValidator(partial(b64decode, validate=True))]
        case models.DateTimeField():
            value_type = Annotated[AwareDatetime, to_database_value]
        case _:
            value_type = Annotated[Any, to_database_value]
    return value_type | None if field.null else value_type
