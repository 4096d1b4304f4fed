"""View decorators that load the project and enforce the member's role."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest
from django.http.response import HttpResponseBase
from django.shortcuts import render
from django.utils import timezone
from django.views.decorators.http import require_safe

from tracker.accounts.models import Member, Project
from tracker.accounts.project_lock import ProjectState, get_project_state
from tracker.dashboard.charts.colors import Palette
from tracker.db.transactions import read_snapshot
from tracker.runs.time_range import InvalidQueryError

type View = Callable[..., HttpResponseBase]


class PageRequest(HttpRequest):
    """A request with the attributes that `project_view` sets. It is used only in annotations."""

    user: User
    projects: list[Project]  # every project that the user is a member of
    project: Project
    project_state: ProjectState
    palette: Palette
    is_admin: bool


def project_view(view: View) -> View:
    """Run `view` in the project's time zone. Members may read, only admins may post, and non-members get a 404."""

    @wraps(view)
    def wrapper(request: PageRequest, project_id: int, **kwargs: Any) -> HttpResponseBase:
        memberships = Member.objects.filter(user=request.user).select_related("project").order_by("project__name")
        membership = next((member for member in memberships if member.project_id == project_id), None)
        if membership is None:
            raise Http404
        request.projects = [member.project for member in memberships]
        request.project = membership.project
        request.project_state = get_project_state(membership.project)
        request.palette = Palette(project_id)
        request.is_admin = membership.role == Member.Role.ADMIN
        if request.method not in ("GET", "HEAD") and not request.is_admin:
            raise PermissionDenied("Only an admin of this project can change it.")
        with timezone.override(request.project.zone):
            return view(request, **kwargs)

    return wrapper


def admin_view(view: View) -> View:
    """Like `project_view`, but viewers get a 403 for every method."""

    @wraps(view)
    def wrapper(request: PageRequest, **kwargs: Any) -> HttpResponseBase:
        if not request.is_admin:
            raise PermissionDenied("Only an admin of this project can open this page.")
        return view(request, **kwargs)

    return project_view(wrapper)


def read_only_view(view: View) -> View:
    """Like `project_view`, for GET and HEAD only.

    `view` reads from one database snapshot, so its values are consistent. An invalid query string gets a 400 page
    that states the error.
    """

    @wraps(view)
    def wrapper(request: PageRequest, **kwargs: Any) -> HttpResponseBase:
        try:
            with read_snapshot():
                return view(request, **kwargs)
        except InvalidQueryError as error:
            return render(request, "dashboard/invalid_query.html", {"error": error}, status=400)

    return project_view(require_safe(wrapper))
