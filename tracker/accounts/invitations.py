"""Invites members, and decides which invitations need a link of their own.

Whoever is given the link that sets up an account can use it themselves, and keep the password. So a project admits an
existing account at once only if each such issuer is one of its admins. Otherwise the membership is pending, until the
account opens a link that the project's own admin has passed on.
"""

import secrets
from collections.abc import Collection
from typing import NamedTuple

from django.conf import settings
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.utils import timezone

from tracker.accounts import members, passwords
from tracker.accounts.actors import Actor
from tracker.accounts.api_keys import hash_secret
from tracker.accounts.login_tokens import LIFETIME, create_login_link, has_valid_link
from tracker.accounts.models import JoinToken, LinkIssuer, Member
from tracker.accounts.project_lock import lock_project
from tracker.accounts.validators import clean_username
from tracker.audit.actions import Action
from tracker.audit.log import record_action
from tracker.db.transactions import write_transaction


class Invitation(NamedTuple):
    member: Member
    link: str | None  # the URL at which its user accepts it


def invite_member(
    project_id: int, username: str, role: str, actor: Actor, admin_project_ids: Collection[int]
) -> Invitation:
    """Add a user to a project, and create the account if it does not exist.

    An account with no way to sign in gets a link, if an admin of `admin_project_ids` may have one. An earlier link
    stays valid, and serves this project too unless the membership is pending.
    """
    username = clean_username(username)
    with lock_project(project_id):
        user = members.find_user(username) or User.objects.create_user(username)
        _lock_account(user)
        if members.get_project_members(project_id).filter(user=user).exists():
            raise ValidationError(f"{username} is already a member of this project.")
        if _has_outside_issuer(user, project_id):
            member = Member.objects.create(project_id=project_id, user=user, role=role, is_pending=True)
            record_action(project_id, actor.name, Action.MEMBER_ADDED, f"invited {user.username} with the {role} role")
            return Invitation(member, _create_join_link(member, actor))
        member = members.add_member(project_id, user, role, actor)
        if _has_credentials(user) or not passwords.can_reset_password(user, admin_project_ids):
            return Invitation(member, None)
        _record_issuer(user, actor, admin_project_ids)
        return Invitation(member, create_login_link(user, choose_password=True, creator_id=actor.user_id))


def create_member_link(member: Member, actor: Actor, admin_project_ids: Collection[int]) -> str:
    """Return a link that accepts a pending membership, or else resets the password. Raises ValidationError."""
    user = member.user
    with write_transaction():
        _lock_account(user)
        if member.is_pending:
            if _has_credentials(user) or user.memberships.exists():
                return _create_join_link(member, actor)
            _activate(member)  # no other link can reach the account any more
        link = passwords.reset_member_password(user, actor, admin_project_ids)
        _record_issuer(user, actor, admin_project_ids)
    return link


def find_pending_member(secret: str) -> Member | None:
    """Return the membership that the link with this `secret` accepts, if the link is still valid."""
    return Member.with_pending.filter(
        is_pending=True, join_token__digest=hash_secret(secret), join_token__expires_at__gt=timezone.now()
    ).first()


def accept_invitation(member: Member) -> None:
    with write_transaction():
        _activate(member)
        record_action(member.project_id, member.user.username, Action.MEMBER_ADDED, "accepted their invitation")


def _lock_account(user: User) -> None:
    """Exclude other projects' invitations and resets of `user` until the transaction ends, and reload it."""
    user.refresh_from_db(from_queryset=User.objects.select_for_update(no_key=True))


def _has_credentials(user: User) -> bool:
    return user.has_usable_password() or passwords.has_identity(user) or has_valid_link(user)


def _has_outside_issuer(user: User, project_id: int) -> bool:
    admins = Member.objects.filter(project_id=project_id, role=Member.Role.ADMIN)
    issuer_ids = set(user.link_issuers.values_list("issuer_id", flat=True))
    return not issuer_ids <= set(admins.values_list("user_id", flat=True))


def _record_issuer(user: User, actor: Actor, admin_project_ids: Collection[int]) -> None:
    """Record that `actor` has a link to the account, and make its memberships beyond their projects pending."""
    if actor.is_operator:
        return
    LinkIssuer.objects.create(user=user, issuer_id=actor.user_id)
    for member in user.memberships.exclude(project__in=admin_project_ids):
        Member.objects.filter(id=member.id).update(is_pending=True)
        summary = f"replaced the link of {user.username} in another project, so this invitation needs a new link"
        record_action(member.project_id, actor.name, Action.PASSWORD_RESET, summary)


def _create_join_link(member: Member, actor: Actor) -> str:
    secret = secrets.token_urlsafe(32)
    values = {"digest": hash_secret(secret), "created_by_id": actor.user_id, "expires_at": timezone.now() + LIFETIME}
    JoinToken.objects.update_or_create(member=member, defaults=values)
    return f"{settings.PUBLIC_URL}/join/{secret}"


def _activate(member: Member) -> None:
    member.is_pending = False
    Member.with_pending.filter(id=member.id).update(is_pending=False)
    JoinToken.objects.filter(member=member).delete()
