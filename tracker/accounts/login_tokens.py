"""Single-use links that create the owner's account, log a user in, or set a password."""

import secrets
from datetime import timedelta

from django.conf import settings
from django.contrib.auth.models import User
from django.contrib.sessions.backends.base import SessionBase
from django.db.models import QuerySet
from django.utils import timezone

from tracker.accounts.api_keys import hash_secret
from tracker.accounts.models import LoginToken
from tracker.db.transactions import write_transaction

LIFETIME = timedelta(days=7)
_DIGEST_SESSION_KEY = "login_link_digest"


def create_login_link(
    user: User, *, choose_password: bool = False, creator_id: int | None = None, lifetime: timedelta = LIFETIME
) -> str:
    """Return a URL that logs `user` in once. Their earlier links are invalidated.

    With `choose_password`, they must first choose a password, or connect the account to single sign-on.
    """
    purpose = LoginToken.Purpose.CHOOSE_PASSWORD if choose_password else LoginToken.Purpose.SIGN_IN
    with write_transaction():
        user.login_tokens.all().delete()
        return _create_link(purpose, user, creator_id, lifetime)


def create_owner_link() -> str:
    """Return a URL that creates the owner's account. Each server start prints one, and using one invalidates all."""
    with write_transaction():
        return _create_link(LoginToken.Purpose.CREATE_OWNER, None, None, LIFETIME)


def has_owner() -> bool:
    """Return whether a superuser exists. Other accounts can exist before one, since an admin key can invite them."""
    return User.objects.filter(is_superuser=True).exists()


def find_token(secret: str) -> LoginToken | None:
    """Return the token with this `secret`, if it is still valid."""
    return _get_valid_tokens().filter(digest=hash_secret(secret)).first()


def find_token_by_id(token_id: int) -> LoginToken | None:
    return _get_valid_tokens().filter(id=token_id).first()


def has_valid_link(user: User) -> bool:
    return _get_valid_tokens().filter(user=user).exists()


def consume_token(token: LoginToken) -> bool:
    """Delete `token` and all others of the same user. Among concurrent requests, exactly one gets True."""
    with write_transaction():
        deleted_count, _ = LoginToken.objects.filter(user=token.user).delete()
    return deleted_count > 0


def mark_used_in(session: SessionBase, digest: str) -> None:
    session[_DIGEST_SESSION_KEY] = digest


def was_used_in(session: SessionBase, secret: str) -> bool:
    """Return whether the link with this `secret` started `session`, in which case opening it again is no error."""
    return session.get(_DIGEST_SESSION_KEY) == hash_secret(secret)


def _get_valid_tokens() -> QuerySet[LoginToken]:
    tokens = LoginToken.objects.filter(expires_at__gt=timezone.now())
    return tokens.exclude(purpose=LoginToken.Purpose.CREATE_OWNER) if has_owner() else tokens


def _create_link(purpose: str, user: User | None, creator_id: int | None, lifetime: timedelta) -> str:
    secret = secrets.token_urlsafe(32)
    now = timezone.now()
    LoginToken.objects.filter(expires_at__lte=now).delete()
    LoginToken.objects.create(
        purpose=purpose, user=user, created_by_id=creator_id, digest=hash_secret(secret), expires_at=now + lifetime
    )
    return f"{settings.PUBLIC_URL}/welcome/{secret}"
