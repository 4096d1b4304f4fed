"""Selects the version of a budget that applies to a run or period. A finished one keeps the one it ended under."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from django.db.models import Max

from runtab.core.budget import BudgetIndex
from runtab.core.protocol import MAX_TIME_US
from tracker.accounts.project_lock import ProjectState
from tracker.budgets.counters import get_budget_index
from tracker.budgets.models import Budget, BudgetVersion
from tracker.common.timestamps import now_us
from tracker.runs.models import Run


class Version(NamedTuple):
    """A budget's values up to `until_us`. `BudgetVersion` documents the fields."""

    budget: Budget
    exists: bool  # False before its creation and after its deletion; `budget` then has the adjacent version's values
    until_us: int
    last_run_id: int


class _Boundaries(NamedTuple):
    """The sorted `until_us` and `last_run_id` of a project's versions. Between two of them, no budget differs."""

    times_us: list[int]
    run_ids: list[int]


def save_version(budget: Budget, *, exists: bool = True) -> BudgetVersion:
    """Store the values of `budget` as a version that ends now. The caller must hold the project's lock."""
    return BudgetVersion.objects.create(
        budget=budget,
        values={name: getattr(budget, name) for name in Budget.VERSIONED_FIELDS},
        exists=exists,
        until_us=now_us(),
        last_run_id=Run.objects.aggregate(max_id=Max("id", default=0))["max_id"],
    )


def list_versions(budget: Budget) -> list[Version]:
    """Return every version of `budget`, oldest first. The last is the current one."""
    versions = [
        Version(stored.build_budget(budget), stored.exists, stored.until_us, stored.last_run_id)
        for stored in budget.versions.all()
    ]
    return [*versions, Version(budget, exists=not budget.deleted_at, until_us=MAX_TIME_US, last_run_id=0)]


def find_period_version(versions: Sequence[Version], end_us: int | None) -> Version:
    """Return the version that applied at the end of a period, or the last of `versions` if it had not ended by then."""
    return next((version for version in versions if end_us and end_us <= version.until_us), versions[-1])


def find_run_version(versions: Sequence[Version], run_id: int, finished_us: int | None) -> Version:
    """Return the version that applied when a run finished, or the last of `versions` if it had not finished by then.

    A run that was first reported after a change has the new version, because its host's clock may be slow.
    """
    reported_versions = [version for version in versions[:-1] if run_id <= version.last_run_id]
    return find_period_version([*reported_versions, versions[-1]], finished_us)


def get_index_at(project: ProjectState, finished_us: int | None, run_id: int = 0) -> BudgetIndex[Budget]:
    """Return the budgets that a period or run finished under, or the current ones if `finished_us` is None."""
    boundaries = _load_boundaries(project)
    time_index = bisect_left(boundaries.times_us, finished_us or MAX_TIME_US)
    run_index = bisect_left(boundaries.run_ids, run_id)
    if time_index == len(boundaries.times_us) or run_index == len(boundaries.run_ids):
        return get_budget_index(project)
    return _build_index(project, boundaries.times_us[time_index], boundaries.run_ids[run_index])


@lru_cache(maxsize=64)
def get_versions_by_budget_id(project: ProjectState) -> dict[int, list[Version]]:
    """Return the versions of each of the project's budgets, including deleted ones. Cached per policy version."""
    budgets = Budget.with_deleted.filter(project_id=project.id).prefetch_related("versions")
    return {budget.id: list_versions(budget) for budget in budgets}


def find_current_budget(project: ProjectState, budget_id: int) -> Budget | None:
    """Return the budget from the cache, or None if it has been deleted."""
    versions = get_versions_by_budget_id(project).get(budget_id)
    return versions[-1].budget if versions and versions[-1].exists else None


@lru_cache(maxsize=64)
def _load_boundaries(project: ProjectState) -> _Boundaries:
    ended_versions = [version for versions in get_versions_by_budget_id(project).values() for version in versions[:-1]]
    return _Boundaries(
        times_us=sorted({version.until_us for version in ended_versions}),
        run_ids=sorted({version.last_run_id for version in ended_versions}),
    )


@lru_cache(maxsize=64)
def _build_index(project: ProjectState, finished_us: int, run_id: int) -> BudgetIndex[Budget]:
    all_versions = get_versions_by_budget_id(project).values()
    selected_versions = (find_run_version(versions, run_id, finished_us) for versions in all_versions)
    return BudgetIndex(version.budget for version in selected_versions if version.exists)
