"""The ways to sign in, for the login pages and the account menu."""

from collections.abc import Callable
from functools import partial
from typing import Any

from django.conf import settings
from django.contrib.auth.models import User
from django.http import HttpRequest
from django.urls import reverse

from tracker.accounts.passwords import can_use_password, has_identity


def sign_in_methods(request: HttpRequest) -> dict[str, Any]:
    """`sso_url` is empty if single sign-on is off. It is absolute, since the provider returns to the public URL."""

    def check_user(predicate: Callable[[User], bool]) -> bool:
        return isinstance(request.user, User) and predicate(request.user)

    return {
        "password_login": settings.PASSWORD_LOGIN,
        "sso_url": settings.PUBLIC_URL + reverse("sso_login") if settings.OIDC else "",
        "has_password": partial(check_user, can_use_password),
        "has_identity": partial(check_user, has_identity),
    }
