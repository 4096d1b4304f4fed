"""What the fast paths share. Each answers the small requests of a frequent route in groups, without Django.

A fast path leaves every request that needs an error message to its view, so the route must be idempotent.
"""

import asyncio
from concurrent.futures import Future
from typing import Any, NamedTuple

from granian.rsgi import Scope

JSON_HEADERS = [("content-type", "application/json"), ("x-content-type-options", "nosniff")]


class RawResponse(NamedTuple):
    content: bytes
    headers: list[tuple[str, str]] = JSON_HEADERS
    status: int = 200


def get_bearer_token(scope: Scope) -> str | None:
    """Return the API key of a POST that has no query string and no compression. Return None for any other request."""
    if scope.method != "POST" or scope.query_string or "content-encoding" in scope.headers:
        return None
    scheme, _, token = scope.headers.get("authorization", "").partition(" ")
    return token if scheme == "Bearer" else None


class Responder:
    """Sends the responses of one fast path. Only the event loop's thread may use it."""

    def __init__(self) -> None:
        self._pending_count = 0

    async def try_send_response(self, future: Future[RawResponse | None], protocol: Any) -> bool:
        """Send the result of `future` through `protocol`. Return False if it is None, and the view must respond.

        A lone request's response is sent by its group's thread, so that the client does not wait for the loop. Under
        load, that would delay the next group.
        """

        def send_response(_: object = None) -> None:
            if not future.exception() and (response := future.result()):
                protocol.write_bytes(response.status, response.headers, response.content)

        if is_alone := self._pending_count == 0:
            future.add_done_callback(send_response)
        self._pending_count += 1
        try:
            has_response = await asyncio.wrap_future(future) is not None
        finally:
            self._pending_count -= 1
        if not is_alone:
            send_response()
        return has_response
