from datetime import timedelta

from django.contrib.auth.models import User

from tracker.accounts.actors import OPERATOR
from tracker.accounts.login_tokens import create_login_link
from tracker.accounts.passwords import record_account_action
from tracker.audit.actions import Action
from tracker.db.transactions import write_transaction
from tracker.management.account_command import AccountCommand

LIFETIME = timedelta(minutes=15)


class Command(AccountCommand):
    help = "Print a link that signs an account in once, within 15 minutes, with no password or identity provider."

    def create_link(self, user: User) -> str:
        with write_transaction():
            summary = f"created a login link for {user.username}"
            record_account_action(user, OPERATOR, Action.LOGIN_LINK_CREATED, summary)
            return create_login_link(user, lifetime=LIFETIME)
