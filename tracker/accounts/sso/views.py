"""The views that start and complete a single sign-on.

They import `provider` when they are called, because Authlib would delay the start of every process.
"""

import logging
from collections.abc import Callable
from datetime import timedelta
from functools import wraps

from django.conf import settings
from django.contrib import messages
from django.contrib.auth import login
from django.contrib.auth.decorators import login_not_required
from django.contrib.auth.models import User
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.shortcuts import render
from django.utils.http import url_has_allowed_host_and_scheme
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_GET, require_http_methods

from tracker.accounts import login_tokens
from tracker.accounts.backends import PASSWORDLESS_BACKEND
from tracker.accounts.sso.errors import SignInError
from tracker.accounts.sso.identities import admit_user
from tracker.oidc_config import OidcSettings

logger = logging.getLogger(__name__)

SESSION_LIFETIME = timedelta(hours=12)  # bounds how long a user keeps a role that the provider has withdrawn
LINK_EXPIRED_MESSAGE = "That link no longer works. If you still need one, ask an admin of your project."


def sso_view(view: Callable[[HttpRequest, OidcSettings], HttpResponse]) -> Callable[[HttpRequest], HttpResponse]:
    """Pass the settings to `view`, and show its `SignInError` as a page. Respond 404 if single sign-on is off."""

    @login_not_required
    @never_cache
    @wraps(view)
    def wrapper(request: HttpRequest) -> HttpResponse:
        if settings.OIDC is None:
            raise Http404
        try:
            return view(request, settings.OIDC)
        except SignInError as error:
            logger.warning("Single sign-on failed: %r", error.__cause__ or error)
            return render(request, "accounts/sso_error.html", {"error": error}, status=error.status)

    return wrapper


@require_http_methods(["GET", "POST"])
@sso_view
def sso_login(request: HttpRequest, oidc: OidcSettings) -> HttpResponse:
    """Redirect to the provider. A POST also accepts the link in `token`, or else connects the signed-in account."""
    from tracker.accounts.sso import provider

    next_url = request.GET.get("next", "")
    if not url_has_allowed_host_and_scheme(next_url, allowed_hosts=None):
        next_url = settings.LOGIN_REDIRECT_URL
    intent = provider.Intent(next_url=next_url, token_id=None, user_id=None)
    if secret := request.POST.get("token"):
        token = login_tokens.find_token(secret)
        if token is None:
            raise SignInError(LINK_EXPIRED_MESSAGE)
        intent["token_id"] = token.id
    elif request.method == "POST":
        intent["user_id"] = request.user.pk
    return HttpResponseRedirect(provider.begin_sign_in(request, oidc, intent))


@require_GET
@sso_view
def sso_callback(request: HttpRequest, oidc: OidcSettings) -> HttpResponse:
    """Sign in the user whom the provider has sent back."""
    from tracker.accounts.sso import provider

    intent = provider.find_intent(request)
    if intent is None:
        if request.user.is_authenticated:  # a reload, or the Back button
            return HttpResponseRedirect(settings.LOGIN_REDIRECT_URL)
        raise SignInError(
            f"This sign-in has expired, or was not started in this browser at {settings.PUBLIC_URL}. Start it again."
        )
    profile = provider.complete_sign_in(request, oidc)
    token = None
    if intent["token_id"] and not (token := login_tokens.find_token_by_id(intent["token_id"])):
        raise SignInError(LINK_EXPIRED_MESSAGE)
    account = request.user if isinstance(request.user, User) and request.user.id == intent["user_id"] else None

    login(request, admit_user(profile, oidc.role_rules, token, account), backend=PASSWORDLESS_BACKEND)
    request.session.set_expiry(SESSION_LIFETIME)
    if token:
        login_tokens.mark_used_in(request.session, token.digest)
    if account:
        messages.success(request, f"Your account is connected to {profile.display_name}.")
    return HttpResponseRedirect(intent["next_url"])
