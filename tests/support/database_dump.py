"""Searches every table, and SQLite's files, for text that must have been erased."""

import json
import subprocess
from compression import zstd
from pathlib import Path

from django.db import connection

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def find_in_tables(text):
    """Return each `table.column` that contains `text`, as it is, in JSON or compressed."""
    columns = set()
    with connection.cursor() as cursor:
        for table in connection.introspection.table_names():
            cursor.execute(f"SELECT * FROM {connection.ops.quote_name(table)}")
            for row in cursor.fetchall():
                for (column, *_), value in zip(cursor.description, row, strict=True):
                    if _contains(_decode_value(value), text):
                        columns.add(f"{table}.{column}")
    return columns


def find_in_files(text):
    """Return the name of each of SQLite's files that contains `text`."""
    if connection.vendor != "sqlite":
        return set()
    database_path = Path(connection.settings_dict["NAME"])
    # Closing the database or its shared memory file here would release this process's POSIX locks on it.
    return {
        path.name
        for path in database_path.parent.glob(f"{database_path.name}*")
        if _contains(subprocess.check_output(["cat", path]), text)
    }


def _decode_value(value):
    if not isinstance(value, bytes):
        return str(value).encode()
    return zstd.decompress(value) if value.startswith(ZSTD_MAGIC) else value


def _contains(data, text):
    return any(json.dumps(text, ensure_ascii=is_ascii)[1:-1].encode() in data for is_ascii in (False, True))
