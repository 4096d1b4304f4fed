"""Hashes request bodies, of which each mostly repeats the previous one because an agent resends its history."""

from hashlib import sha256
from typing import NamedTuple

CHUNK_BYTES = 8192


class _Chunk(NamedTuple):
    data: bytes
    digest: bytes  # of the body up to the end of this chunk


class PrefixHasher:
    """Hashes only the chunks after the prefix that a body shares with the previous one. It is thread-safe."""

    def __init__(self) -> None:
        self._chunks: list[_Chunk] = []

    def hash_body(self, body: bytes) -> bytes:
        """Return a digest that depends on `body` alone."""
        chunks: list[_Chunk] = []
        offset = 0
        for chunk in self._chunks:
            if len(chunk.data) < CHUNK_BYTES or not body.startswith(chunk.data, offset):
                break
            chunks.append(chunk)
            offset += CHUNK_BYTES
        digest = chunks[-1].digest if chunks else sha256().digest()
        for start in range(offset, len(body), CHUNK_BYTES):
            data = body[start : start + CHUNK_BYTES]
            digest = sha256(digest + data).digest()
            chunks.append(_Chunk(data, digest))
        self._chunks = chunks
        return digest
