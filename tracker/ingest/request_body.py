"""Reads, decompresses and parses a request body within size limits, for endpoints that bypass Ninja's parsing."""

import re
import zlib
from contextlib import suppress
from typing import Any

import pydantic_core
from django.http import HttpRequest
from ninja.errors import HttpError
from pydantic import TypeAdapter

MAX_BODY_BYTES = 64 * 2**20  # both as sent and after decompression
# A parsed object or list takes about 100 times the two bytes of its JSON. Brackets inside strings also count, because
# JSON in attribute values is parsed too.
MAX_JSON_CONTAINERS = 4_000_000
MAX_COMPRESSED_STREAMS = 100_000

_INPUT_CHUNK_BYTES = 64 * 1024  # zlib copies the remaining input at the end of each stream
_WINDOW_BITS_BY_ENCODING = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
# Group 1 is valid: an escaped backslash or a complete surrogate pair. Any other match is a lone surrogate.
_SURROGATE_ESCAPE = re.compile(r"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f]\w\w", re.IGNORECASE)


def read_body(request: HttpRequest, max_bytes: int = MAX_BODY_BYTES) -> bytes:
    """Return the decompressed body. Raise `HttpError` if it exceeds a limit or cannot be decompressed."""
    body = request.read(max_bytes + 1)
    encoding = request.META.get("HTTP_CONTENT_ENCODING", "identity").strip().lower()
    if encoding != "identity" and len(body) <= max_bytes:
        body = _decompress_body(body, encoding, max_bytes)
    if len(body) > max_bytes:
        limit = f"{max_bytes // 2**20} MiB" if max_bytes >= 2**20 else f"{max_bytes:,} bytes"
        raise HttpError(413, f"The body is over {limit}. Send smaller batches.")
    return body


def check_container_count(body: bytes) -> None:
    """Raise `HttpError` if parsing `body` could take too much memory."""
    if len(body) > MAX_JSON_CONTAINERS and body.count(b"{") + body.count(b"[") > MAX_JSON_CONTAINERS:
        raise HttpError(413, f"The body contains over {MAX_JSON_CONTAINERS:,} objects and lists. Send smaller batches.")


def _decompress_body(body: bytes, encoding: str, max_bytes: int) -> bytes:
    """Decompress one or more concatenated streams, such as the members of a gzip file.

    The result has at most one byte more than `max_bytes`, so that the caller can detect an oversized body.
    """
    if encoding not in _WINDOW_BITS_BY_ENCODING:
        raise HttpError(415, f"Content-Encoding must be gzip, deflate or identity, got {encoding[:50]!r}.")
    window_bits = _WINDOW_BITS_BY_ENCODING[encoding]
    decompressor = zlib.decompressobj(window_bits)
    parts = []
    remaining_bytes = max_bytes + 1
    stream_count = 1
    offset = 0
    while offset < len(body) and remaining_bytes:
        if decompressor.eof:
            stream_count += 1
            if stream_count > MAX_COMPRESSED_STREAMS:
                raise HttpError(413, f"The body contains over {MAX_COMPRESSED_STREAMS:,} {encoding} streams.")
            decompressor = zlib.decompressobj(window_bits)
        chunk = body[offset : offset + _INPUT_CHUNK_BYTES]
        try:
            parts.append(decompressor.decompress(chunk, remaining_bytes))
        except zlib.error as error:
            raise HttpError(400, f"The body is not valid {encoding}: {error}") from error
        remaining_bytes -= len(parts[-1])
        offset += len(chunk) - len(decompressor.unused_data)
    if remaining_bytes and not decompressor.eof:
        raise HttpError(400, f"The body is not a complete {encoding} stream.")
    return b"".join(parts)


def parse_json(body: bytes) -> Any:
    """Parse JSON leniently: NaN is accepted, and invalid UTF-8 and lone surrogates become U+FFFD.

    Such a value can then invalidate only the step that contains it, not the whole batch.
    """
    with suppress(ValueError):
        return pydantic_core.from_json(body)
    text = _SURROGATE_ESCAPE.sub(lambda match: match[1] or "\ufffd", body.decode("utf-8-sig", "replace"))
    try:
        return pydantic_core.from_json(text)
    except ValueError as error:
        raise HttpError(400, f"The body is not valid JSON: {error}") from error


def build_openapi_request_body(body_type: type) -> dict[str, Any]:
    """Return the `openapi_extra` that documents `body_type` as the body of an endpoint that calls `read_body`."""
    schema = TypeAdapter(body_type).json_schema()
    definitions = schema.pop("$defs", {})
    content = {"application/json": {"schema": _inline_references(schema, definitions)}}
    return {"requestBody": {"required": True, "content": content}}


def _inline_references(node: Any, definitions: dict[str, Any]) -> Any:
    """Replace each `$ref` in a JSON Schema with the definition that it refers to."""
    match node:
        case {"$ref": str(reference)}:
            return _inline_references(definitions[reference.rpartition("/")[2]], definitions)
        case dict():
            return {key: _inline_references(value, definitions) for key, value in node.items()}
        case list():
            return [_inline_references(item, definitions) for item in node]
    return node
