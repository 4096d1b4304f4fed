"""A key's fingerprint: an identifier that both the SDK and the tracker can compute, and that grants no access."""

import hashlib


def compute_from_key(api_key: str) -> str:
    return compute_from_digest(hashlib.sha256(api_key.encode(errors="replace")).hexdigest())


def compute_from_digest(digest: str) -> str:
    """`digest` is the hexadecimal SHA-256 of the key, which is what the tracker stores."""
    return hashlib.sha256(digest.encode()).hexdigest()[:32]
