"""Limits the number of new agent, model and tool names in a project, because each adds rows to rollups and pages.

The limit is per day, so that a sender that puts ids in its names cannot block new names permanently.
"""

from collections.abc import Set

from django.db.models import Count

from tracker.accounts.project_lock import LockedProject, ProjectState, lock_project
from tracker.common.timestamps import DAY_US, now_us
from tracker.db import bulk
from tracker.ingest.models import KnownName

MAX_NEW_NAMES_PER_DAY = 10_000  # for each kind
MAX_CACHED_NAMES = 10_000  # for each project
MAX_CACHED_PROJECTS = 64

type NameKey = tuple[str, str]  # step kind, name

_UNIQUE_COLUMNS = ("project_id", "kind", "name")


class KnownNameCache:
    """The names that this process knows to be stored, so that most batches need no query.

    The key includes the project's policy version, so an entry does not outlive a replaced database.
    """

    def __init__(self) -> None:
        self._names_by_project: dict[ProjectState, set[NameKey]] = {}

    def get_names(self, project: ProjectState) -> Set[NameKey]:
        return self._names_by_project.get(project, frozenset())

    def add_names(self, project: ProjectState, names: Set[NameKey]) -> None:
        if project not in self._names_by_project and len(self._names_by_project) >= MAX_CACHED_PROJECTS:
            self.clear()
        cached_names = self._names_by_project.setdefault(project, set())
        if len(cached_names) < MAX_CACHED_NAMES:
            cached_names.update(names)

    def clear(self) -> None:
        self._names_by_project.clear()


known_name_cache = KnownNameCache()


def register_names(project: ProjectState, names: Set[NameKey]) -> dict[NameKey, str]:
    """Store the new names, and return an error message for each that exceeds the daily limit.

    A name that is already stored is never rejected.
    """
    uncached_names = names - known_name_cache.get_names(project)
    if not uncached_names:
        return {}
    errors = {}
    if _find_new_names(project, uncached_names):
        with lock_project(project.id) as locked_project:
            errors = _insert_new_names(locked_project, uncached_names)
    known_name_cache.add_names(project, uncached_names - errors.keys())
    return errors


def _find_new_names(project: ProjectState, names: Set[NameKey]) -> Set[NameKey]:
    keys = [(project.id, kind, name) for kind, name in names]
    return names - set(bulk.select_by_keys(KnownName, ("kind", "name"), _UNIQUE_COLUMNS, keys))


def _insert_new_names(project: LockedProject, names: Set[NameKey]) -> dict[NameKey, str]:
    """Insert the names that are not stored, up to today's limit. Return an error message for each of the others."""
    today = now_us() // DAY_US
    todays_names = KnownName.objects.filter(project_id=project.id, day=today)
    counts_by_kind = dict(todays_names.values_list("kind").annotate(Count("id")))
    rows = []
    errors = {}
    for kind, name in sorted(_find_new_names(project, names)):
        counts_by_kind[kind] = counts_by_kind.get(kind, 0) + 1
        if counts_by_kind[kind] <= MAX_NEW_NAMES_PER_DAY:
            rows.append((project.id, kind, name, today))
        else:
            errors[kind, name] = (
                f"{kind} {name[:50]!r}: this project has had {MAX_NEW_NAMES_PER_DAY:,} new {kind} names today (UTC), "
                "which is the limit. Do not put ids in names."
            )
    bulk.insert_rows(KnownName, (*_UNIQUE_COLUMNS, "day"), rows)
    return errors
