"""Reads a request's body, and decompresses it so that its call can be parsed and capped."""

import gzip
import zlib
from collections.abc import Awaitable, Callable, Mapping
from compression import zstd
from io import BytesIO
from typing import Any

from runtab.gateway.errors import GatewayError

type Receive = Callable[[], Awaitable[Mapping[str, Any]]]

MAX_BODY_BYTES = 128 * 2**20

_DECOMPRESSORS: dict[str, Callable[[bytes, int], bytes]] = {
    "gzip": lambda body, max_bytes: gzip.GzipFile(fileobj=BytesIO(body)).read(max_bytes),
    "deflate": lambda body, max_bytes: zlib.decompressobj().decompress(body, max_bytes),
    "zstd": lambda body, max_bytes: zstd.ZstdFile(BytesIO(body)).read(max_bytes),
}


async def read_body(receive: Receive, content_encoding: str) -> bytes | None:
    """Return the decoded body from the ASGI callable `receive`, or None if the caller has disconnected."""
    body = bytearray()
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            return None
        body += message.get("body", b"")
        _check_size(len(body))
        if not message.get("more_body"):
            return _decompress_body(bytes(body), content_encoding.strip().lower())


def _decompress_body(body: bytes, content_encoding: str) -> bytes:
    if not body or content_encoding in ("", "identity"):
        return body
    if content_encoding not in _DECOMPRESSORS:
        message = f"A request's Content-Encoding must be one of {', '.join(_DECOMPRESSORS)}."
        raise GatewayError(415, "unsupported_encoding", message)
    try:
        body = _DECOMPRESSORS[content_encoding](body, MAX_BODY_BYTES + 1)
    except EOFError, OSError, zlib.error, zstd.ZstdError:
        raise GatewayError(400, "invalid_body", f"The request's body is not valid {content_encoding}.") from None
    _check_size(len(body))
    return body


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        raise GatewayError(413, "body_too_large", f"A request's body must be at most {MAX_BODY_BYTES:,} bytes.")
