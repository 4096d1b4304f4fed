"""Changes and resets passwords, and decides which admin may reset one."""

from collections.abc import Collection

from axes.utils import reset as reset_failed_logins
from django.conf import settings
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError

from tracker.accounts.actors import Actor
from tracker.accounts.login_tokens import create_login_link
from tracker.audit.actions import Action
from tracker.audit.log import record_action
from tracker.db.transactions import write_transaction


def can_use_password(user: User) -> bool:
    return settings.PASSWORD_LOGIN and user.has_usable_password()


def has_identity(user: User) -> bool:
    """Return whether single sign-on is on, and `user` is linked to an identity at its provider."""
    oidc = settings.OIDC
    return oidc is not None and any(identity.issuer == oidc.issuer for identity in user.identities.all())


def uses_only_sso(user: User) -> bool:
    return has_identity(user) and not can_use_password(user)


def get_inviting_project_id(user: User) -> int | None:
    """Return the project that first invited `user`, or None if they have accepted an invitation."""
    if user.last_login or user.has_usable_password():
        return None
    return user.memberships.order_by("id").values_list("project_id", flat=True).first()


def can_reset_password(user: User, admin_project_ids: Collection[int]) -> bool:
    """Return whether an admin of `admin_project_ids` may reset the password of `user`.

    A reset link gives access to the account, so the admin must already have all of the account's permissions, or be
    from the project that was given the link of its open invitation.
    """
    if user.is_superuser:
        return False
    project_ids = user.memberships.values_list("project_id", flat=True)
    return get_inviting_project_id(user) in admin_project_ids or set(project_ids) <= set(admin_project_ids)


def reset_member_password(user: User, actor: Actor, admin_project_ids: Collection[int]) -> str:
    """Call `reset_password` on behalf of an admin of `admin_project_ids`, or raise ValidationError."""
    with write_transaction():
        if uses_only_sso(user):
            raise ValidationError(f"{user.username} signs in with single sign-on, and has no password to reset.")
        if can_reset_password(user, admin_project_ids):
            return reset_password(user, actor)
    if get_inviting_project_id(user):
        raise ValidationError(
            f"Another project invited {user.username} first, and its link serves this project too. "
            "For a new link, ask an admin of that project, or the owner."
        )
    raise ValidationError(
        f"{user.username} has rights beyond your projects. Ask the owner, or run `runtab reset-password` on the server."
    )


def reset_password(user: User, actor: Actor) -> str:
    """Invalidate the password and its sessions, clear any lockout, and return the link that sets a new password."""
    with write_transaction():
        change = "reset the password of" if user.has_usable_password() else "created a new link for"
        record_account_action(user, actor, Action.PASSWORD_RESET, f"{change} {user.username}")
        invalidate_password(user)
        if not user.identities.exists():  # an earlier link may have connected one, which a reset does not remove
            user.link_issuers.all().delete()
        reset_failed_logins(username=user.username)
        return create_login_link(user, choose_password=True, creator_id=actor.user_id)


def invalidate_password(user: User) -> None:
    """Remove the password of `user`, which ends all of their sessions."""
    user.set_unusable_password()
    user.save(update_fields=["password"])


def save_password(user: User) -> None:
    """Store the password that `user` has chosen."""
    with write_transaction():
        user.save(update_fields=["password"])
        record_account_action(user, Actor.from_user(user), Action.PASSWORD_CHANGED, "chose a new password")


def record_account_action(user: User, actor: Actor, action: Action, summary: str) -> None:
    """Record a change to the account of `user` in the audit log of each of their projects."""
    for project_id in user.memberships.values_list("project_id", flat=True):
        record_action(project_id, actor.name, action, summary)
