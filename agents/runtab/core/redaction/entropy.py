"""Distinguishes a randomly generated token from words, identifiers, dates and versions."""

import binascii
import re

MIN_RANDOM_LENGTH = 12
MIN_LONG_LENGTH = 16  # a token of only letters or only hexadecimal digits needs this many to be recognizable

# A change of character class. Random text has one every two or three characters, and camelCase one for each word.
_CLASS_CHANGE = re.compile(r"[a-z](?=[A-Z0-9])|[A-Z](?=[0-9]|[A-Z][a-z])|[0-9](?=[A-Za-z])")
_WORD = re.compile(r"[A-Z]?[a-z]{3,}|[A-Z]{4,}")
_CAPITALIZED_WORD = re.compile(r"[A-Z][a-z]{3,}")
_LONG_ALPHANUMERIC_RUN = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*+[0-9]++[A-Za-z]++[0-9])[A-Za-z0-9]{20}")
_CONSONANT_RUN = re.compile(r"[b-df-hj-np-tv-xz]{4}", re.IGNORECASE)
_VOWEL = re.compile(r"[aeiouy]", re.IGNORECASE)
_HEXADECIMAL = re.compile(r"(?:0x)?[0-9a-f-]+", re.IGNORECASE)  # also matches a UUID
_PREFIXED_ID = re.compile(r"(?:[a-z]+_)+[A-Za-z0-9]+|(?:[a-z]+-)+[A-Za-z0-9]+|.*/.*[/.][a-z]{2,}(?:/.*)?")
_DATE_OR_NUMBER = re.compile(r"\d{4}-?\d\d-?\d\d(?:T[\d.Z+-]*)?|v?[\d.]+(?:[eE][+-]?\d{1,3})?")


def is_high_entropy(token: str) -> bool:
    """Return whether `token` looks randomly generated."""
    length = len(token)
    if length < MIN_RANDOM_LENGTH or not token.isascii() or _DATE_OR_NUMBER.fullmatch(token):
        return False
    if _HEXADECIMAL.fullmatch(token):
        return length >= MIN_LONG_LENGTH
    if sum(map(len, _CAPITALIZED_WORD.findall(token))) > length * 0.8:
        return False
    change_count = len(_CLASS_CHANGE.findall(token))
    if any(map(str.isdigit, token)):
        return change_count >= max(3, length / 6) or bool(_LONG_ALPHANUMERIC_RUN.search(token))
    if is_basic_credentials(token):
        return True
    if length < MIN_LONG_LENGTH:
        return False
    if token.isalpha() and len(_VOWEL.findall(token)) < length * 0.28 and _CONSONANT_RUN.search(token):
        return True
    return change_count >= length / 5 and sum(map(len, _WORD.findall(token))) < length * 0.75


def is_id_or_hash(token: str) -> bool:
    """Return whether `token` has the format of a hash, a UUID, a path, or an id with a prefix."""
    return bool(_HEXADECIMAL.fullmatch(token)) or is_prefixed_id(token)


def is_prefixed_id(token: str) -> bool:
    """Return whether `token` has the format of a path, or of an id with a prefix such as `call_`."""
    return bool(_PREFIXED_ID.fullmatch(token))


def is_password_like(token: str) -> bool:
    """Return whether `token` mixes letters and digits as a chosen password does."""
    has_both = any(map(str.isdigit, token)) and any(map(str.isalpha, token))
    return (
        has_both and len(token) >= 6 and not token.startswith(("/", "~", "$")) and not _DATE_OR_NUMBER.fullmatch(token)
    )


def is_basic_credentials(token: str) -> bool:
    """Return whether `token` is `user:password` in base64."""
    try:
        decoded = binascii.a2b_base64(token).decode()
    except ValueError:
        return False
    return ":" in decoded
