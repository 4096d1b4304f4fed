"""Reads a response from the tracker."""

from http.client import HTTPException, HTTPResponse

MAX_HEADER_BYTES = 64 * 1024
STATUSES_WITHOUT_BODY = (204, 304)


class HeaderlessResponse(HTTPResponse):
    """A response that keeps only the headers that delimit its body.

    `HTTPResponse` passes its headers through the email parser, which takes longer than the rest of a request.
    """

    def begin(self) -> None:
        """Read the status line and the headers, after those of any interim response."""
        self.status = 100
        while self.status < 200:
            version, self.status, _ = self._read_status()  # type: ignore[attr-defined]
            headers = self._read_headers()

        self.chunked = headers.get(b"transfer-encoding") == b"chunked"
        self.chunk_left = None
        self.length = None
        if self.status in STATUSES_WITHOUT_BODY:
            self.length = 0
        elif not self.chunked and (length := headers.get(b"content-length")):
            if not length.isdigit() or len(length) > 20:
                raise HTTPException(f"the response has an invalid Content-Length: {length[:50]!r}")
            self.length = int(length)
        is_delimited = self.chunked or self.length is not None
        self.will_close = not is_delimited or version != "HTTP/1.1" or b"close" in headers.get(b"connection", b"")

    def _read_headers(self) -> dict[bytes, bytes]:
        """Return the names and values in lowercase."""
        headers = {}
        remaining_bytes = MAX_HEADER_BYTES
        while (line := self.fp.readline(remaining_bytes)) not in (b"\r\n", b"\n"):
            if not line:
                raise HTTPException(f"the response's headers are incomplete, or exceed {MAX_HEADER_BYTES:,} bytes")
            remaining_bytes -= len(line)
            name, _, value = line.lower().partition(b":")
            headers[name] = value.strip()
        return headers
