"""Masks API keys, tokens and passwords: text by its patterns and names, and JSON also by its keys."""

import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeGuard

import orjson

from runtab.core.redaction import named_fields, named_tokens
from runtab.core.redaction.patterns import MASK, NAME_SUFFIX_LENGTH, RULES, SECRET_NAME, is_secret_value
from runtab.core.redaction.rust_regex import Prefilter, compile_prefilter

_SECRET_KEY_NAME = f"(?:{SECRET_NAME}|cookies?)"
_SECRET_KEY = re.compile(rf"{_SECRET_KEY_NAME}\Z", re.IGNORECASE)
# These keys describe a secret and do not contain it, as in the JSON Schema of a password field.
_METADATA_KEYS = frozenset(("type", "title", "description", "format"))
_VALUE_KEYS = frozenset(("value", "Value", "default", "data"))
_MAX_LABEL_LENGTH = 80
_MIN_LABELED_LENGTH = 6
_MAX_PRECEDING_ARGUMENTS = 12  # in which a program is looked for, as after `sudo` or `docker exec`
# A command-line option or an HTTP header, which names the next item of its list.
_OPTION_OR_HEADER = re.compile(r"\w*-[\w-]+")
_KEYWORD = f"(?:(?i-u:{_SECRET_KEY_NAME})|{named_tokens.KEYWORD_PREFILTER})"
_OPTION_PREFILTER = f'(?i-u:-[a-z-]*{SECRET_NAME}",)'  # as in ["--password", ...]
# A name can be at any distance from its value: {"name": "DB_PASS", ..., "value": ...} or {"auth": {..., "value": ...}}.
# A document with such a secret matches both of these.
_VALUE_KEY_PREFILTER = f'(?:{"|".join(sorted(_VALUE_KEYS))})":|{named_fields.VALUE_PREFILTER}'
_DISTANT_NAME_PREFILTER = rf'{named_fields.NAME_PREFILTER}|{_KEYWORD}(?:[^a-z"][^"]*)?":[\[{{]'
_PROGRAM_PREFILTER = '(?:mysql|mariadb|sshpass|mongo|redis-cli|login)[a-z-]*",'  # a program in an argument list
_SHORT_OPTION_PREFILTER = '"-[pa]'  # an item of an argument list that `_mask_short_option` examines


class _CompiledRule(NamedTuple):
    may_match: Prefilter
    pattern: re.Pattern[str]
    is_secret: Callable[[re.Match[str]], bool]

    def mask_match(self, match: re.Match[str]) -> str:
        """Return the text of `match`, with its `secret` group masked if `is_secret` accepts the match."""
        if not self.is_secret(match):
            return match[0]
        start, end = match.span("secret")
        return f"{match.string[match.start() : start]}{MASK}{match.string[end : match.end()]}"


def mask_json(encoded: bytes) -> bytes:
    """Mask the secrets in a JSON document. If no prefilter matches, return `encoded` without parsing it."""
    if _get_coarse_prefilter()(encoded) and _may_contain_secret(encoded):
        return _JsonMasker().mask_document(encoded)
    return encoded


def mask_json_members(members: list[bytes]) -> list[bytes]:
    """Mask the `"key":value` members of one JSON object. A member that no prefilter matches is not parsed."""
    candidates = list(filter(_may_contain_secret, filter(_get_coarse_prefilter(), members)))
    if not candidates:
        return members
    masker = _JsonMasker()
    masked_members = {member: masker.mask_document(b"{%b}" % member)[1:-1] for member in candidates}
    return [masked_members.get(member, member) for member in members]


def mask_text(text: str) -> str:
    """Replace each secret in `text` with `MASK`, and each lone surrogate, which UTF-8 cannot encode, with `?`."""
    if not text.isascii():
        text = text.encode(errors="replace").decode()
    if not _get_coarse_prefilter()(text):
        return text
    if _get_combined_prefilter()(text):
        for rule in _get_compiled_rules():
            if rule.may_match(text):
                text = rule.pattern.sub(rule.mask_match, text)
    text = named_fields.mask_named_fields(text)
    if _get_named_token_prefilter()(text):
        text = named_tokens.mask_named_tokens(text)
    return text


def _may_contain_secret(encoded: bytes) -> bool:
    if _get_named_token_prefilter()(encoded) or _get_combined_prefilter()(encoded):
        return True
    return compile_prefilter(_VALUE_KEY_PREFILTER)(encoded) and compile_prefilter(_DISTANT_NAME_PREFILTER)(encoded)


def build_coarse_pattern() -> str:
    """Return a prefilter pattern that matches all text and JSON that masking can change."""
    names = f"{_KEYWORD}(?:[^a-z]|$)"
    alternatives = [rule.prefilter for rule in RULES if SECRET_NAME not in rule.prefilter]
    return "|".join([names, _SHORT_OPTION_PREFILTER, *alternatives])


@cache
def _get_coarse_prefilter() -> Prefilter:
    """Applied first, so that text with no secret-like word is scanned only once."""
    return compile_prefilter(build_coarse_pattern())


@cache
def _get_combined_prefilter() -> Prefilter:
    return compile_prefilter("|".join([_OPTION_PREFILTER, _PROGRAM_PREFILTER, *(rule.prefilter for rule in RULES)]))


@cache
def _get_named_token_prefilter() -> Prefilter:
    return compile_prefilter(named_tokens.PREFILTER)


@cache
def _get_compiled_rules() -> tuple[_CompiledRule, ...]:
    return tuple(
        _CompiledRule(compile_prefilter(rule.prefilter), re.compile(rule.pattern, re.ASCII), rule.is_secret)
        for rule in RULES
    )


class _JsonMasker:
    """Masks JSON documents. Each distinct string is masked once, because every call of a run repeats the history."""

    def __init__(self) -> None:
        self._masked_by_text: dict[str, str] = {}

    def mask_document(self, encoded: bytes) -> bytes:
        return orjson.dumps(self._mask_value(orjson.loads(encoded), "", ""))

    def _mask_value(self, value: Any, secret_name: str, label: str) -> Any:
        """Return a masked copy of parsed JSON.

        `secret_name` is the enclosing key that makes any value a secret, if there is one. `label` is the secret-like
        text that names `value` for the general rule, such as its key or the previous item of its list, if there is any.
        """
        if isinstance(value, dict):
            return self._mask_object(value, secret_name, label)
        if isinstance(value, list):
            return self._mask_array(value, secret_name, label)
        if secret_name and is_secret_value(secret_name, str(value)):
            return MASK
        if not isinstance(value, str):
            return value
        text = self._mask_string(value)
        if label and len(text) >= _MIN_LABELED_LENGTH:
            return _mask_after_prefix(f'{label}: "', text, named_tokens.mask_named_tokens)
        return text

    def _mask_object(self, members: dict[str, Any], secret_name: str, label: str) -> dict[str, Any]:
        masked_members = {}
        for key, item in members.items():
            sibling_name = named_fields.find_sibling_name(key, members)
            name = sibling_name or key
            item_secret_name = _match_secret_key(name) or ("" if name in _METADATA_KEYS else secret_name)
            if key in _VALUE_KEYS and not sibling_name:
                item_label = label
            else:
                item_label = name if _is_secret_like_label(name) else ""
            masked_members[self._mask_string(key)] = self._mask_value(item, item_secret_name, item_label)
        return masked_members

    def _mask_array(self, items: list[Any], secret_name: str, label: str) -> list[Any]:
        return [
            self._mask_value(
                _mask_short_option(items, index),
                _match_secret_option(previous_item) or secret_name,
                previous_item if _is_secret_like_label(previous_item) else label,
            )
            for index, previous_item in enumerate([None, *items][:-1])
        ]

    def _mask_string(self, text: str) -> str:
        masked = self._masked_by_text.get(text)
        if masked is None:
            masked = mask_text(text)
            self._masked_by_text[text] = masked
        return masked


def _is_secret_like_label(label: object) -> TypeGuard[str]:
    return isinstance(label, str) and len(label) <= _MAX_LABEL_LENGTH and named_tokens.has_secret_like_name(label)


def _mask_after_prefix(prefix: str, text: str, mask: Callable[[str], str]) -> str:
    """Return `text` as `mask` leaves it when it follows `prefix`."""
    masked = mask(prefix + text)
    return masked.removeprefix(prefix) if masked.startswith(prefix) else MASK


def _mask_short_option(items: list[Any], index: int) -> Any:
    """Return `items[index]`, masked if it is the password in an argument list such as ["mysql", "-pSECRET"]."""
    item = items[index]
    if not (index and isinstance(item, str) and (item.startswith("-p") or items[index - 1] in ("-p", "-a"))):
        return item
    arguments = (items[0], *items[max(1, index - _MAX_PRECEDING_ARGUMENTS) : index])
    prefix = "".join(f"{word} " for word in arguments if isinstance(word, str) and len(word) <= _MAX_LABEL_LENGTH)
    return _mask_after_prefix(prefix, item, mask_text)


def _match_secret_option(item: object) -> str:
    """Return `item` if it is an option or a header whose name suggests a secret, else ""."""
    if isinstance(item, str) and len(item) <= NAME_SUFFIX_LENGTH and _OPTION_OR_HEADER.fullmatch(item):
        return _match_secret_key(item)
    return ""


def _match_secret_key(key: str) -> str:
    """Return the suffix of `key` if it suggests a secret, else ""."""
    return _match_secret_suffix(key[-NAME_SUFFIX_LENGTH:])


@lru_cache(maxsize=1024)
def _match_secret_suffix(suffix: str) -> str:
    return suffix if _SECRET_KEY.search(suffix) else ""
