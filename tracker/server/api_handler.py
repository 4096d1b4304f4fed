"""The request handler of the API, OTLP, `/healthz` and `/metrics`.

These endpoints authenticate by API key, so they have their own handler instead of `settings.PAGE_MIDDLEWARE`. They
never set a cookie or redirect, and they report errors as JSON.
"""

from collections.abc import Callable
from functools import lru_cache

from django.core.exceptions import BadRequest, RequestDataTooBig, SuspiciousOperation
from django.http import Http404, HttpRequest, HttpResponse
from django.urls import resolve
from ninja.errors import HttpError

from tracker.common.http import (
    DATABASE_UNAVAILABLE_ERRORS,
    OverloadedError,
    build_database_unavailable_response,
    build_error_response,
    build_retry_response,
)

API_PATH_PREFIXES = ("/api/", "/v1/", "/healthz", "/metrics")
API_DOCS_PATH = "/api/v1/docs"  # an HTML page

_resolve_path = lru_cache(maxsize=64)(resolve)


def is_api_request(request: HttpRequest) -> bool:
    return request.path_info.startswith(API_PATH_PREFIXES) and request.path_info != API_DOCS_PATH


def handle_api_request(request: HttpRequest) -> HttpResponse:
    """Call the view of `request`, and convert the exceptions that it raises to JSON responses."""
    try:
        match = request.resolver_match = _resolve_path(request.path_info)
        view: Callable[..., HttpResponse] = match.func
        response = view(request, *match.args, **match.kwargs)
    except Http404:
        response = build_error_response(f"There is no such endpoint. {API_DOCS_PATH} lists them.", 404)
    except HttpError as error:
        response = build_error_response(error.message, error.status_code)
    except RequestDataTooBig:
        response = build_error_response("The body is too large.", 413)
    except (BadRequest, SuspiciousOperation) as error:
        response = build_error_response(str(error), 400)
    except OverloadedError as error:
        response = build_retry_response(str(error))
    except DATABASE_UNAVAILABLE_ERRORS as error:
        response = build_database_unavailable_response(error)
    response["X-Content-Type-Options"] = "nosniff"
    return response
