"""The runs and steps that one transaction works on: loaded on demand, and written back together."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from copy import copy
from typing import Any, Literal

from tracker.accounts.project_lock import LockedProject, ProjectState
from tracker.budgets import controls
from tracker.db import bulk
from tracker.db.key_locks import add_key_locks
from tracker.db.sql import Columns, GetRows, Row
from tracker.ledger.deltas import DeltaAccumulator
from tracker.ledger.run_row import RUN_MAPPER, RunRow
from tracker.ledger.step_row import STEP_MAPPER, StepKey, StepRow
from tracker.ledger.step_totals import compute_step_totals
from tracker.prices.price_list_cache import get_price_list
from tracker.runs.enclosing_agents import merge_agents
from tracker.runs.models import SDK_SOURCE, Run, RunUser, Step


class UnitOfWork:
    """An identity map of one project's runs and steps, with change tracking.

    Call `mark_dirty` before changing a step. Changes to runs are detected by `save`. A run that was created here has
    no stored steps, so loading its steps costs no query. Only `save` needs the project lock.
    """

    def __init__(self, project: ProjectState) -> None:
        self.project = project
        # A SQL condition. The `+ 0` keeps the planner from choosing an index whose first column is the project.
        self.project_condition = f"project_id + 0 = {project.id:d}"
        self.runs: dict[int, RunRow] = {}
        # Maps each changed step to its stored version, or to None if it has none.
        self.dirty_steps: dict[StepRow, StepRow | None] = {}
        self.flushed_steps: list[StepRow] = []
        self._deltas = DeltaAccumulator(self.runs)
        self._stored_run_values: dict[int, tuple[Any, ...]] = {}
        self._steps: dict[StepKey, StepRow] = {}
        self._children: defaultdict[StepKey, dict[str, StepRow]] = defaultdict(dict)
        self._queried_keys: dict[str, set[StepKey]] = {"span_id": set(), "parent_id": set()}

    def get_or_create_runs(self, trace_ids: Collection[str]) -> dict[str, RunRow]:
        """Return the run of each trace, by trace id. The caller holds the locks of those traces."""
        runs = {run.trace_id: run for run in self._select_runs("trace_id", trace_ids, self.project_condition)}
        new_trace_ids = [trace_id for trace_id in trace_ids if trace_id not in runs]
        for trace_id, run_id in zip(new_trace_ids, bulk.allocate_ids(Run, len(new_trace_ids)), strict=True):
            run = RunRow(id=run_id, project_id=self.project.id, trace_id=trace_id)
            self.runs[run_id] = run
            runs[trace_id] = run
        return runs

    def load_runs(self, run_ids: Iterable[int]) -> None:
        """Load the runs, and lock their traces. Raise `WriteConflict` if another transaction is writing to one.

        The caller holds the project lock, so no transaction can have committed between the read and the lock.
        """
        runs = self._select_runs("id", set(run_ids) - self.runs.keys())
        add_key_locks(self.project.id, [run.trace_id for run in runs])

    def is_run_stored(self, run_id: int) -> bool:
        """Return whether the run existed before this unit of work."""
        return run_id in self._stored_run_values or run_id not in self.runs

    def load_steps(self, keys: Iterable[StepKey]) -> None:
        self._add_stored_steps(self._queue_lookup("span_id", (key for key in keys if key not in self._steps)))

    def load_children(self, parents: Iterable[StepRow]) -> None:
        self._add_stored_steps(self._queue_lookup("parent_id", ((parent.run_id, parent.span_id) for parent in parents)))

    def prefetch_steps(self, steps_with_run_ids: Iterable[tuple[int, StepRow]]) -> None:
        """Load the stored versions, the parents and the children of incoming steps, in one round trip.

        The SDK reports an agent step when it starts too. Its children may be many, and are seldom needed when it ends.
        """
        keys = []
        parent_keys = []
        for run_id, step in steps_with_run_ids:
            if run_id in self._stored_run_values:
                keys += [(run_id, step.span_id), (run_id, step.parent_id)]
                if step.source != SDK_SOURCE or step.kind in ("model", "tool"):
                    parent_keys.append((run_id, step.span_id))
        for get_rows in (self._queue_lookup("span_id", keys), self._queue_lookup("parent_id", parent_keys)):
            self._add_stored_steps(get_rows)

    def select_steps(self, key_columns: Columns, keys: Iterable[Row], where: str = "TRUE") -> list[StepRow]:
        """Load and return stored steps, as `bulk.select_by_keys` selects them."""
        columns = STEP_MAPPER.columns_with_id
        return self._add_stored_steps(bulk.queue_select_by_keys(Step, columns, key_columns, keys, where))

    def get_parent(self, step: StepRow) -> StepRow | None:
        """Return the step's parent, if it is loaded."""
        return self._steps.get((step.run_id, step.parent_id))

    def get_children(self, step: StepRow) -> Collection[StepRow]:
        """Return the step's loaded children."""
        children = self._children.get((step.run_id, step.span_id))
        return children.values() if children else ()

    def upsert_step(self, run: RunRow, step: StepRow) -> bool:
        """Add an incoming step to `run`, and return True, unless it has a version of equal or higher state rank.

        Any stored version must have been loaded first.
        """
        step.run_id = run.id
        stored = self._steps.get((run.id, step.span_id))
        if stored is None:
            run.step_count += 1
        elif stored.state_rank >= step.state_rank:
            return False
        else:
            step.id = stored.id
            if stored.status == "running" and stored.started_us >= run.resumed_us:
                run.open_step_count -= 1
            step.has_descendant_usage |= stored.has_descendant_usage
            if stored.status == "abandoned":  # it replaces the estimate of an expired hold, in the same period
                step.billed_us = stored.billed_us
            if stored.enclosing_agents:
                step.enclosing_agents = merge_agents(step.enclosing_agents, stored.enclosing_agents, "", step.agent)
            del self._children[run.id, stored.parent_id][stored.span_id]
        if step.status == "running" and step.started_us >= run.resumed_us:  # an earlier attempt has no open step
            run.open_step_count += 1
        self._index_step(step)
        self.dirty_steps[step] = stored
        return True

    def mark_dirty(self, step: StepRow) -> None:
        """Record the step's current state, so that `save` can compute the delta."""
        if step not in self.dirty_steps:
            self.dirty_steps[step] = copy(step)

    def flush_steps(self) -> None:
        """Write the changed steps now, and move them to `flushed_steps`. All must belong to loaded runs."""
        new_steps = [step for step, stored in self.dirty_steps.items() if stored is None]
        for step, step_id in zip(new_steps, bulk.allocate_ids(Step, len(new_steps)), strict=True):
            step.id = step_id  # for a later update
        self._save_steps(reprice=False, has_ids=True)
        self.flushed_steps += self.dirty_steps
        self.dirty_steps = {}

    def save(self, project: LockedProject, *, reprice: bool = False) -> None:
        """Write the changed steps and runs, apply their deltas to every total, and report the running runs that loop.

        With `reprice`, compute the totals of every dirty step again, even if its pricing inputs are unchanged.
        """
        self.load_runs({step.run_id for step in self.dirty_steps})
        self._save_steps(reprice=reprice, has_ids=False)
        self._deltas.update_run_totals()
        self._save_runs()
        self._deltas.save(project)
        looping_runs = {run.trace_id: run.agent for run in self.runs.values() if run.looping and run.expires_us}
        controls.stop_looping_runs(project, looping_runs)

    def _select_runs(self, column: str, keys: Iterable[object], where: str = "TRUE") -> list[RunRow]:
        runs = []
        for values in bulk.select_by_keys(Run, RUN_MAPPER.columns_with_id, (column,), [(key,) for key in keys], where):
            run = RUN_MAPPER.from_values(values)
            self.runs[run.id] = run
            self._stored_run_values[run.id] = values
            runs.append(run)
        return runs

    def _queue_lookup(self, column: Literal["span_id", "parent_id"], keys: Iterable[StepKey]) -> GetRows:
        """Queue a query for the steps whose run id and `column` equal one of `keys`. No key is queried twice."""
        if not self._stored_run_values:
            return list
        new_keys = {key for key in keys if key[1] and self.is_run_stored(key[0])} - self._queried_keys[column]
        self._queried_keys[column] |= new_keys
        return bulk.queue_select_by_keys(Step, STEP_MAPPER.columns_with_id, ("run_id", column), new_keys)

    def _add_stored_steps(self, get_rows: GetRows) -> list[StepRow]:
        """Add the rows of a query to the identity map, and return their steps. A loaded step keeps its changes."""
        steps = []
        for values in get_rows():
            stored = STEP_MAPPER.from_values(values)
            step = self._steps.get((stored.run_id, stored.span_id))
            if step is None:
                step = stored
                self._index_step(step)
            steps.append(step)
        return steps

    def _index_step(self, step: StepRow) -> None:
        self._steps[step.run_id, step.span_id] = step
        self._children[step.run_id, step.parent_id][step.span_id] = step

    def _save_steps(self, *, reprice: bool, has_ids: bool) -> None:
        deltas = self._deltas
        prices = get_price_list(self.project)
        inserts = []
        updates = []
        for step, stored in self.dirty_steps.items():
            if stored is None or reprice or _has_new_pricing_inputs(step, stored):
                compute_step_totals(step, prices)
            values = STEP_MAPPER.to_values(step)
            if stored is None:
                inserts.append((*values, step.id) if has_ids else values)
            else:
                stored_values = STEP_MAPPER.to_values(stored)
                if values == stored_values:
                    continue
                updates.append((stored_values, (*values, step.id)))
                deltas.add_step(stored, sign=-1)
            deltas.add_step(step, sign=1)
        bulk.insert_rows(Step, STEP_MAPPER.columns_with_id if has_ids else STEP_MAPPER.columns, inserts)
        bulk.update_changed_columns(Step, STEP_MAPPER.columns, updates)

    def _save_runs(self) -> None:
        deltas = self._deltas
        inserts = []
        updates = []
        for run in self.runs.values():
            values = (*RUN_MAPPER.to_values(run), run.id)
            stored_values = self._stored_run_values.get(run.id)
            if stored_values is None:
                inserts.append(values)
            elif values == stored_values:
                continue
            else:
                updates.append((stored_values, values))
                stored = RUN_MAPPER.from_values(stored_values)
                deltas.add_run(stored, sign=-1)
                stored.expires_us = run.expires_us  # each heartbeat changes it, and no segment has it
                if RUN_MAPPER.to_values(stored) != values[:-1]:
                    deltas.mark_times_changed(stored.started_us, run.started_us)
            deltas.add_run(run, sign=1)
        bulk.insert_rows(Run, RUN_MAPPER.columns_with_id, inserts)
        bulk.update_changed_columns(Run, RUN_MAPPER.columns, updates)
        users = [(run.project_id, user, run.id) for run in self.runs.values() for user in run.other_users or ()]
        bulk.insert_missing_rows(RunUser, ("project_id", "user", "run_id"), users)


def _has_new_pricing_inputs(step: StepRow, stored: StepRow) -> bool:
    """Return whether the step must be priced again. One that only moves to another agent or user keeps its price."""
    return (
        step.status != stored.status
        or step.repeats != stored.repeats
        or step.call_json != stored.call_json
        or step.preferred_call_json != stored.preferred_call_json
    )
