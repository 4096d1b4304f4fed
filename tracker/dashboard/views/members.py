"""The settings page for a project's members."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from django.conf import settings
from django.contrib import messages
from django.contrib.auth.models import User
from django.core.exceptions import BadRequest, ValidationError
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.template.defaultfilters import pluralize
from django.utils.cache import add_never_cache_headers
from django.views.decorators.http import require_POST

from tracker.accounts import invitations, members, passwords
from tracker.accounts.actors import Actor
from tracker.accounts.api_keys import get_project_keys
from tracker.accounts.forms import catch_validation_error
from tracker.accounts.login_tokens import has_valid_link
from tracker.accounts.models import Member
from tracker.dashboard.decorators import PageRequest, project_view
from tracker.dashboard.forms.project import InviteForm

REJOIN_MESSAGE = (
    "If a rule of single sign-on matches them, their next sign-in makes them a member again. "
    "To prevent that, change their groups or disable them at the identity provider."
)


class MemberRow(NamedTuple):
    member: Member
    key_count: int  # the active keys that the member created
    has_identity: bool
    has_password: bool


@project_view
def member_list(request: PageRequest) -> HttpResponse:
    """List the members, or invite one. The response shows the link that accepts the invitation, if it needs one."""
    form = InviteForm(request.POST or None)
    if form.is_valid():
        with catch_validation_error(form, "username"):
            admin_project_ids = members.get_admin_project_ids(request.user)
            member, login_url = invitations.invite_member(
                request.project.id,
                **form.cleaned_data,
                actor=Actor.from_user(request.user),
                admin_project_ids=admin_project_ids,
            )
            if login_url:
                return _render_member_list(request, InviteForm(), login_url=login_url, login_member=member)
            messages.success(request, _describe_new_member(member.user))
            return redirect("members", request.project.id)
    return _render_member_list(request, form)


@project_view
@require_POST
def member_change_role(request: PageRequest, member_id: int) -> HttpResponse:
    role = request.POST.get("role", "")
    if role not in Member.Role.values:
        raise BadRequest(f"role must be one of {', '.join(Member.Role.values)}, got {role!r}.")
    member = _get_member_or_404(request, member_id)
    with _report_validation_errors(request):
        members.change_role(member, role, Actor.from_user(request.user))
        messages.success(request, f"{member.user.username} now has the {role} role.")
    return redirect("members", request.project.id)


@project_view
@require_POST
def member_reset_password(request: PageRequest, member_id: int) -> HttpResponse:
    member = _get_member_or_404(request, member_id)
    with _report_validation_errors(request):
        admin_project_ids = members.get_admin_project_ids(request.user)
        login_url = invitations.create_member_link(member, Actor.from_user(request.user), admin_project_ids)
        return _render_member_list(request, InviteForm(), login_url=login_url, login_member=member)
    return redirect("members", request.project.id)


@project_view
@require_POST
def member_remove(request: PageRequest, member_id: int) -> HttpResponse:
    member = _get_member_or_404(request, member_id)
    is_current_user = member.user == request.user
    can_rejoin = passwords.has_identity(member.user) and settings.OIDC and settings.OIDC.role_rules
    with _report_validation_errors(request):
        key_count = members.remove_member(member, Actor.from_user(request.user), keep_keys="keep_keys" in request.POST)
        revocation = f" Revoked {key_count} key{pluralize(key_count)} that they created." if key_count else ""
        messages.success(
            request, f"{member.user.username} is no longer a member of {request.project.name}.{revocation}"
        )
        if can_rejoin:
            messages.warning(request, REJOIN_MESSAGE)
        if is_current_user:
            return redirect("home")
    return redirect("members", request.project.id)


def _describe_new_member(user: User) -> str:
    if not passwords.get_inviting_project_id(user):
        return f"{user.username} already has an account, and is now a member here."
    if has_valid_link(user):
        return f"{user.username} is now a member here. The link of their earlier invitation serves this project too."
    return (
        f"{user.username} is now a member here, but the link of their earlier invitation no longer works. "
        "For a new link, ask an admin of the project that invited them, or the owner."
    )


def _list_member_rows(project_id: int) -> list[MemberRow]:
    keys = get_project_keys(project_id).filter(revoked_at=None)
    key_counts = Counter(keys.values_list("created_by_id", flat=True))
    return [
        MemberRow(
            member=member,
            key_count=key_counts[member.user_id],
            has_identity=passwords.has_identity(member.user),
            has_password=passwords.can_use_password(member.user),
        )
        for member in members.get_project_members(project_id).prefetch_related("user__identities")
    ]


def _get_member_or_404(request: PageRequest, member_id: int) -> Member:
    return get_object_or_404(members.get_project_members(request.project.id), id=member_id)


@contextmanager
def _report_validation_errors(request: PageRequest) -> Iterator[None]:
    """Suppress a `ValidationError`, and show it as a flash message."""
    try:
        yield
    except ValidationError as error:
        messages.error(request, " ".join(error.messages))


def _render_member_list(
    request: PageRequest, form: InviteForm, login_url: str = "", login_member: Member | None = None
) -> HttpResponse:
    context = {
        "rows": _list_member_rows(request.project.id),
        "form": form,
        "login_url": login_url,
        "login_member": login_member,
    }
    response = render(request, "settings/members.html", context)
    add_never_cache_headers(response)  # `login_url` is a credential
    return response
