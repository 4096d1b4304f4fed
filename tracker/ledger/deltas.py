"""Propagates changes in steps and runs, as signed deltas, to run totals, budget counters and rollups."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Literal

from tracker.accounts.project_lock import LockedProject
from tracker.budgets import counters
from tracker.columnar.segments import invalidate_segments
from tracker.common.timestamps import SLOT_US
from tracker.ledger.conversation_totals import update_conversations
from tracker.ledger.run_row import RunRow
from tracker.ledger.step_row import StepRow
from tracker.runs.enclosing_agents import decode_agents
from tracker.runs.services import enqueue_run_changes, ensure_agents
from tracker.runs.totals import ZERO_TOTALS, Totals, sum_totals
from tracker.usage import rollups
from tracker.usage.aggregate import RollupKey, UsageAggregate
from tracker.usage.outcomes import build_outcome

type Sign = Literal[-1, 1]


class DeltaAccumulator:
    """The deltas of one transaction. A changed row is added twice: its old version with sign -1, and its new with 1.

    Call `add_step`, `update_run_totals`, `add_run` and `save`, in that order.
    """

    def __init__(self, runs: Mapping[int, RunRow]) -> None:
        self._runs = runs
        self._totals_by_run_id: defaultdict[int, list[Totals]] = defaultdict(list)
        self._spend: defaultdict[counters.SpendKey, list[Totals]] = defaultdict(list)
        self._delegated_spend: defaultdict[counters.SpendKey, list[Totals]] = defaultdict(list)
        self._rollups: defaultdict[RollupKey, UsageAggregate] = defaultdict(UsageAggregate)
        self._changed_run_ids: set[int] = set()
        self._run_agents: set[str] = set()
        self._conversation_runs: list[tuple[RunRow, int]] = []
        self._changed_times_us: set[int] = set()

    def add_step(self, step: StepRow, sign: Sign) -> None:
        """Add or subtract the step's contribution to its run, to budget counters and to rollups."""
        run = self._runs[step.run_id]
        self.mark_times_changed(step.billed_us, run.started_us)  # a segment also has the names in a free step
        totals = step.totals
        if (step.kind != "other" and step.repeats != "copy") or totals.model_calls:
            run.visible_step_count += sign
        if totals == ZERO_TOTALS:
            return
        if sign < 0:
            totals = -totals
        slot_us = step.billed_us // SLOT_US * SLOT_US
        if step.kind == "tool":
            aggregate = self._rollups["tool", slot_us, step.agent, step.name, "", step.user, step.tags]
            aggregate.add_sample(step.ended_us - step.started_us, sign)
        else:
            aggregate = self._rollups["model", slot_us, step.agent, step.model, step.provider, step.user, step.tags]
        aggregate.parts.append(totals)
        self._spend[slot_us, step.agent, step.user, step.tags].append(totals)
        if step.enclosing_agents:
            for agent in decode_agents(step.enclosing_agents):
                self._rollups["delegated", slot_us, agent, "", "", step.user, step.tags].parts.append(totals)
                self._delegated_spend[slot_us, agent, step.user, step.tags].append(totals)
        self._totals_by_run_id[step.run_id].append(totals)

    def update_run_totals(self) -> None:
        """Add the steps' deltas to their runs' totals."""
        for run_id, deltas in self._totals_by_run_id.items():
            run = self._runs[run_id]
            if run.totals is ZERO_TOTALS and len(deltas) == 1:  # common for a new run, and much faster than a sum
                run.totals = deltas[0]
            else:
                run.totals = sum_totals([run.totals, *deltas])

    def add_run(self, run: RunRow, sign: Sign) -> None:
        """Add or subtract a visible run's contribution to its conversation and the `run` dimension of the rollups."""
        if not run.visible_step_count:
            return
        slot_us = run.started_us // SLOT_US * SLOT_US
        aggregate = self._rollups["run", slot_us, run.agent, build_outcome(run.status, run.looping), "", "", ""]
        aggregate.runs += sign
        aggregate.add_sample(run.totals.cost_nanos, sign)
        aggregate.parts.append(run.totals if sign > 0 else -run.totals)
        self._changed_run_ids.add(run.id)
        self._run_agents.add(run.agent)
        if run.conversation:
            self._conversation_runs.append((run, sign))

    def mark_times_changed(self, *times_us: int) -> None:
        """Make `save` delete the column store's segments that contain one of `times_us`."""
        self._changed_times_us.update(times_us)

    def save(self, project: LockedProject) -> None:
        """Create new agents, update the budget counters, and queue the rollup deltas and changed runs for workers."""
        ensure_agents(project, self._run_agents.union(agent for _, agent, _, _ in self._spend))
        counters.add_spend(project, self._spend, self._delegated_spend)
        rollups.append_deltas(project.id, self._rollups)
        invalidate_segments(project, self._changed_times_us)
        enqueue_run_changes(project, self._changed_run_ids)
        if self._conversation_runs:
            update_conversations(project, self._conversation_runs)
