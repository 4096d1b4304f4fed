"""Creates, finds and updates projects. `operations.project_deletion` deletes them."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.db import IntegrityError

from tracker.accounts.actors import OPERATOR, Actor
from tracker.accounts.members import add_member, add_owners_to_all_projects
from tracker.accounts.models import DEFAULT_PROJECT, Member, Project
from tracker.accounts.project_lock import LockedProject
from tracker.accounts.validators import clean_project_name
from tracker.audit.actions import Action
from tracker.audit.log import record_action
from tracker.db.transactions import write_transaction

MAX_RETENTION_DAYS = 36_500


def get_default_project() -> Project:
    """Return the only project, or the one named `DEFAULT_PROJECT`. Otherwise raise a ValidationError that lists all."""
    projects_by_name = {project.name: project for project in Project.objects.order_by("name")}
    if len(projects_by_name) == 1:
        return projects_by_name.popitem()[1]
    if DEFAULT_PROJECT in projects_by_name:
        return projects_by_name[DEFAULT_PROJECT]
    raise ValidationError(f"Choose a project with --project: {', '.join(map(repr, projects_by_name))}.")


def find_project(name: str) -> Project | None:
    """Return the project with exactly this `name`, or else the oldest that has it in another letter case."""
    name = clean_project_name(name)
    matches = [project for project in Project.objects.order_by("id") if project.name.casefold() == name.casefold()]
    return min(matches, key=lambda project: project.name != name, default=None)


def get_or_create_project(name: str) -> Project:
    """Return the project that `find_project` finds, or create it on behalf of the server's operator."""
    with write_transaction():
        if project := find_project(name):
            return project
        project, is_new = Project.objects.get_or_create(name=clean_project_name(name))
        if is_new:
            _record_creation(project, OPERATOR)
        add_owners_to_all_projects()
    return project


def create_project(name: str, creator: User) -> Project:
    """Create a project whose admins are `creator` and the owners."""
    actor = Actor.from_user(creator)
    with _reject_duplicate_name(), write_transaction():
        project = Project.objects.create(name=clean_project_name(name))
        _record_creation(project, actor)
        for admin in (creator, *User.objects.filter(is_superuser=True)):
            add_member(project.id, admin, Member.Role.ADMIN, actor)
    return project


def rename_project(project_id: int, raw_name: str, actor: str) -> None:
    with _reject_duplicate_name():
        _save_setting(project_id, "name", clean_project_name(raw_name), actor)


def set_retention(project_id: int, days: int | None, actor: str) -> None:
    """Set for how many `days` content is stored. With None it never expires."""
    if days is not None and not 1 <= days <= MAX_RETENTION_DAYS:
        raise ValidationError(
            f"Retention is from 1 to {MAX_RETENTION_DAYS:,} days, or empty to keep content permanently. Got {days}."
        )
    _save_setting(project_id, "retention_days", days, actor)


def save_time_zone(project: LockedProject, time_zone: str, actor: str) -> None:
    """Store `time_zone`. Use `operations.project_settings.set_time_zone`, which also rebuilds the daily totals."""
    _save_setting(project.id, "time_zone", time_zone, actor)


def _save_setting(project_id: int, field_name: str, value: str | int | None, actor: str) -> None:
    """Store one field of a project, and record any change in the audit log."""
    project = Project.objects.filter(id=project_id)
    with write_transaction():
        previous_value = project.values_list(field_name, flat=True).get()
        if value != previous_value:
            project.update(**{field_name: value})
            label = field_name.replace("_", " ")
            summary = f"changed the project's {label} from {previous_value or 'unlimited'} to {value or 'unlimited'}"
            record_action(project_id, actor, Action.PROJECT_CHANGED, summary)


def _record_creation(project: Project, actor: Actor) -> None:
    record_action(project.id, actor.name, Action.PROJECT_CREATED, f"created the project {project.name}")


@contextmanager
def _reject_duplicate_name() -> Iterator[None]:
    try:
        yield
    except IntegrityError as error:
        raise ValidationError("Another project already has this name.") from error
