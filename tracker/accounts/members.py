"""Project membership: roles and removal.

An owner is a superuser. Owners are admins of every project, so that no project is left without access.
"""

from collections.abc import Collection

from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.db.models import QuerySet

from tracker.accounts import passwords
from tracker.accounts.actors import OPERATOR, Actor
from tracker.accounts.api_keys import revoke_key
from tracker.accounts.models import ApiKey, JoinToken, LoginToken, Member, Project
from tracker.accounts.project_lock import LockedProject, lock_project
from tracker.audit.actions import Action
from tracker.audit.log import record_action
from tracker.db.transactions import write_transaction


def find_user(username: str) -> User | None:
    """Find a user, ignoring case: runtab stores lowercase usernames, but Django's `createsuperuser` does not."""
    return User.objects.filter(username__iexact=username).first()


def get_project_members(project_id: int) -> QuerySet[Member]:
    """Return the members, including the pending ones."""
    return Member.with_pending.filter(project_id=project_id).select_related("user").order_by("id")


def get_admin_project_ids(user: User) -> set[int]:
    return set(user.memberships.filter(role=Member.Role.ADMIN).values_list("project_id", flat=True))


def add_owners_to_all_projects() -> None:
    """Make each owner an admin of every project of which they are not yet a member."""
    with write_transaction():
        for owner in User.objects.filter(is_superuser=True):
            for project in Project.objects.exclude(id__in=owner.memberships.values("project_id")):
                add_member(project.id, owner, Member.Role.ADMIN, OPERATOR)


def add_member(project_id: int, user: User, role: str, actor: Actor, *, is_managed: bool = False) -> Member:
    """Add `user` to a project, unless they are a member already. This replaces a pending membership."""
    with write_transaction():
        Member.with_pending.filter(project_id=project_id, user=user, is_pending=True).delete()
        member, is_new = Member.objects.get_or_create(
            project_id=project_id, user=user, defaults={"role": role, "is_managed": is_managed}
        )
        if is_new:
            record_action(project_id, actor.name, Action.MEMBER_ADDED, f"added {user.username} with the {role} role")
    return member


def change_role(member: Member, role: str, actor: Actor, *, keep_keys: bool = False) -> None:
    """Call `save_role` on behalf of an admin, or raise ValidationError. Single sign-on stops managing the role."""
    with lock_project(member.project_id) as project:
        if role == member.role:
            return
        if role != Member.Role.ADMIN:
            _check_removable(project, member)
            if member.is_managed:
                raise ValidationError(
                    f"{member.user.username} is an admin by a rule of single sign-on, which would restore that role. "
                    "Change their groups at the identity provider."
                )
        member.is_managed = False
        member.fallback_role = ""
        save_role(member, role, actor, keep_keys=keep_keys)


def save_role(member: Member, role: str, actor: Actor, *, keep_keys: bool = False) -> None:
    """Save `member` with `role`. A former admin loses their links and, unless `keep_keys`, their admin keys."""
    previous_role = member.role
    member.role = role
    with write_transaction():
        Member.with_pending.filter(id=member.id).update(
            role=role, is_managed=member.is_managed, fallback_role=member.fallback_role
        )
        if role == previous_role:
            return
        summary = f"changed the role of {member.user.username} from {previous_role} to {role}"
        record_action(member.project_id, actor.name, Action.MEMBER_ROLE_CHANGED, summary)
        if previous_role == Member.Role.ADMIN:
            _revoke_credentials(member, actor, [] if keep_keys else [ApiKey.Scope.ADMIN])


def remove_member(member: Member, actor: Actor, *, keep_keys: bool = False) -> int:
    """Call `delete_member` on behalf of an admin, or raise ValidationError. Unless `keep_keys`, revoke their keys."""
    with lock_project(member.project_id) as project:
        _check_removable(project, member)
        return delete_member(member, actor, [] if keep_keys else ApiKey.Scope.values)


def delete_member(member: Member, actor: Actor, revoked_scopes: Collection[str]) -> int:
    """Delete a membership, revoke the keys of `revoked_scopes` that the member created, and return their number.

    The account is deleted with its last membership, so a later invitation creates a new account.
    """
    user = member.user
    with write_transaction():
        record_action(member.project_id, actor.name, Action.MEMBER_REMOVED, f"removed {user.username}")
        revoked_key_count = _revoke_credentials(member, actor, revoked_scopes)
        if passwords.get_inviting_project_id(user) == member.project_id:
            user.login_tokens.all().delete()
        member.delete()
        if not (user.is_superuser or Member.with_pending.filter(user=user).exists()):
            user.delete()
    return revoked_key_count


def _revoke_credentials(member: Member, actor: Actor, scopes: Collection[str]) -> int:
    """Revoke the project's links, and its keys of `scopes`, that `member` created. Return the number of keys."""
    accounts = Member.objects.filter(project=member.project_id).values("user_id")
    LoginToken.objects.filter(created_by=member.user, user__in=accounts).delete()
    JoinToken.objects.filter(created_by=member.user, member__project=member.project_id).delete()
    keys = ApiKey.objects.filter(project=member.project_id, created_by=member.user, scope__in=scopes, revoked_at=None)
    for key in keys:
        revoke_key(key, actor)
    return len(keys)


def _check_removable(project: LockedProject, member: Member) -> None:
    """Raise ValidationError if `member` is an owner or the project's last admin."""
    if member.user.is_superuser:
        raise ValidationError(f"{member.user.username} owns this tracker, and stays an admin of every project.")
    admins = Member.objects.filter(project_id=project.id, role=Member.Role.ADMIN)
    if list(admins.values_list("id", flat=True)) == [member.id]:
        raise ValidationError(f"{member.user.username} is this project's last admin. Make someone else one first.")
