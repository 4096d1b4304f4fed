"""Masks email addresses, phone numbers and payment card numbers. Every pattern runs in linear time."""

import re

from runtab.core.redaction.patterns import MASK
from runtab.core.redaction.rust_regex import compile_prefilter

# Not inside a word, an id, a decimal number or a path. An escaped newline in JSON text ends a word.
_NUMBER_START = r"(?:(?<![A-Za-z0-9_/.+-])|(?<=\\[nrt]))"
_NUMBER_END = r"(?![A-Za-z0-9_]|[.-][A-Za-z0-9])"
_EMAIL = re.compile(
    r"(?:(?<![\w.+\\-])|(?<=\\[nrt])|(?<=\\)(?![nrt]))[\w.+-]{1,64}+(?:'[\w.+-]{1,64}+)?(?:@|%40)"
    r"(?:[\w-]{1,63}+\.){1,8}[^\W\d_]{2,24}+"
)
_CARD = re.compile(
    rf"{_NUMBER_START}(?=[2-6])(?:\d{{13,19}}|\d{{4}}([ -])(?:\d{{4}}\1\d{{4}}\1\d{{4}}|\d{{6}}\1\d{{4,5}}))"
    + _NUMBER_END,
    re.ASCII,
)
_PHONE = re.compile(
    rf"{_NUMBER_START}(?:\+[1-9](?:[ .()-]{{0,2}}\d){{7,14}}"  # international
    r"|(?:1[ .-])?(?:\([2-9]\d\d\) ?\d{3}[ .-]?|[2-9]\d\d([ .-])\d{3}\1)\d{4}"  # North American
    r"|\(?0[1-9]\d{0,3}\)?(?: \d{3,4} ?\d{3,4}|(?: \d\d){4})"  # national, with a trunk prefix
    rf"){_NUMBER_END}",
    re.ASCII,
)
_PHONE_NAME = r"(?i:phone|mobile|fax|\btel|\bcell)(?i:[ _-]?(?:numbers?|no)|s)?"
_LOCAL_PHONE = r"\+?\(?\d(?:[ .()-]{0,2}\d){6,14}"
_LABELED_PHONE = re.compile(rf"""({_PHONE_NAME}(?: is)?[\\"' :=.]{{1,12}}+){_LOCAL_PHONE}{_NUMBER_END}""", re.ASCII)
_PHONE_KEY = re.compile(rf"{_PHONE_NAME}\Z")
_PHONE_VALUE = re.compile(_LOCAL_PHONE)
_NUMBER_PREFILTER = r"[0-9](?:[ .()-]{0,2}[0-9]){6}"
_MAX_KEY_SUFFIX_LENGTH = 20


def mask_text(text: str) -> str:
    if "@" in text or "%40" in text:
        text = _EMAIL.sub(MASK, text)
    if compile_prefilter(_NUMBER_PREFILTER)(text):
        text = _CARD.sub(lambda match: MASK if _has_luhn_checksum(match[0]) else match[0], text)
        text = _PHONE.sub(MASK, text)
        text = _LABELED_PHONE.sub(rf"\1{MASK}", text)
    return text


def is_personal_value(key: str, value: object) -> bool:
    """Return whether a JSON value is a card number stored as an integer, or a phone number according to its `key`."""
    if type(value) is int and _CARD.fullmatch(str(value)) and _has_luhn_checksum(str(value)):
        return True
    return bool(_PHONE_KEY.search(key[-_MAX_KEY_SUFFIX_LENGTH:]) and _PHONE_VALUE.fullmatch(str(value)))


def _has_luhn_checksum(number: str) -> bool:
    digits = [int(character) for character in reversed(number) if character.isdigit()]
    return (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0
