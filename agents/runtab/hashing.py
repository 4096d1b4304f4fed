"""Hashes of tool calls: idempotency keys, and the fingerprints that the loop guard compares."""

import hashlib
import os
from typing import Any

import orjson

from runtab.core import redaction

MAX_CANONICAL_DEPTH = 32

# Never sent, so a tracker that receives no content cannot test guesses against a fingerprint.
_FINGERPRINT_KEY = os.urandom(32)


def compute_fingerprint(*parts: bytes) -> str:
    """Return a keyed hash of `parts`, which is comparable only within this process and its forks."""
    return _compute_digest(b"\0".join(parts), _FINGERPRINT_KEY)


def serialize_untruncated(value: Any) -> bytes:
    """Serialize `value` for hashing, with no size limit."""
    if isinstance(value, bytes):
        return value
    try:
        return orjson.dumps(value, repr, orjson.OPT_NON_STR_KEYS)
    except orjson.JSONEncodeError:
        return redaction.serialize_value(value)


def compute_stable_key(*values: Any) -> str:
    """Return a key that is the same for equal `values` in every process."""
    return _compute_digest(ascii(_canonicalize(values)).encode())


def generate_unique_key() -> str:
    return os.urandom(16).hex()


def _compute_digest(data: bytes, key: bytes = b"") -> str:
    return hashlib.blake2b(data, key=key, digest_size=16).hexdigest()


def _canonicalize(value: Any, depth: int = MAX_CANONICAL_DEPTH) -> Any:
    """Sort the keys of dicts and the members of sets, whose order can differ between equal values."""
    if depth and isinstance(value, dict):
        return {key: _canonicalize(value[key], depth - 1) for key in sorted(value, key=ascii)}
    if depth and isinstance(value, list | tuple):
        return [_canonicalize(item, depth - 1) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(ascii, value))
    return value
