"""An HTTP request, independent of the library that sends it."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from email.parser import BytesHeaderParser

from runtab.core.providers.json_utils import JsonObject, dump_json, parse_json
from runtab.integrations.http.content_encoding import create_decompressor

_DIGEST_HEADERS = frozenset(("content-md5", "content-digest", "digest", "signature", "x-content-sha256"))
_SIGNATURE_SCHEME_PATTERN = re.compile(r"aws4|signature|digest|\S*hmac", re.IGNORECASE)
_BOUNDARY_PATTERN = re.compile(r'boundary="?([^";]+)', re.IGNORECASE)


@dataclass(slots=True)
class HttpRequest:
    method: str
    url: str  # absolute and percent-encoded, with its query string
    headers: dict[str, str]  # with lowercase names
    body: bytes = b""

    @property
    def is_signed(self) -> bool:
        """Whether a header depends on the body, so that another body would invalidate the request."""
        has_signature = _SIGNATURE_SCHEME_PATTERN.match(self.headers.get("authorization", ""))
        return bool(has_signature) or not _DIGEST_HEADERS.isdisjoint(self.headers)

    @property
    def is_multipart(self) -> bool:
        return self.headers.get("content-type", "").lower().startswith("multipart/")

    @property
    def boundary(self) -> bytes:
        """The delimiter of a multipart body's parts, or b"" if there is none."""
        match = _BOUNDARY_PATTERN.search(self.headers["content-type"]) if self.is_multipart else None
        return match[1].encode("latin-1") if match else b""

    def decompress_body(self) -> bytes:
        if "content-encoding" not in self.headers:
            return self.body
        decompress = create_decompressor(self.headers["content-encoding"])
        return (decompress and decompress(self.body)) or self.body  # aiohttp sets the header before it compresses

    def parse_body(self) -> JsonObject | None:
        """Return the fields of a JSON or multipart body, {} for an empty body, and None for any other.

        A multipart field is a string, and a file is an object with `filename`, `content_type` and `content`.
        """
        if not self.body:
            return {}
        body = self.decompress_body()
        if self.is_multipart:
            return _parse_multipart(body, self.boundary) if self.boundary else None
        document = parse_json(body)
        return document if isinstance(document, dict) else None

    def attach_body(self, body: bytes) -> HttpRequest:
        """Return a copy with `body`, which its headers already describe."""
        return HttpRequest(self.method, self.url, self.headers, body)

    def replace_body(self, body: bytes) -> HttpRequest:
        """Return a copy with `body`, and its Content-Length."""
        headers = self.headers | {"content-length": str(len(body))}
        headers.pop("transfer-encoding", None)
        return HttpRequest(self.method, self.url, headers, body)


def normalize_headers(items: Iterable[tuple[str | bytes, object]]) -> dict[str, str]:
    """Return header `items` as strings, by lowercase name. The values of a repeated header are joined by commas."""
    headers: dict[str, str] = {}
    for raw_name, raw_value in items:
        name = (raw_name.decode("latin-1") if isinstance(raw_name, bytes) else str(raw_name)).lower()
        value = raw_value.decode("latin-1") if isinstance(raw_value, bytes) else str(raw_value)
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


def set_json_fields(body: bytes, document: JsonObject, fields: JsonObject) -> bytes:
    """Return the JSON `body`, whose parsed form is `document`, with the top-level `fields` set."""
    if document and document.keys().isdisjoint(fields):
        return body.rstrip().removesuffix(b"}") + b"," + dump_json(fields).removeprefix(b"{")
    # Parsed again with `json`, because orjson turns an integer over 64 bits into a float.
    return json.dumps(json.loads(body) | fields).encode()


def _parse_multipart(body: bytes, boundary: bytes) -> JsonObject:
    fields: JsonObject = {}
    for part in (b"\r\n" + body).split(b"\r\n--" + boundary)[1:-1]:
        header_bytes, _, content = part.removeprefix(b"\r\n").partition(b"\r\n\r\n")
        headers = BytesHeaderParser().parsebytes(header_bytes)
        name = str(headers.get_param("name", "", "content-disposition"))
        if (filename := headers.get_filename()) is None:
            fields[name] = content.decode(errors="replace")
        else:
            fields[name] = {
                "filename": filename,
                "content_type": headers.get_content_type(),
                "content": content,
            }
    return fields
