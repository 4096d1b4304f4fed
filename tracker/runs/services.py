"""The functions through which other apps write agents, run flags and the queue of changed runs."""

from collections.abc import Collection, Mapping, Sequence, Set
from typing import Literal, NamedTuple

import orjson

from tracker.accounts.project_lock import LockedProject
from tracker.db import bulk, sql
from tracker.runs.models import Agent, Run, RunChange


class QueuedRunChange(NamedTuple):
    """A decoded `RunChange` row."""

    id: int
    run_ids: list[int]


def ensure_agents(project: LockedProject, names: Set[str]) -> None:
    """Create the agents that do not exist yet."""
    bulk.insert_missing_rows(Agent, ("project_id", "name"), [(project.id, name) for name in sorted(names)])


def set_agent_flag(
    project: LockedProject, name: str, flag: Literal["suspended", "stop_loops"], value: bool
) -> tuple[Agent, bool]:
    """Set one flag of an agent, creating the agent if needed. Return the agent, and whether the flag changed."""
    agent, _ = Agent.objects.get_or_create(project_id=project.id, name=name)
    updated_count = Agent.objects.filter(id=agent.id).exclude(**{flag: value}).update(**{flag: value})
    agent.refresh_from_db()
    return agent, updated_count > 0


def set_overrun_flags(project: LockedProject, overrun_by_run_id: Mapping[int, bool]) -> None:
    """Set `Run.overrun`. The ledger updates the same rows under the project's lock, so the two cannot deadlock."""
    bulk.update_rows(Run, ("overrun",), [(overrun, run_id) for run_id, overrun in overrun_by_run_id.items()])


def enqueue_run_changes(project: LockedProject, run_ids: Collection[int]) -> None:
    """Queue the runs for alert evaluation."""
    if run_ids:
        bulk.insert_rows(RunChange, ("project_id", "run_ids"), [(project.id, orjson.dumps(sorted(run_ids)).decode())])


def get_run_changes(project_id: int, limit: int) -> list[QueuedRunChange]:
    """Return the oldest `limit` entries of the project's queue."""
    statement = "SELECT id, run_ids FROM runs_runchange WHERE project_id = %s ORDER BY id LIMIT %s"
    rows = sql.run_query(statement, [project_id, limit])
    return [QueuedRunChange(change_id, orjson.loads(run_ids)) for change_id, run_ids in rows]


def delete_run_changes(project: LockedProject, change_ids: Sequence[int]) -> None:
    """Remove evaluated entries from the queue."""
    bulk.delete_rows(RunChange, change_ids)
