"""The API for keys and members. It offers an admin key every operation of their settings pages."""

from datetime import datetime
from typing import Any

from django.shortcuts import get_object_or_404
from ninja import Router, Schema, Status
from pydantic import Field

from tracker.accounts import api_keys, invitations, members
from tracker.accounts.api_keys import ApiRequest, admin_key
from tracker.accounts.models import ApiKey, Member, Project
from tracker.common.schemas import Strict
from tracker.common.timestamps import to_datetime
from tracker.db.pagination import Cursor, get_offset_page

router = Router(tags=["project"], auth=admin_key)


class KeyIn(Strict):
    name: str = ""
    scope: ApiKey.Scope = ApiKey.Scope.INGEST
    agent: str = Field(default="", description="The agent of every step and hold that the key sends")
    user: str = Field(default="", description="The end user of every step and hold that the key sends")
    tags: list[str] | dict[str, str] = Field(default=[], description="`key:value` tags that its sender cannot override")


class KeyOut(Schema):
    id: int
    name: str
    scope: ApiKey.Scope
    prefix: str
    agent: str
    user: str
    tags: list[str]
    created_at: datetime
    created_by: str | None = Field(description="A username, or `key NAME`")
    last_used_at: datetime | None
    revoked_at: datetime | None


class NewKey(KeyOut):
    key: str


class KeyList(Schema):
    results: list[KeyOut]
    next: int | None


class RoleIn(Schema):
    role: Member.Role


class MemberIn(Schema):
    username: str
    role: Member.Role = Member.Role.VIEWER


class MemberOut(Schema):
    id: int
    username: str
    role: Member.Role
    owner: bool
    managed: bool = Field(description="Whether a rule of single sign-on gave the role")
    pending: bool = Field(description="Whether they have no access until they open this project's link")
    last_login: datetime | None


class MemberWithLink(MemberOut):
    link: str | None


class MemberList(Schema):
    results: list[MemberOut]
    next: int | None


@router.get("/keys", response=KeyList)
def list_keys(request: ApiRequest, cursor: Cursor | None = None) -> dict[str, Any]:
    page = get_offset_page(api_keys.get_project_keys(request.auth.project.id), cursor)
    return {"results": [_serialize_key(key) for key in page.rows], "next": page.next_cursor}


@router.post("/keys", response={201: NewKey})
def create_key(request: ApiRequest, body: KeyIn) -> Status[dict[str, Any]]:
    """Create a key. Only this response contains its secret, as `key`."""
    tags = [f"{name}:{value}" for name, value in body.tags.items()] if isinstance(body.tags, dict) else body.tags
    key = api_keys.create_key(
        Project.objects.get(id=request.auth.project.id),
        body.scope,
        body.name,
        body.user,
        tags,
        body.agent,
        actor=request.auth.actor,
    )
    return Status(201, {**_serialize_key(ApiKey.objects.get(digest=api_keys.hash_secret(key))), "key": key})


@router.delete("/keys/{int:key_id}", response={204: None})
def revoke_key(request: ApiRequest, key_id: int) -> Status[None]:
    api_keys.revoke_key(
        get_object_or_404(api_keys.get_project_keys(request.auth.project.id), id=key_id), request.auth.actor
    )
    return Status(204, None)


@router.get("/members", response=MemberList)
def list_members(request: ApiRequest, cursor: Cursor | None = None) -> dict[str, Any]:
    page = get_offset_page(members.get_project_members(request.auth.project.id), cursor)
    return {"results": [_serialize_member(member) for member in page.rows], "next": page.next_cursor}


@router.post("/members", response={201: MemberWithLink})
def invite_member(request: ApiRequest, body: MemberIn) -> Status[dict[str, Any]]:
    """Add a member. A new account or a `pending` member gets a `link`, at which its user accepts the invitation."""
    project_id = request.auth.project.id
    member, link = invitations.invite_member(project_id, body.username, body.role, request.auth.actor, {project_id})
    return Status(201, {**_serialize_member(member), "link": link})


@router.patch("/members/{int:member_id}", response=MemberOut)
def change_member(request: ApiRequest, member_id: int, body: RoleIn, keep_keys: bool = False) -> dict[str, Any]:
    """Change a role. The admin keys that a former admin created are revoked, unless `keep_keys`."""
    member = _get_member_or_404(request, member_id)
    members.change_role(member, body.role, request.auth.actor, keep_keys=keep_keys)
    return _serialize_member(member)


@router.delete("/members/{int:member_id}", response={204: None})
def remove_member(request: ApiRequest, member_id: int, keep_keys: bool = False) -> Status[None]:
    """Remove a member. The keys that they created, directly or through other keys, are revoked, unless `keep_keys`."""
    members.remove_member(_get_member_or_404(request, member_id), request.auth.actor, keep_keys=keep_keys)
    return Status(204, None)


@router.post("/members/{int:member_id}/reset-password", response=MemberWithLink)
def reset_password(request: ApiRequest, member_id: int) -> dict[str, Any]:
    """Invalidate a password, and return a reset `link`. Rejected for an owner or a member of another project.

    For a `pending` member, this only replaces the link that accepts the invitation.
    """
    member = _get_member_or_404(request, member_id)
    link = invitations.create_member_link(member, request.auth.actor, {member.project_id})
    return {**_serialize_member(member), "link": link}


def _get_member_or_404(request: ApiRequest, member_id: int) -> Member:
    return get_object_or_404(members.get_project_members(request.auth.project.id), id=member_id)


def _serialize_key(key: ApiKey) -> dict[str, Any]:
    return {
        "id": key.id,
        "name": key.name,
        "scope": key.scope,
        "prefix": key.prefix,
        "agent": key.bound_agent,
        "user": key.bound_user,
        "tags": key.binding.list_tags(),
        "created_at": key.created_at,
        "created_by": key.creator_name or None,
        "last_used_at": to_datetime(key.last_used_us) if key.last_used_us else None,
        "revoked_at": key.revoked_at,
    }


def _serialize_member(member: Member) -> dict[str, Any]:
    return {
        "id": member.id,
        "username": member.user.username,
        "role": member.role,
        "owner": member.user.is_superuser,
        "managed": member.is_managed,
        "pending": member.is_pending,
        "last_login": member.user.last_login,
    }
