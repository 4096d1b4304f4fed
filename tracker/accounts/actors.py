"""Who makes a change to keys, members or projects."""

from typing import NamedTuple

from django.contrib.auth.models import User

from tracker.audit.log import OPERATOR_ACTOR


class Actor(NamedTuple):
    name: str  # as the audit log shows it
    # The account responsible for the keys and links that this actor creates. For a key, it is the key's creator.
    user_id: int | None = None
    is_operator: bool = False  # the server's operator, or a key that they created

    @classmethod
    def from_user(cls, user: User) -> Actor:
        return cls(user.username, user.id)


OPERATOR = Actor(OPERATOR_ACTOR, is_operator=True)
SINGLE_SIGN_ON = Actor("single sign-on")
