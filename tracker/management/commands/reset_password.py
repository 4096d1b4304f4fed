from django.conf import settings
from django.contrib.auth.models import User
from django.core.management.base import CommandError

from tracker.accounts.actors import OPERATOR
from tracker.accounts.passwords import reset_password
from tracker.management.account_command import AccountCommand


class Command(AccountCommand):
    help = "Invalidate an account's password and sessions, clear its lockout, and print a link that sets a new one."

    def create_link(self, user: User) -> str:
        if not settings.PASSWORD_LOGIN:
            raise CommandError("RUNTAB_PASSWORD_LOGIN is off. `runtab login-link` signs an account in without one.")
        return reset_password(user, OPERATOR)
