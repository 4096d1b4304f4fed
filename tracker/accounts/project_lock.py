"""A project's write locks, and the policy version that invalidates cached budgets and prices.

The project lock guards what all of a project's traces share, and every write of the ledger commits under it. Runs and
steps also need the lock of their trace, or the ledger lock, which stands for all traces. Those are taken first.
"""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple
from zoneinfo import ZoneInfo

from tracker.accounts.models import Project, new_version
from tracker.db import postgres, sql
from tracker.db.key_locks import WriteConflict, lock_keys, lock_scope
from tracker.db.transactions import lock_row, write_transaction

_STATE_COLUMNS = ("policy_version", "time_zone")


class ProjectState(NamedTuple):
    """A project at one policy version. Hot paths pass it instead of the model, and caches use it as a key."""

    id: int
    policy_version: str
    zone: ZoneInfo


class LockedProject(ProjectState):
    """A project whose write lock the caller holds. Only this module creates one."""

    __slots__ = ()


def get_project_state(project: Project) -> ProjectState:
    return ProjectState(project.id, project.policy_version, project.zone)


def build_state_query(expected: ProjectState) -> sql.Fragment:
    """Return a query that has a row if the project's state is `expected`."""
    return (
        "SELECT 1 FROM accounts_project WHERE id = %s AND policy_version = %s AND time_zone = %s",
        [expected.id, expected.policy_version, expected.zone.key],
    )


@contextmanager
def lock_project(project_id: int) -> Iterator[LockedProject]:
    """Run the block in a write transaction in which nothing else changes the project's spend or policy.

    On PostgreSQL, holds can still be granted, renewed and released: see `budgets.hold_lock`.
    """
    with write_transaction(), add_project_lock(project_id) as project:
        yield project


@contextmanager
def add_project_lock(project_id: int) -> Iterator[LockedProject]:
    """Take the project lock in the current write transaction, which holds it until its end."""
    with lock_row(Project, _STATE_COLUMNS, project_id) as (policy_version, time_zone):
        yield LockedProject(project_id, policy_version, ZoneInfo(time_zone))


@contextmanager
def queue_project_lock(expected: ProjectState) -> Iterator[LockedProject]:
    """Like `add_project_lock`, but the lock shares the round trip of the block's first statement, on PostgreSQL.

    The block assumes the state `expected`. If that was outdated, `WriteConflict` is raised when the block ends.
    """
    with postgres.queue_row_lock(Project, _STATE_COLUMNS, expected.id) as get_row:
        yield LockedProject(*expected)
        policy_version, time_zone = get_row()
    if ProjectState(expected.id, policy_version, ZoneInfo(time_zone)) != expected:
        raise WriteConflict(f"The policy of project {expected.id} is no longer at version {expected.policy_version}.")


def lock_traces(project_id: int, trace_ids: Collection[str]) -> AbstractContextManager[None]:
    """Run the block in a write transaction in which nothing else changes the runs and steps of `trace_ids`."""
    return lock_keys(project_id, trace_ids)


@contextmanager
def lock_ledger(project_id: int) -> Iterator[LockedProject]:
    """Run the block with the locks of all traces, and the project lock. Use this to change any run or step."""
    with lock_scope(project_id), add_project_lock(project_id) as project:
        yield project


@contextmanager
def lock_project_for_policy_change(project_id: int) -> Iterator[LockedProject]:
    """Lock the project, and give it a new policy version when the block ends.

    Use this to change a budget, a price, a stopped run or the time zone.
    """
    with lock_project(project_id) as project:
        yield project
        Project.objects.filter(id=project_id).update(policy_version=new_version())
