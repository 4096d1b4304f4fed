"""Tells bulk writers in all processes when to keep their transactions short.

SQLite has one writer at a time, so an urgent write waits for the whole transaction in progress. Short transactions
lower the throughput of bulk writes, so they are used only on request. A file's modification time records the request.
"""

import os
import time
from pathlib import Path

from tracker.db.sql import get_connection

REQUEST_TTL_S = 10


def request_short_transactions() -> None:
    """Make `should_keep_transactions_short` return True for `REQUEST_TTL_S`, on SQLite."""
    if (path := _get_marker_path()) and _get_age_s(path) > REQUEST_TTL_S / 10:
        Path(path).touch()


def should_keep_transactions_short() -> bool:
    path = _get_marker_path()
    return bool(path and _get_age_s(path) < REQUEST_TTL_S)


def _get_marker_path() -> str | None:
    """Return None on PostgreSQL, and inside a transaction, which already holds the write lock."""
    connection = get_connection()
    if connection.vendor != "sqlite" or connection.in_atomic_block:
        return None
    return f"{connection.settings_dict['NAME']}-urgent"


def _get_age_s(path: str) -> float:
    try:
        return abs(time.time() - os.stat(path).st_mtime)
    except FileNotFoundError:
        return float("inf")
