"""The authentication backend of the sessions that no password started."""

from django.contrib.auth.backends import BaseBackend
from django.contrib.auth.models import User

PASSWORD_BACKEND = "django.contrib.auth.backends.ModelBackend"
PASSWORDLESS_BACKEND = "tracker.accounts.backends.PasswordlessBackend"


class PasswordlessBackend(BaseBackend):
    """Loads the user of a session from single sign-on or a login link, and accepts no credentials.

    Django ends a session whose backend is not configured. So when passwords are off, only these sessions remain.
    """

    def get_user(self, user_id: int) -> User | None:
        return User.objects.filter(id=user_id, is_active=True).first()
