"""Reads the JSON that clients and servers exchange, in which any field may be missing, null or of the wrong type."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import orjson

from runtab.core.money import MAX_COUNT
from runtab.core.pricing.usage import Usage

type JsonObject = dict[str, Any]
type _Matches = list[tuple[int, str, int]]  # the index of a count's path, its usage key, and the count

_NUMBER_TYPES = (int, float)
_MAX_UNKNOWN_COUNTS = 20
_MAX_USAGE_KEY_LENGTH = 100
_MAX_USAGE_DEPTH = 5
_DECIMAL_NUMBER = re.compile(r"[0-9]+(\.[0-9]+)?")
# Timings, speeds and amounts of money, which servers add to their usage objects.
_NON_COUNT_FIELD = re.compile(r"time|latency|duration|per_?sec|_ms$|cost|price", re.IGNORECASE)
_is_non_count_field = lru_cache(maxsize=256)(_NON_COUNT_FIELD.search)


def parse_json(data: bytes | bytearray | str) -> Any:
    """Return the value in `data`, or None if it is not JSON: reporting that is left to the client library."""
    try:
        return orjson.loads(data)
    except ValueError:  # orjson rejects lone surrogates and NaN, which the client libraries accept
        try:
            return json.loads(data)
        except ValueError:
            return None


def dump_json(value: Any) -> bytes:
    """Serialize `value`, which may contain a client library's pydantic models."""
    try:
        return orjson.dumps(value, default=_to_serializable)
    except TypeError:  # a lone surrogate, an integer over 64 bits, or a key that is not a string
        return json.dumps(value, default=_to_serializable).encode()


def _to_serializable(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_unset=True, by_alias=True)
    return str(value)


def get_object(document: JsonObject, field: str) -> JsonObject:
    """Return the object at `field`, or an empty one if the value is of any other type."""
    value = document.get(field)
    return value if isinstance(value, dict) else {}


def get_objects(document: JsonObject, field: str) -> list[JsonObject]:
    """Return the objects in the array at `field`, skipping values of any other type."""
    items = document.get(field)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def get_count(document: Any, path: str) -> int:
    """Return the number at the dotted `path`, or 0 if there is none between 0 and `MAX_COUNT`.

    A numeric string is read as a number, as in a form, and as Gemini and many OpenAI-compatible servers read it.
    """
    for field in path.split("."):
        if not isinstance(document, dict) or (document := document.get(field)) is None:
            return 0
    if isinstance(document, str):
        with suppress(ValueError):
            document = float(document)
    return int(document) if isinstance(document, _NUMBER_TYPES) and 0 <= document <= MAX_COUNT else 0


class _PathNode:
    """A node in a trie of dotted paths."""

    def __init__(self) -> None:
        self.children: dict[str, _PathNode] = {}
        self.indexed_keys: list[tuple[int, str]] = []  # for each path that ends here, its index and its usage key
        self.is_known = False  # whether a path, or an ignored path, ends here

    def add_path(self, path: str) -> _PathNode:
        """Return the node at which `path` ends."""
        node = self
        for field in path.split("."):
            node = node.children.setdefault(field, _PathNode())
        node.is_known = True
        return node

    def collect_counts(self, document: JsonObject, matches: _Matches) -> bool:
        """Append each valid nonzero count below this node to `matches`. Return whether another value is nonzero."""
        has_other_value = False
        for field, value in document.items():
            if not value:
                continue
            if (child := self.children.get(field)) is None:
                has_other_value = True
            elif isinstance(value, dict):
                has_other_value |= child.collect_counts(value, matches)
            elif not child.is_known:
                has_other_value = True
            elif isinstance(value, _NUMBER_TYPES) and 1 <= value <= MAX_COUNT:
                for index, key in child.indexed_keys:
                    matches.append((index, key, int(value)))
        return has_other_value


class CountPaths:
    """Maps each usage key to the dotted paths of its count in a provider's usage object.

    `ignored` has the paths of the numbers and objects that do not affect the cost, or that the caller reads itself.
    """

    def __init__(self, paths_by_key: Mapping[str, tuple[str, ...]], ignored: Iterable[str] = ()) -> None:
        self._known_paths = frozenset(ignored).union(*paths_by_key.values())
        # A usage object has far fewer nonzero fields than a format has paths, so its fields are looked up in a trie.
        self._root = _PathNode()
        for path in self._known_paths:
            self._root.add_path(path)
        for key, paths in paths_by_key.items():
            for index, path in enumerate(paths):
                self._root.add_path(path).indexed_keys.append((index, key))

    def sum_counts(self, document: JsonObject, *, include_unknown: bool = False) -> Usage:
        """Return the sum of the counts at each key's paths, omitting zeros."""
        matches: _Matches = []
        has_other_value = self._root.collect_counts(document, matches)
        counts: Usage = {}
        for _, key, count in matches:
            counts[key] = counts.get(key, 0) + count
        return counts | self.find_unknown_counts(document) if include_unknown and has_other_value else counts

    def find_counts(self, document: JsonObject, *, include_unknown: bool = False) -> Usage:
        """Return the first nonzero count among each key's paths, omitting keys that have none."""
        matches: _Matches = []
        has_other_value = self._root.collect_counts(document, matches)
        matches.sort(reverse=True)
        counts = {key: count for _, key, count in matches}
        return counts | self.find_unknown_counts(document) if include_unknown and has_other_value else counts

    def find_unknown_counts(self, document: JsonObject) -> Usage:
        """Return every other nonzero count as `unknown.PATH`. Such a key has no rate, so the cost is an estimate."""
        counts: Usage = {}
        self._collect_unknown_counts(document, "", counts)
        return counts

    def _collect_unknown_counts(self, document: JsonObject, prefix: str, counts: Usage) -> None:
        for field, value in document.items():
            if not value or (path := prefix + field) in self._known_paths or isinstance(value, bool):
                continue
            if isinstance(value, dict) and not any(value.values()):
                continue
            if isinstance(value, str) and not _DECIMAL_NUMBER.fullmatch(value):
                continue
            if _is_non_count_field(field[:_MAX_USAGE_KEY_LENGTH]):
                continue
            for raw_item in value if isinstance(value, list) else (value,):
                is_numeric_text = isinstance(raw_item, str) and _DECIMAL_NUMBER.fullmatch(raw_item)
                item = float(raw_item) if is_numeric_text else raw_item
                if isinstance(item, dict) and prefix.count(".") < _MAX_USAGE_DEPTH:
                    self._collect_unknown_counts(item, f"{path}.", counts)
                elif isinstance(item, _NUMBER_TYPES) and item > 0 and len(counts) < _MAX_UNKNOWN_COUNTS:
                    counts[f"unknown.{path}"[:_MAX_USAGE_KEY_LENGTH]] = math.ceil(min(item, MAX_COUNT))
