"""JSON responses, and the responses to overload and to a database outage."""

import logging
from collections.abc import Callable

import orjson
from django.db import InterfaceError, OperationalError
from django.http import HttpResponse

logger = logging.getLogger(__name__)

# The exceptions that mean the database is down or its write lock timed out, so that a retry can succeed.
DATABASE_UNAVAILABLE_ERRORS = (InterfaceError, OperationalError)
DATABASE_UNAVAILABLE_MESSAGE = "The database is busy or unavailable."
INVALID_API_KEY_MESSAGE = "Send a valid API key as `Authorization: Bearer KEY`."


class OverloadedError(Exception):
    """The request would exceed a limit on memory or concurrency. It is safe to retry."""


def build_json_response(body: object, status: int = 200) -> HttpResponse:
    """Return `body` as a JSON response. A `bytes` body is taken to be JSON already, and is sent unchanged."""
    content = body if isinstance(body, bytes) else orjson.dumps(body, option=orjson.OPT_UTC_Z)
    return HttpResponse(content, content_type="application/json", status=status)


def build_error_response(message: str, status: int) -> HttpResponse:
    """Return the API's error format, `{"detail": message}`."""
    # The message can quote request text with a lone surrogate, which orjson rejects.
    return build_json_response({"detail": message.encode(errors="replace").decode()}, status)


def build_database_unavailable_response(
    error: Exception,
    build_response: Callable[[str, int], HttpResponse] = build_error_response,
    retry_after_s: int = 1,
) -> HttpResponse:
    """Log `error`, and return the result of `build_retry_response`."""
    logger.error("The database is unavailable: %s", error)
    return build_retry_response(DATABASE_UNAVAILABLE_MESSAGE, build_response, retry_after_s)


def build_retry_response(
    message: str, build_response: Callable[[str, int], HttpResponse] = build_error_response, retry_after_s: int = 1
) -> HttpResponse:
    """Return a 503 with `Retry-After`. Clients retry a 503, but drop their data on a 500.

    `build_response(message, status)` formats the body, for endpoints that do not use the API's error format.
    """
    response = build_response(message, 503)
    response["Retry-After"] = str(retry_after_s)
    return response
