"""The partitions of `run` budgets: a whole run, or the part of it that has a tag or belongs to a sub-agent."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from runtab.core.budget import BudgetIndex
from runtab.core.tags import decode_tags
from tracker.budgets.models import Budget
from tracker.budgets.partitions import BudgetPartition, parse_cached_tags, select_tag
from tracker.db import bulk, sql
from tracker.runs.enclosing_agents import decode_agents
from tracker.runs.labels import LabelSetField
from tracker.runs.models import Run
from tracker.runs.totals import TOTALS_COLUMNS, Totals, sum_totals


class RunScope(NamedTuple):
    """The columns of a run that `run` budgets are matched on."""

    trace_id: str
    agent: str
    user: str
    labels: str


def list_run_partitions(budgets: BudgetIndex[Budget], run: RunScope) -> list[tuple[Budget, BudgetPartition]]:
    """Return each of `budgets` that limits some of the calls of `run`, with the partition that counts them."""
    if not budgets.has_run_budgets:
        return []
    agents = LabelSetField.get_values(run.labels, "agent") if budgets.covers_sub_agent_runs else ()
    untagged_matches = budgets.find_for_run(run.agent, run.user, agents, {})
    partitions = []
    for tags in list_run_tags(budgets, run):
        matches = budgets.find_for_run(run.agent, run.user, agents, tags)
        untagged_matches = [match for match in untagged_matches if match in matches]  # a tag budget may override one
        partitions += [
            (budget, BudgetPartition(agent=agent, trace_id=run.trace_id, tag=select_tag(budget, tags)))
            for budget, agent in matches
            if budget.tag
        ]
    partitions += [(budget, BudgetPartition(agent=agent, trace_id=run.trace_id)) for budget, agent in untagged_matches]
    return partitions


def list_run_tags(budgets: BudgetIndex[Budget], run: RunScope) -> list[Mapping[str, str]]:
    """Return each tag of `run` whose key one of `budgets` has. Its steps can have several values for one key."""
    labels = LabelSetField.get_values(run.labels, "tag") if budgets.tag_keys else ()
    tag_sets = (parse_cached_tags((label,)) for label in labels)
    return [tags for tags in tag_sets if not budgets.tag_keys.isdisjoint(tags)]


def query_run_totals(
    project_id: int, partitions: Collection[BudgetPartition], columns: Sequence[str] = TOTALS_COLUMNS
) -> dict[BudgetPartition, Totals]:
    """Return the totals of each of `partitions` whose run is stored. A part of a run is summed from its steps.

    The totals other than `columns` are zero.
    """

    def build_totals(amounts: Sequence[int]) -> Totals:
        return Totals(**dict(zip(columns, amounts, strict=True)))

    if not partitions:
        return {}
    keys = {(partition.trace_id,) for partition in partitions}
    rows = bulk.select_by_keys(
        Run, ("trace_id", "id", *columns), ("trace_id",), keys, f"project_id + 0 = {project_id:d}"
    )
    rows_by_trace_id = {trace_id: row for trace_id, *row in rows}
    totals_by_partition = {}
    parts_by_run_id = defaultdict(list)
    for partition in set(partitions):
        if row := rows_by_trace_id.get(partition.trace_id):
            if partition.is_part_of_run:
                parts_by_run_id[row[0]].append(partition)
            else:
                totals_by_partition[partition] = build_totals(row[1:])

    addends: dict[BudgetPartition, list[Totals]] = {part: [] for parts in parts_by_run_id.values() for part in parts}
    for run_id, agent, enclosing_agents, tags, *sums in _sum_steps(parts_by_run_id, columns):
        for part in parts_by_run_id[run_id]:
            has_agent = part.agent in ("", agent, *decode_agents(enclosing_agents))
            if has_agent and part.tags.items() <= decode_tags(tags).items():
                addends[part].append(build_totals(sums))
    return totals_by_partition | {part: sum_totals(totals) for part, totals in addends.items()}


def _sum_steps(run_ids: Collection[int], columns: Sequence[str]) -> list[tuple[Any, ...]]:
    """Return the sums of `columns` over the runs' steps, after their run id, agent, enclosing agents and tags."""
    if not run_ids:
        return []
    sums_sql = ", ".join(f"CAST(SUM({column}) AS BIGINT)" for column in columns)
    has_amount_sql = " OR ".join(f"{column} <> 0" for column in columns)
    return sql.run_query(
        f"SELECT run_id, agent, enclosing_agents, tags, {sums_sql} FROM runs_step "
        f"WHERE run_id IN ({', '.join(f'{run_id:d}' for run_id in run_ids)}) AND ({has_amount_sql}) GROUP BY 1, 2, 3, 4"
    )
