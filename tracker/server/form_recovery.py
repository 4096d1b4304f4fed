"""Leads back to a form's page when its session or CSRF token has expired, or when its URL is opened as a page."""

from pathlib import PurePosixPath
from urllib.parse import urlsplit

from django.conf import settings
from django.contrib import messages
from django.contrib.auth import middleware as auth_middleware
from django.contrib.auth.views import redirect_to_login
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.middleware import csrf
from django.shortcuts import render
from django.urls import is_valid_path
from django.utils.http import escape_leading_slashes

from tracker.server.middleware import Handler

SESSION_ENDED_MESSAGE = "Your session had ended, so nothing was changed. Sign in, and try again."
FORM_EXPIRED_MESSAGE = "That form had expired, so nothing was changed. Try again."


def has_rendered_token(request: HttpRequest) -> bool:
    """Return whether the request's form has a masked token, which `{% csrf_token %}` renders."""
    return bool(len(request.POST.get("csrfmiddlewaretoken", "")) == csrf.CSRF_TOKEN_LENGTH)


def redirect_to_form_page(request: HttpRequest, level: int, message: str) -> HttpResponse:
    messages.add_message(request, level, message)
    return HttpResponseRedirect(_get_form_page_url(request))


class LoginRequiredMiddleware(auth_middleware.LoginRequiredMiddleware):
    """After a rejected POST, logging in leads to the page that has the form."""

    def handle_no_permission(self, request: HttpRequest, view_func: object) -> HttpResponseRedirect:
        if request.method != "POST":
            return redirect_to_login(request.get_full_path())
        if has_rendered_token(request):
            messages.error(request, SESSION_ENDED_MESSAGE)
        return redirect_to_login(_get_form_page_url(request))


def handle_csrf_failure(request: HttpRequest, reason: str = "") -> HttpResponse:
    """Redirect to the form's page if its token is outdated, as it is after a login in another tab. Else return a 403.

    A login without cookies gets the 403 too, since a flash message needs them.
    """
    is_outdated = reason.endswith("from POST incorrect.") or (
        reason == csrf.REASON_NO_CSRF_COOKIE and request.path != settings.LOGIN_URL
    )
    if is_outdated and has_rendered_token(request):
        return redirect_to_form_page(request, messages.ERROR, FORM_EXPIRED_MESSAGE)
    return render(request, "403_csrf.html", {"page_url": _get_form_page_url(request)}, status=403)


def action_url_middleware(get_response: Handler) -> Handler:
    """Redirect a GET of a URL that only accepts POST to the nearest route above it."""

    def middleware(request: HttpRequest) -> HttpResponse:
        response = get_response(request)
        if request.method != "GET" or response.status_code != 405:
            return response
        paths = (f"{parent}{suffix}" for parent in PurePosixPath(request.path).parents for suffix in ("", "/"))
        return HttpResponseRedirect(next(filter(is_valid_path, paths)))

    return middleware


def _get_form_page_url(request: HttpRequest) -> str:
    """Return the path and query of the referrer, or those of `request` if the referrer is not a page of the tracker."""
    referrer = request.headers.get("Referer", "")
    if not referrer.startswith((f"{settings.PUBLIC_URL}/", request.build_absolute_uri("/"))):
        return request.get_full_path()
    url = urlsplit(referrer)._replace(scheme="", netloc="")
    return escape_leading_slashes(url.geturl()) if is_valid_path(url.path) else request.get_full_path()
