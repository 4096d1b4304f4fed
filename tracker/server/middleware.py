"""Middleware that selects the handler of a request, and that deals with database outages."""

import select
from collections.abc import Callable
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.template.loader import render_to_string
from django.utils.deprecation import MiddlewareMixin

from tracker.common.http import DATABASE_UNAVAILABLE_ERRORS, build_database_unavailable_response
from tracker.db import sql
from tracker.server.api_handler import handle_api_request, is_api_request

type Handler = Callable[[HttpRequest], HttpResponse]

PAGE_RETRY_AFTER_S = 5


def close_stale_connection() -> None:
    """Close a connection that PostgreSQL has terminated, so that no request fails after a database restart."""
    database = sql.get_connection()
    driver_connection = database.connection
    if database.vendor == "postgresql" and driver_connection and not driver_connection.closed:
        # An idle connection is readable only if the server has terminated it. Polling needs no round trip.
        poller = select.poll()
        poller.register(driver_connection, select.POLLIN)
        if poller.poll(0):
            database.close()


def stale_connection_middleware(get_response: Handler) -> Handler:
    def middleware(request: HttpRequest) -> HttpResponse:
        close_stale_connection()
        return get_response(request)

    return middleware


def api_fast_path_middleware(handle_page_request: Handler) -> Handler:
    """Send API requests to `handle_api_request`, and all others to the rest of the middleware chain."""

    def middleware(request: HttpRequest) -> HttpResponse:
        handler = handle_api_request if is_api_request(request) else handle_page_request
        return handler(request)

    return middleware


class DatabaseOutageMiddleware(MiddlewareMixin):
    """Responds with a 503 page while the database is unavailable."""

    def process_view(self, request: HttpRequest, *_: Any) -> HttpResponse | None:
        try:
            # Load the user here, because an error in later middleware would not reach `process_exception`.
            bool(request.user)
        except DATABASE_UNAVAILABLE_ERRORS as error:
            return self.process_exception(request, error)
        return None

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        if not isinstance(error, DATABASE_UNAVAILABLE_ERRORS):
            return None
        return build_unavailable_page(error)


def build_unavailable_page(error: Exception) -> HttpResponse:
    return build_database_unavailable_response(error, _render_unavailable_page, PAGE_RETRY_AFTER_S)


def _render_unavailable_page(message: str, status: int) -> HttpResponse:
    # Rendered without the request, because the context processors query the database.
    return HttpResponse(render_to_string("accounts/unavailable.html"), status=status)
