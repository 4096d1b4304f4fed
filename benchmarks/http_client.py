"""A minimal HTTP client, so that load generation takes little CPU from the server on the same machine."""

import asyncio
import re
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from typing import Any

import orjson

from benchmarks.traffic import NATIVE, IngestProtocol, generate_batches

CONNECTION_COUNT = 2
KEEP_ALIVE_TIMEOUT_S = 2

_CONTENT_LENGTH = re.compile(rb"content-length: (\d+)")


class HttpClient(threading.local):
    """A client of a loopback server, with one keep-alive connection for each thread."""

    def __init__(self, port: int, headers: dict[str, str]) -> None:
        self._connection = HTTPConnection("127.0.0.1", port, timeout=120)
        self._headers = headers
        self._last_used_s = 0.0

    def send_request(self, path: str, body: bytes | None = None, content_type: str = "application/json") -> bytes:
        """POST `body`, or GET if there is none, and return the body of the response, which must be a 200."""
        if time.monotonic() - self._last_used_s > KEEP_ALIVE_TIMEOUT_S:  # the server may have closed the connection
            self._connection.close()
        self._connection.request("POST" if body else "GET", path, body, self._headers | {"Content-Type": content_type})
        response = self._connection.getresponse()
        content = response.read()
        self._last_used_s = time.monotonic()
        if response.status != 200:
            raise RuntimeError(f"{path} returned status {response.status}: {content[:300]!r}")
        return content

    def request_json(self, path: str, body: object = None) -> Any:
        return orjson.loads(self.send_request(path, None if body is None else orjson.dumps(body)))

    def post_batches(self, protocol: IngestProtocol, bodies: Iterable[bytes]) -> None:
        """Post `bodies` over `CONNECTION_COUNT` concurrent connections, consuming them lazily."""
        pending_bodies = iter(bodies)
        iterator_lock = threading.Lock()

        def post_until_exhausted(_: int) -> None:
            while True:
                with iterator_lock:
                    body = next(pending_bodies, None)
                if body is None:
                    return
                self.send_request(protocol.path, body, protocol.content_type)

        with ThreadPoolExecutor(CONNECTION_COUNT) as executor:
            list(executor.map(post_until_exhausted, range(CONNECTION_COUNT)))

    def ingest_traffic(self, seed: int, step_count: int, days: float, protocol: IngestProtocol = NATIVE) -> None:
        """Generate and post `step_count` steps, spread over the last `days`."""
        self.post_batches(protocol, map(protocol.encode_batch, generate_batches(seed, step_count, days=days)))


class RuntabClient(HttpClient):
    def __init__(self, tracker: Any, api_key: str = "", port: int = 0) -> None:
        super().__init__(port or tracker.port, {"Authorization": f"Bearer {api_key or tracker.key}"})

    def count_calls(self) -> int:
        """Return the number of model and tool calls in the usage totals, and assert that all are priced."""
        totals = self.request_json("/api/v1/usage")["totals"]
        assert not totals["unpriced_calls"]
        return int(totals["model_calls"] + totals["tool_calls"])


def post_concurrently(tracker: Any, path: str, bodies: Iterable[bytes], connection_count: int) -> list[bytes]:
    """Post `bodies` from one event loop, with one request at a time on each connection. Return the responses."""
    pending_bodies = iter(bodies)
    head = f"POST {path} HTTP/1.1\r\nHost: tracker\r\nAuthorization: Bearer {tracker.key}\r\n".encode()
    responses = []

    async def post_until_exhausted() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", tracker.port)
        for body in pending_bodies:
            writer.write(b"%bContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (head, len(body), body))
            response_head = await reader.readuntil(b"\r\n\r\n")
            assert response_head.startswith(b"HTTP/1.1 200"), response_head
            [length] = _CONTENT_LENGTH.findall(response_head.lower())
            responses.append(await reader.readexactly(int(length)))
        writer.close()

    async def post_all() -> None:
        await asyncio.gather(*(post_until_exhausted() for _ in range(connection_count)))

    asyncio.run(post_all())
    return responses
