"""The number and the totals of the runs that match a search."""

from typing import NamedTuple

from django.db.models import Count, Q, Sum

from tracker.accounts.project_lock import ProjectState
from tracker.common.timestamps import SLOT_US, round_up_to_slot
from tracker.db.planner_hints import force_row_filter, match_id_set
from tracker.runs.filters import RunSearchParams, build_run_filter
from tracker.runs.models import Run
from tracker.runs.run_columns import SUMMED_COLUMNS
from tracker.runs.segment_search import Candidates, find_candidates
from tracker.runs.totals import Totals, sum_totals
from tracker.usage.outcomes import get_outcome_status
from tracker.usage.queries import query_usage
from tracker.usage.row_source import MAX_TIMESTAMP_US

_ROLLUP_FILTERS = {"agent", "status"}  # the filters that the rollups of runs can apply


class RunTotals(NamedTuple):
    run_count: int
    totals: Totals  # only its cost and token counts, and its counts of inexact calls, are complete


def sum_runs(runs: list[Run]) -> RunTotals:
    return RunTotals(len(runs), sum_totals(run.totals for run in runs))


def sum_matching_runs(project: ProjectState, params: RunSearchParams) -> RunTotals:
    """Sum the runs on every page of a search. If its filters allow, those that start in whole slots are in rollups."""
    condition = build_run_filter(project, params) & Q(project=project.id)
    if params.list_filters() - _ROLLUP_FILTERS:
        candidates = find_candidates(project, params)
        return _sum_candidates(project.id, candidates) if candidates else _sum_rows(condition)

    since_us, until_us = params.get_bounds_us(project.zone)
    end_us = MAX_TIMESTAMP_US if until_us is None else until_us // SLOT_US * SLOT_US
    start_us = round_up_to_slot(since_us or 0)
    if start_us >= end_us:
        return _sum_rows(condition)
    outcomes = query_usage(project, start_us, end_us, by=["name"], dimensions=["run"], agent=params.agent or None)
    parts = [
        RunTotals(aggregate.runs, aggregate.totals)
        for (outcome,), aggregate in outcomes.items()
        if params.status in (None, get_outcome_status(outcome))
    ]
    # SQLite uses the first of two bounds on one side of an index range, so the narrower comes first.
    if since_us:
        parts.append(_sum_rows(Q(started_us__lt=start_us) & condition))
    if until_us is not None and until_us > end_us:
        parts.append(_sum_rows(Q(started_us__gte=end_us) & condition))
    return _sum_parts(parts)


def _sum_candidates(project_id: int, candidates: Candidates) -> RunTotals:
    """Sum the candidates that certainly match from their segments, and every other match in the database."""
    is_certain = candidates.is_certain
    sums = {column: int(candidates.read_column(column).sum(where=is_certain)) for column in SUMMED_COLUMNS}
    parts = [RunTotals(int(is_certain.sum()), Totals(**sums))]
    if uncertain_ids := candidates.read_column("id")[~is_certain].tolist():
        parts.append(_sum_rows(match_id_set(uncertain_ids) & force_row_filter(candidates.condition)))
    parts += [_sum_rows(condition & Q(project=project_id)) for condition in candidates.gap_conditions]
    return _sum_parts(parts)


def _sum_parts(parts: list[RunTotals]) -> RunTotals:
    return RunTotals(sum(part.run_count for part in parts), sum_totals(part.totals for part in parts))


def _sum_rows(condition: Q) -> RunTotals:
    runs = Run.objects.filter(condition).filter_visible()
    sums = runs.aggregate(run_count=Count("*"), **{f"sum_{name}": Sum(name, default=0) for name in SUMMED_COLUMNS})
    return RunTotals(sums["run_count"], Totals(**{name: int(sums[f"sum_{name}"]) for name in SUMMED_COLUMNS}))
