"""Finds a value whose name is in another field of its object, as in {"value": ..., "name": "DB_PASSWORD"}.

The fields may be in any order, in parsed JSON or in text such as YAML, XML attributes and keyword arguments.
"""

import re
from typing import Any

from runtab.core.redaction import named_tokens
from runtab.core.redaction.patterns import MASK, QUOTE, SECRET_NAME, VALUE, WORD_START, is_secret_value
from runtab.core.redaction.rust_regex import compile_prefilter

MAX_NAME_LENGTH = 80
MAX_FIELD_DISTANCE = 240  # in characters, on each side of a value

# The keys that identify an element of a web page. They also name a `text` field, which a browser tool types into it.
_LOCATOR_KEYS = ("selector", "locator", "xpath", "element")
_NAME_KEYS = ("name", "key", "id", "field", "label", "type", "header", "variable", *_LOCATOR_KEYS)
_TEXT_KEY = "text"
_VALUE_SUFFIXES = ("value", "Value")
# What follows the name in `input[name="password"]` or "Password field".
_NAME_DECORATION = re.compile(r"(?<![\W_])(?:[\W_]|input|field|textbox|box)++\Z", re.IGNORECASE | re.ASCII)
_SECRET_NAME_END = re.compile(rf"(?:{SECRET_NAME}|[_-](?:pass|pwd))\Z", re.IGNORECASE | re.ASCII)

_ASSIGNMENT = rf"(?:{QUOTE})? ?[:=] *+"
_VALUE_KEY = rf"(?:[Vv]alue|VALUE|{WORD_START}{_TEXT_KEY})"
_VALUE_FIELD = re.compile(rf"(?P<key>{_VALUE_KEY}){_ASSIGNMENT}{VALUE}", re.ASCII)
_NAME_FIELD = re.compile(
    rf"(?P<key>name|key|{WORD_START}(?:{'|'.join(_NAME_KEYS)})){_ASSIGNMENT}(?P<quote>{QUOTE})?"
    rf"(?P<name>(?(quote)(?:(?!(?<!\\)(?P=quote))[^\n]){{1,{MAX_NAME_LENGTH}}}|[\w./#-]{{1,{MAX_NAME_LENGTH}}}))",
    re.IGNORECASE | re.ASCII,
)
# A brace, a tag, the end of a call, a list item, a blank line, or the next value of a list with no delimiters.
_OBJECT_BOUNDARY = re.compile(
    r"""[{}<]|\)(?![\\"'.])|(?:^|\n|\\n) *+- |\n\n|\\n\\+n""" rf"|(?P<value>[Vv]alue{_ASSIGNMENT})", re.ASCII
)

# Text or JSON that has such a secret matches both of these.
VALUE_PREFILTER = rf"""(?:[Vv]alue|VALUE|{_TEXT_KEY})[\\"']* ?[:=]"""
NAME_PREFILTER = (
    rf"""(?i-u:{"|".join(_NAME_KEYS)})[\\"']* ?[:=] *(?:[A-Za-z0-9_./#-]*|\\*["'](?:[^",]|\\")*)"""
    rf"{named_tokens.KEYWORD_PREFILTER}(?:[^a-z]|$)"
)


def find_sibling_name(key: str, members: dict[str, Any]) -> str:
    """Return the secret-like name that another of `members` gives to the value at `key`, or "" if there is none."""
    if key == _TEXT_KEY:
        candidates = [members.get(name_key) for name_key in _LOCATOR_KEYS]
    elif key.endswith(_VALUE_SUFFIXES):
        stem = key[: -len("value")]
        candidates = [members.get(stem + name) for name_key in _NAME_KEYS for name in (name_key, name_key.title())]
    else:
        return ""
    names = [_strip_decoration(candidate) for candidate in candidates if isinstance(candidate, str)]
    secret_like_names = [name for name in names if named_tokens.has_secret_like_name(name)]
    return next(filter(_SECRET_NAME_END.search, secret_like_names), next(iter(secret_like_names), ""))


def mask_named_fields(text: str) -> str:
    """Replace each value field of `text` that a neighboring field names as a secret with `MASK`."""
    if compile_prefilter(VALUE_PREFILTER)(text) and compile_prefilter(NAME_PREFILTER)(text):
        return _VALUE_FIELD.sub(_mask_field, text)
    return text


def _mask_field(field: re.Match[str]) -> str:
    value = field["secret"]
    prefix = field[0].removesuffix(value)
    if any(_is_secret(name, value) for name in _find_neighboring_names(field)):
        return prefix + MASK
    return prefix + mask_named_fields(value) if field["quote"] else field[0]  # it may be an escaped document


def _find_neighboring_names(field: re.Match[str]) -> list[str]:
    """Return the names in the object that contains the value `field`."""
    text = field.string
    before = text[max(0, field.start() - MAX_FIELD_DISTANCE) : field.start()]
    start = max((boundary.end() for boundary in _OBJECT_BOUNDARY.finditer(before)), default=0)
    after = text[field.end() : field.end() + MAX_FIELD_DISTANCE]
    if boundary := _OBJECT_BOUNDARY.search(after):
        after = "" if boundary["value"] else after[: boundary.start()]  # a name before the next value is that value's
    return [
        _strip_decoration(name_field["name"])
        for name_field in _NAME_FIELD.finditer(f"{before[start:]}\n{after}")
        if field["key"] != _TEXT_KEY or name_field["key"] in _LOCATOR_KEYS
    ]


def _is_secret(name: str, value: str) -> bool:
    if _SECRET_NAME_END.search(name):
        return is_secret_value(name, value)
    assignment = f'{name}: "{value[:MAX_FIELD_DISTANCE]}'
    return named_tokens.has_secret_like_name(name) and named_tokens.mask_named_tokens(assignment).endswith(f'"{MASK}')


def _strip_decoration(name: str) -> str:
    return _NAME_DECORATION.sub("", name[-MAX_NAME_LENGTH:])
