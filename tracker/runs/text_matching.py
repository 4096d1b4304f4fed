"""Finds a literal text in step content, in any letter case, and cuts an excerpt around it."""

import json
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import orjson

CHARACTERS_BEFORE = 60
CHARACTERS_AFTER = 140

# The characters that JSON may escape, and the spaces that compact JSON omits.
_JSON_VARIANT = re.compile(r'["\\/\x00-\x1f]|(?<=[,:]) ')
_UNICODE_ESCAPES = re.compile(r"(?:\\{1,8}u[0-9a-fA-F]{4})+")
_UNICODE_ESCAPE_START = re.compile(rb"\\u")  # faster than `in`, since the letter is common and the backslash is not
_WHITESPACE = re.compile(r"\s+")


class Excerpt(NamedTuple):
    """A match and the text around it. An ellipsis marks each cut."""

    before: str
    match: str
    after: str


class TextQuery:
    """A text to search for. No character in it has a special meaning."""

    def __init__(self, text: str) -> None:
        self._folded_text = fold_case(unicodedata.normalize("NFC", text))
        # Every JSON document that contains the text contains these. The longest is likely to be the rarest.
        fragments = {fragment.encode() for fragment in _JSON_VARIANT.split(self._folded_text)}
        self.fragments = sorted(fragments, key=len, reverse=True)

    def may_match_json(self, document: bytes) -> bool:
        """Return False only if no value in the JSON `document` matches. This is much faster than parsing it."""
        folded_document = fold_non_ascii(document).lower()
        return all(fragment in folded_document for fragment in self.fragments)

    def find_excerpt(self, value: Any) -> Excerpt | None:
        """Return the first match in `value`, which is a text, a list of messages or any other JSON value."""
        for text in _iterate_texts(value):
            normalized_text = unicodedata.normalize("NFC", text)
            folded_start = fold_case(normalized_text).find(self._folded_text)
            if folded_start >= 0:
                return _cut_excerpt(normalized_text, folded_start, folded_start + len(self._folded_text))
        return None


def format_error(error_type: str, error_message: str) -> str:
    """Return a step's error as the text that is searched."""
    return ": ".join(filter(None, (error_type, error_message)))


def fold_non_ascii(document: bytes) -> bytes:
    """Fold the case of the UTF-8 `document`, unless it is all ASCII. Append a decoded copy if it has escapes."""
    if document.isascii() and not _UNICODE_ESCAPE_START.search(document):
        return document
    text = document.decode()
    if "\\u" in text:  # a string that is itself JSON may have escaped its non-ASCII characters
        text += _UNICODE_ESCAPES.sub(_decode_unicode_escapes, text)
    return fold_case(unicodedata.normalize("NFC", text)).encode()


def fold_case(text: str) -> str:
    """Apply Unicode case folding, and also equate the Turkish dotted and dotless i with the ASCII letter."""
    text = text.replace("\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}", "i")
    return text.casefold().replace("\N{LATIN SMALL LETTER DOTLESS I}", "i")


def _decode_unicode_escapes(match: re.Match[str]) -> str:
    return bytes.fromhex(match[0].replace("\\", "").replace("u", "")).decode("utf-16-be", errors="replace")


def _iterate_texts(value: Any) -> Iterator[str]:
    """Yield each form of `value` that a user may have seen. The roles and field names of messages are omitted."""
    if _is_message_list(value):
        for message in value:
            for name, field in message.items():
                if name == "tool_calls" and isinstance(field, list):
                    for call in field:
                        for part in call.values() if isinstance(call, dict) else [call]:
                            yield from _iterate_texts(part)
                elif name != "role":
                    yield from _iterate_texts(field)
    elif isinstance(value, str):
        yield value
        if "\\" in value and value.startswith(("{", "[")):
            with suppress(orjson.JSONDecodeError):
                yield from _iterate_texts(orjson.loads(value))
    elif value is not None:
        readable_json = json.dumps(value, ensure_ascii=False)
        yield readable_json
        yield json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        if "\\" in readable_json:
            for string in _find_strings(value):
                yield from _iterate_texts(string)


def _is_message_list(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(item, dict) and "role" in item and "content" in item for item in value
    )


def _find_strings(value: Any) -> Iterator[str]:
    pending_values = [value]
    while pending_values:
        match pending_values.pop():
            case str(string):
                yield string
            case dict(members):
                pending_values.extend(reversed(members.values()))
            case list(items):
                pending_values.extend(reversed(items))


def _cut_excerpt(text: str, folded_start: int, folded_end: int) -> Excerpt:
    """Return the excerpt for offsets into the folded `text`, which may be longer than `text`: ß becomes ss."""

    def get_folded_offset(offset: int) -> int:
        return len(fold_case(text[:offset]))

    offsets = range(len(text) + 1)
    start = bisect_right(offsets, folded_start, key=get_folded_offset) - 1
    end = bisect_left(offsets, folded_end, key=get_folded_offset)
    before = text[:start] if start <= CHARACTERS_BEFORE else f"…{text[start - CHARACTERS_BEFORE : start]}"
    after = text[end:] if len(text) - end <= CHARACTERS_AFTER else f"{text[end : end + CHARACTERS_AFTER]}…"
    return Excerpt(_WHITESPACE.sub(" ", before), text[start:end], _WHITESPACE.sub(" ", after))
