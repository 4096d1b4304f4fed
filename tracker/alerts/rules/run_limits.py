"""Compares runs with the per-run budgets that apply to them, for the `overrun` and `threshold` rules."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from tracker.accounts.project_lock import ProjectState
from tracker.alerts.rules.context import RunState
from tracker.budgets import versions
from tracker.budgets.models import Budget
from tracker.budgets.partitions import BudgetPartition, query_limits
from tracker.budgets.run_partitions import RunScope, list_run_partitions, query_run_totals


class RunUsage(NamedTuple):
    """A run's spend under one budget, in the budget's unit."""

    run: RunState
    budget: Budget
    spent: int
    limit: int  # including grants
    partition: BudgetPartition

    @property
    def agent(self) -> str:
        """The sub-agent whose part of the run is limited, or else the agent that started the run."""
        return self.partition.agent or self.run.agent


def find_run_usages(
    project: ProjectState, runs: Iterable[RunState], is_candidate: Callable[[Budget, int], bool]
) -> list[RunUsage]:
    """Return the usages for which `is_candidate(budget, spent)` is true. Grants are queried only for those."""
    keys = []
    for run in runs:
        budgets = versions.get_index_at(project, run.finished_us, run.id)
        if budgets.has_run_budgets:
            scope = RunScope(run.trace_id, run.agent, run.user, run.labels)
            keys += [(run, budget, partition) for budget, partition in list_run_partitions(budgets, scope)]
    part_totals = query_run_totals(project.id, [partition for *_, partition in keys if partition.is_part_of_run])
    candidates = []
    for run, budget, partition in keys:
        totals = part_totals.get(partition, run)
        spent = totals.cost_nanos if budget.unit == "usd" else totals.input_tokens + totals.output_tokens
        if is_candidate(budget, spent):
            candidates.append(RunUsage(run, budget, spent, budget.limit, partition))
    limits = query_limits([(usage.budget, usage.partition) for usage in candidates])
    return [usage._replace(limit=limit) for usage, limit in zip(candidates, limits, strict=True)]
