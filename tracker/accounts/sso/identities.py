"""Finds or creates the account of a user whom the provider has authenticated, and applies the role rules to it.

An account is identified by issuer and subject. An email address is used only once, to link the two.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from django.contrib.auth.models import User
from django.db import IntegrityError

from tracker.accounts import login_tokens, members, passwords
from tracker.accounts.actors import OPERATOR, SINGLE_SIGN_ON, Actor
from tracker.accounts.models import ApiKey, Identity, LoginToken, Member, Project
from tracker.accounts.sso.errors import AccessDeniedError, SignInError
from tracker.accounts.sso.profiles import Profile
from tracker.audit.actions import Action
from tracker.db.transactions import write_transaction
from tracker.oidc_config import RoleRule

# Ingest keys stay valid when a rule removes their creator, so that a change of groups stops no agent.
REVOKED_SCOPES = (ApiKey.Scope.ADMIN, ApiKey.Scope.READ)


def admit_user(
    profile: Profile, rules: tuple[RoleRule, ...], token: LoginToken | None = None, account: User | None = None
) -> User:
    """Return the account of `profile`, with its roles updated, or raise AccessDeniedError.

    `token` is a link that the user is accepting. `account` is a signed-in account that they are connecting.
    """
    roles = {project.id: role for project in Project.objects.all() if (role := profile.get_role(rules, project.name))}
    is_owner_link = token is not None and token.purpose == LoginToken.Purpose.CREATE_OWNER
    with _reject_conflict(), write_transaction():
        if token and not login_tokens.consume_token(token):
            raise AccessDeniedError("That link was already used.")
        user = _find_profile_user(profile, token.user if token else account)
        if user is None:
            if not (roles or is_owner_link):
                raise _build_no_access_error(profile)
            user = User.objects.create_user(profile.build_username())
        elif not (token or account) and passwords.get_inviting_project_id(user):
            user.link_issuers.all().delete()  # no link was used, and linking the identity invalidates them
        _link_identity(user, profile)
        if is_owner_link:
            _make_owner(user)
        if user.is_superuser:
            return user
        _apply_roles(user, roles)
    # Raised after the commit, so that the roles that were lost stay lost.
    identity = Identity.objects.filter(issuer=profile.issuer, subject=profile.subject)
    if not Member.with_pending.filter(user__identities__in=identity).exists():
        raise _build_no_access_error(profile)
    return user


def _find_profile_user(profile: Profile, proven_account: User | None) -> User | None:
    """Return the account of `profile`, if it has one. The user has proved that they control any `proven_account`."""
    user = User.objects.filter(identities__issuer=profile.issuer, identities__subject=profile.subject).first()
    if user and proven_account and user != proven_account:
        raise AccessDeniedError(
            f"You are signed in to the identity provider as {profile.display_name}, who already has the account "
            f"{user.username}, so it cannot be connected to {proven_account.username}."
        )
    if user or proven_account:
        return user or proven_account
    username = profile.get_email_username()
    user = members.find_user(username) if username else None
    if user and user.identities.filter(issuer=profile.issuer).exclude(subject=profile.subject).exists():
        raise AccessDeniedError(
            f"The account {user.username} belongs to another user of the identity provider. "
            "Ask an admin to remove it from their projects, and to invite you again."
        )
    return user


def _link_identity(user: User, profile: Profile) -> None:
    """Make `profile` the identity of `user` at its issuer. A new identity invalidates the account's links."""
    identity, is_new = Identity.objects.get_or_create(
        user=user, issuer=profile.issuer, defaults={"subject": profile.subject}
    )
    if is_new or identity.subject != profile.subject:
        identity.subject = profile.subject
        identity.save(update_fields=["subject"])
        user.login_tokens.all().delete()
        summary = f"connected their account to {profile.display_name} at {profile.issuer}"
        passwords.record_account_action(user, Actor.from_user(user), Action.IDENTITY_LINKED, summary)


def _make_owner(user: User) -> None:
    user.is_superuser = True
    user.save(update_fields=["is_superuser"])
    _remove_other_credentials(user)
    for member in user.memberships.all():
        member.is_managed = False
        members.save_role(member, Member.Role.ADMIN, OPERATOR)


def _apply_roles(user: User, roles: dict[int, str]) -> None:
    """Give `user` the higher of the role that an admin chose and the one in `roles`, in each project."""
    memberships = {member.project_id: member for member in user.memberships.all()}
    for project_id, role in roles.items():
        if member := memberships.get(project_id):
            _update_role(member, role)
        else:
            members.add_member(project_id, user, role, SINGLE_SIGN_ON, is_managed=True)
    if user.memberships.filter(is_managed=True, project__in=list(roles)).exists():
        _remove_other_credentials(user)
    for project_id in memberships.keys() - roles.keys():
        _update_role(memberships[project_id], None)


def _update_role(member: Member, rule_role: str | None) -> None:
    chosen_role = member.fallback_role if member.is_managed else member.role
    role = Member.Role.ADMIN if Member.Role.ADMIN in (chosen_role, rule_role) else chosen_role or rule_role
    if role is None:
        members.delete_member(member, SINGLE_SIGN_ON, REVOKED_SCOPES)
        return
    member.is_managed = role != chosen_role
    member.fallback_role = chosen_role if member.is_managed else ""
    members.save_role(member, role, SINGLE_SIGN_ON)


def _remove_other_credentials(user: User) -> None:
    """Leave single sign-on as the only way into an account that it has given a role.

    A password would keep that role after the provider withdraws it, and whoever invited the account may know it.
    """
    user.login_tokens.all().delete()
    if user.has_usable_password():
        passwords.invalidate_password(user)
        summary = f"removed the password of {user.username}"
        passwords.record_account_action(user, SINGLE_SIGN_ON, Action.PASSWORD_RESET, summary)


@contextmanager
def _reject_conflict() -> Iterator[None]:
    try:
        yield
    except IntegrityError as error:
        raise SignInError("Another request has just created this account. Sign in again.") from error


def _build_no_access_error(profile: Profile) -> AccessDeniedError:
    message = f"{profile.display_name} is not a member of any project. Ask an admin for an invitation."
    if not profile.verified_email:
        message += " The identity provider sent no verified email address, so accept it by opening its link."
    return AccessDeniedError(message)
