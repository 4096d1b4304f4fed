"""Applies the filters of a run search to the tables of `run_columns`."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from django.db.models import Q

from runtab.core.protocol import MAX_TIME_US
from tracker.accounts.project_lock import ProjectState
from tracker.columnar.arrays import Array, np
from tracker.columnar.cache import get_cache
from tracker.columnar.segments import BuiltSegment, find_coverage
from tracker.columnar.table import Table
from tracker.runs.dimension_filters import NO_VALUE
from tracker.runs.filters import (
    TRACE_ID_LENGTH,
    RunSearchParams,
    build_run_filter,
    find_earliest_start_us,
    is_trace_id_prefix,
    match_start_time,
    normalize_trace_id,
)
from tracker.runs.models import Run, Status
from tracker.runs.run_columns import FULL_LABEL_SET, Term, get_table_name

_FLAG_FILTERS = ("overrun", "looping", "unpriced", "estimated")  # segments do not have these


class Candidates(NamedTuple):
    """The runs of a project's segments that may match a search."""

    table: Table
    rows: Array  # indexes in `table`
    is_certain: Array  # for each of `rows`; otherwise the run matches only if it satisfies `condition`
    condition: Q
    gap_conditions: list[Q]  # each selects the matching runs of one time range that is in no segment

    def read_column(self, column: str) -> Array:
        return self.table.read_column(column)[self.rows].astype(np.int64, copy=False)


def find_candidates(project: ProjectState, params: RunSearchParams) -> Candidates | None:
    """Return the candidates, or None if there is no segment or an index finds the runs faster."""
    if _has_selective_index(params):
        return None
    since_us, until_us = params.get_bounds_us(project.zone)
    end_us = MAX_TIME_US if until_us is None else until_us
    segments, gaps = find_coverage(project.id, find_earliest_start_us(project.id, since_us), end_us)
    if not segments:
        return None
    table = Table(get_cache(), segments, "run", required_column="id")
    run_ids = table.read_column("id")
    is_match = np.ones(len(run_ids), bool)
    for matches in _match_columns(table, params, since_us, until_us):
        is_match &= matches
    if params.failed_tool:
        is_match &= np.isin(run_ids, _find_failed_run_ids(table, segments, params, since_us or 0))
    is_full = np.isin(run_ids, _find_run_ids(table, segments, FULL_LABEL_SET))
    for term_run_ids in _match_terms(table, segments, params):
        is_match &= np.isin(run_ids, term_run_ids) | is_full
    rows = np.flatnonzero(is_match)
    is_certain = ~is_full & params.list_filters().isdisjoint(_FLAG_FILTERS)
    if params.q:  # outside ASCII, the rules of letter case depend on the database
        is_ascii = table.cache.get_dictionary("name").match_predicate(table.read_column("name"), str.isascii)
        is_certain &= is_ascii & params.q.isascii()
    condition = build_run_filter(project, params, is_for_few_runs=True)
    gap_conditions = [match_start_time(*gap) & condition for gap in gaps]
    return Candidates(table, rows, is_certain[rows], condition, gap_conditions)


def _has_selective_index(params: RunSearchParams) -> bool:
    return (
        params.list_filters() <= {"status", "text"}
        or params.user not in ("", NO_VALUE)
        or params.status not in (None, Status.OK)
        or any(getattr(params, name) for name in ("conversation", *_FLAG_FILTERS))
        or (is_trace_id_prefix(params.q) and len(normalize_trace_id(params.q)) == TRACE_ID_LENGTH)
    )


def _match_columns(
    table: Table, params: RunSearchParams, since_us: int | None, until_us: int | None
) -> Iterator[Array]:
    """Yield a mask of `table` for each filter on a run's own columns."""
    if since_us is not None:
        yield table.read_column("started_us").astype(np.int64) + table.read_column("duration_us") >= since_us
    if until_us is not None:
        yield table.read_column("started_us") < until_us
    if params.min_cost_usd is not None:
        yield table.read_column("cost_nanos") >= params.min_cost_usd
    if params.max_cost_usd is not None:
        yield table.read_column("cost_nanos") <= params.max_cost_usd
    for column in ("agent", "status"):
        if value := getattr(params, column):
            yield table.match_any(column, [value])
    if params.q:
        has_name = table.cache.get_dictionary("name").match_substring(table.read_column("name"), params.q)
        yield has_name | np.isin(table.read_column("id"), _find_by_trace_id_prefix(params.q))


def _find_by_trace_id_prefix(text: str) -> list[int]:
    """Return the ids of the runs, of any project, whose trace ids start with `text`."""
    if not is_trace_id_prefix(text):
        return []
    prefix = normalize_trace_id(text)
    bounds = (prefix, prefix.ljust(TRACE_ID_LENGTH, "f"))  # unlike LIKE, a range uses the index
    return list(Run.objects.filter(trace_id__range=bounds).values_list("id", flat=True))


def _find_failed_run_ids(
    runs: Table, segments: Sequence[BuiltSegment], params: RunSearchParams, since_us: int
) -> Array:
    failures = Table(runs.cache, segments, "run failure", required_column="id")
    is_match = failures.match_any("tool", [params.failed_tool]) & (failures.read_column("billed_us") >= since_us)
    if params.error_type:
        is_match &= failures.match_any("error_type", [params.error_type])
    return np.compress(is_match, failures.read_column("id"))


def _match_terms(runs: Table, segments: Sequence[BuiltSegment], params: RunSearchParams) -> Iterator[Array]:
    """Yield the ids of the matching runs for each filter on labels or steps."""
    for kind, value in params.list_labels():
        yield _find_run_ids(runs, segments, (kind, value.replace("\n", " ")))
    if params.involving:
        yield _find_run_ids(runs, segments, ("involving", params.involving))
    if absent_fields := set(params.list_no_value_fields()):
        yield _find_run_ids(runs, segments, ("call", ""), lambda fields: absent_fields.isdisjoint(fields.split("\n")))


def _find_run_ids(
    runs: Table, segments: Sequence[BuiltSegment], term: Term, predicate: Callable[[str], bool] | None = None
) -> Array:
    """Return the ids of the runs that have `term`, or else a term of its kind whose value satisfies `predicate`."""
    kind, value = term
    table = Table(runs.cache, segments, get_table_name(term), required_column="id")
    codes = table.read_column(kind)
    dictionary = runs.cache.get_dictionary(kind)
    is_match = dictionary.match_predicate(codes, predicate) if predicate else dictionary.match_any(codes, [value])
    return np.compress(is_match, table.read_column("id"))
