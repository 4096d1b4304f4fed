"""Pagination by descending primary key, or by offset for a list that has another order."""

from typing import Annotated, NamedTuple

from django.db.models import Model, QuerySet
from pydantic import Field

OFFSET_PAGE_SIZE = 500
_MAX_OFFSET = 2**62  # PostgreSQL adds the limit to it, in 64 bits

Cursor = Annotated[int, Field(ge=1, lt=2**63, description="The `next` value of the previous page")]


class Page[M: Model](NamedTuple):
    rows: list[M]
    next_cursor: int | None  # None on the last page


def get_page[M: Model](queryset: QuerySet[M], cursor: int | None, size: int) -> Page[M]:
    """Return the newest `size` rows whose ids are less than `cursor`."""
    if cursor:
        queryset = queryset.filter(pk__lt=cursor)
    rows = list(queryset.order_by("-pk")[: size + 1])
    next_cursor = rows[size - 1].pk if len(rows) > size else None
    return Page(rows[:size], next_cursor)


def get_offset_page[M: Model](queryset: QuerySet[M], cursor: int | None) -> Page[M]:
    """Return the `OFFSET_PAGE_SIZE` rows that follow the first `cursor` rows of an ordered `queryset`."""
    offset = min(cursor or 0, _MAX_OFFSET)
    end = offset + OFFSET_PAGE_SIZE
    rows = list(queryset[offset : end + 1])
    return Page(rows[:OFFSET_PAGE_SIZE], end if len(rows) > OFFSET_PAGE_SIZE else None)
