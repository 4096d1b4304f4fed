"""Runs each submission of a form once. A double click or a reload gets the result of the first request."""

import logging
from typing import TypedDict

from django.conf import settings
from django.contrib import messages
from django.contrib.sessions.backends.db import SessionStore
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.cache import add_never_cache_headers

from tracker.common.http import DATABASE_UNAVAILABLE_ERRORS
from tracker.common.timestamps import HOUR_US, SECOND_US, now_us
from tracker.server.form_recovery import has_rendered_token, redirect_to_form_page
from tracker.server.middleware import Handler, build_unavailable_page
from tracker.submissions.store import SubmissionStore

logger = logging.getLogger(__name__)

# How long after the first request its response is replayed. A page is posted again by a reload. A form that redirects
# is posted again by a double click or, later, after the Back button, when the user must learn that nothing was done.
PAGE_REPLAY_US = HOUR_US
REDIRECT_REPLAY_US = 10 * SECOND_US

ALREADY_SUBMITTED_MESSAGE = "That form was already submitted, so nothing was done again."
UNFINISHED_MESSAGE = "That form was already submitted, and has not finished. Reload this page to check its result."


class Result(TypedDict):
    """A response, with the changes that its request made to the browser's state."""

    finished_us: int
    status: int
    headers: dict[str, str]
    content: str
    set_cookies: list[str]
    messages: list[tuple[int, str]]  # the level and text of each flash message for the next page
    session_key: str
    # The session and CSRF cookies before and after the response, since logging in changes both.
    credentials: list[list[str]]


def single_submission_middleware(get_response: Handler) -> Handler:
    """This must precede the CSRF and login checks, which would reject the repeat of a request that logged in."""

    def middleware(request: HttpRequest) -> HttpResponse:
        if request.method != "POST" or not has_rendered_token(request):
            return get_response(request)
        store = SubmissionStore(request)
        try:
            if submission := store.claim_or_wait():
                if not submission.encrypted_result:
                    return redirect_to_form_page(request, messages.WARNING, UNFINISHED_MESSAGE)
                return _respond_to_repeat(request, store.decrypt_result(submission))
        except DATABASE_UNAVAILABLE_ERRORS as error:
            return build_unavailable_page(error)
        response = get_response(request)
        try:
            if response.status_code < 400 and not response.streaming and request.user.is_authenticated:
                store.save_result(_capture_result(request, response))
            else:
                store.release_claim()
        except DATABASE_UNAVAILABLE_ERRORS as error:  # the response can hold the only copy of a secret
            logger.error("The result of a form was not stored: %s", error)
        return response

    return middleware


def _capture_result(request: HttpRequest, response: HttpResponse) -> Result:
    if request.session.modified:
        request.session.save()  # a waiting repeat loads it before `SessionMiddleware` has saved it
    session_key = request.session.session_key or ""
    flash_messages = _pop_messages(request) if "Location" in response else []
    _add_messages(request, flash_messages)
    return Result(
        finished_us=now_us(),
        status=response.status_code,
        headers=dict(response.headers),
        content=response.text,
        set_cookies=[cookie.OutputString() for cookie in response.cookies.values()],
        messages=flash_messages,
        session_key=session_key,
        credentials=[_get_credentials(request), [session_key, request.META.get("CSRF_COOKIE", "")]],
    )


def _respond_to_repeat(request: HttpRequest, result: Result) -> HttpResponse:
    """Replay `result` if it is recent, and `request` is from the same browser, whose session has not ended."""
    location = result["headers"].get("Location")
    max_age_us = REDIRECT_REPLAY_US if location else PAGE_REPLAY_US
    is_recent = now_us() - result["finished_us"] <= max_age_us
    session = SessionStore(result["session_key"])
    if not (is_recent and _get_credentials(request) in result["credentials"] and session.keys()):
        return redirect_to_form_page(request, messages.WARNING, ALREADY_SUBMITTED_MESSAGE)

    request.session = session
    session.modified = True  # sets its cookie
    _add_messages(request, _pop_messages(request) + result["messages"])
    response = HttpResponseRedirect(location) if location else HttpResponse(result["content"])
    response.status_code = result["status"]
    for name, value in result["headers"].items():
        response[name] = value
    for set_cookie in result["set_cookies"]:
        response.cookies.load(set_cookie)
    add_never_cache_headers(response)
    return response


def _get_credentials(request: HttpRequest) -> list[str]:
    return [request.COOKIES.get(name, "") for name in (settings.SESSION_COOKIE_NAME, settings.CSRF_COOKIE_NAME)]


def _pop_messages(request: HttpRequest) -> list[tuple[int, str]]:
    return [(message.level, str(message)) for message in messages.get_messages(request)]


def _add_messages(request: HttpRequest, flash_messages: list[tuple[int, str]]) -> None:
    """Add each distinct one of `flash_messages`."""
    for level, text in dict.fromkeys((level, text) for level, text in flash_messages):
        messages.add_message(request, level, text)
