"""The inputs of a page's filters, and the chips that remove the active ones."""

from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import urlencode

from django.http import QueryDict


class FilterField(NamedTuple):
    name: str
    label: str
    value: str


class FilterChip(NamedTuple):
    field: FilterField
    remove_url: str


def build_tag_fields(tags: Iterable[str]) -> list[FilterField]:
    """Return a field for each of `tags`, and an empty one that adds another."""
    return [FilterField("tag", "Tag", tag) for tag in (*dict.fromkeys(filter(None, tags)), "")]


def build_filter_chips(query: QueryDict, fields: Iterable[FilterField]) -> list[FilterChip]:
    return [FilterChip(field, _build_remove_filter_url(query, field)) for field in fields if field.value]


def _build_remove_filter_url(query: QueryDict, field: FilterField) -> str:
    """Return the relative URL of the first page without the filter `field`. Any other tags stay."""
    removed_names = {field.name, "cursor"}
    if field.name == "failed_tool":
        removed_names.add("error_type")  # it qualifies failed_tool
    items = [(name, value) for name in query for value in query.getlist(name)]
    if field.name == "tag":
        return "?" + urlencode([item for item in items if item != ("tag", field.value) and item[0] != "cursor"])
    return "?" + urlencode([item for item in items if item[0] not in removed_names])
