"""Paginated run search, for both the API and the dashboard."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Set
from itertools import accumulate
from operator import attrgetter
from time import monotonic
from typing import Any, NamedTuple

from django.db.models import BigIntegerField, ExpressionWrapper, F, Q

from runtab.core.names import normalize_name
from runtab.core.protocol import MAX_TIME_US
from tracker.accounts.project_lock import ProjectState
from tracker.columnar.arrays import np, sort_first
from tracker.db import sql
from tracker.db.planner_hints import NumericExpression, force_row_filter, match_id_set, match_ids, suppress_index
from tracker.db.transactions import read_snapshot
from tracker.runs.content_search import ContentSearch, RunMatches
from tracker.runs.filters import MAX_PAGE_SIZE, RunSearchParams, build_run_filter, match_start_time, normalize_trace_id
from tracker.runs.models import TOTAL_TOKENS, Run, RunQuerySet
from tracker.runs.search_index.candidates import find_candidate_run_ids
from tracker.runs.segment_search import Candidates, find_candidates
from tracker.runs.text_matching import TextQuery
from tracker.runs.time_range import InvalidQueryError, TimeRangeParams

# See `_query_runs`.
MAX_INDEX_SCAN_ROWS = 2000
INDEX_SCAN_ROWS_PER_RUN = 40
CANDIDATE_BATCH_GROWTH = 8
ITERATION_BATCH_SIZE = 4 * MAX_PAGE_SIZE
TEXT_SCAN_TIMEOUT_S = 0.7
MAX_SCAN_BATCH_STEPS = 4000
MAX_SORTED_CANDIDATES = 10_000  # more candidates are not looked up by id, but picked from a scan of the runs

_SORT_KEYS: dict[str, NumericExpression] = {
    "started": F("started_us"),
    "cost": F("cost_nanos"),
    "tokens": TOTAL_TOKENS,
    "duration": F("duration_us"),
}
# The columns of a segment whose sum is each sort key.
_SORT_COLUMNS = {
    "started": ["started_us"],
    "cost": ["cost_nanos"],
    "tokens": ["input_tokens", "output_tokens"],
    "duration": ["duration_us"],
}
_CURSOR = re.compile(r"(?P<sort>[a-z]+)\.(?P<sort_key>[0-9]{1,18})\.(?P<run_id>[0-9]{1,18})")


class RunSearchPage(NamedTuple):
    runs: list[Run]
    next: str | None  # the cursor of the next page, if there is one
    # The remaining fields are only for a search by `text`.
    matches_by_run_id: Mapping[int, RunMatches] = {}
    timed_out: bool = False  # the page is not full, but the runs from `next` on have not been searched
    last_searched_us: int = 0  # the start of the last run that was searched


class _ScannedRun(NamedTuple):
    id: int
    step_count: int
    started_us: int
    sort_key: int


def search_runs(project: ProjectState, params: RunSearchParams) -> RunSearchPage:
    """Return one page of the runs that match `params`."""
    if params.text:
        return _scan_for_text(project, params)
    runs = _fetch_runs(project, build_run_filter(project, params), params, count=params.limit + 1)
    if len(runs) <= params.limit:
        return RunSearchPage(runs, None)
    runs = runs[: params.limit]
    return RunSearchPage(runs, _build_cursor(params, runs[-1]))


def iterate_runs(project: ProjectState, params: RunSearchParams) -> Iterator[Run]:
    """Yield every matching run, one page per query, so that a slow consumer keeps no transaction open."""
    cursor: str | None = ""
    while cursor is not None:
        with read_snapshot():
            page = search_runs(project, params.model_copy(update={"cursor": cursor, "limit": ITERATION_BATCH_SIZE}))
        yield from page.runs
        cursor = page.next


def find_costliest_runs(project: ProjectState, time_range: TimeRangeParams, count: int, **filters: Any) -> list[Run]:
    """Return the `count` runs that cost the most. `filters` are fields of `RunSearchParams`."""
    return search_runs(project, RunSearchParams(**dict(time_range), sort="cost", limit=count, **filters)).runs


def find_run(project_id: int, trace_id: str) -> Run | None:
    """Return the run with a trace id that a user supplied, or None."""
    return Run.objects.filter_by_trace_ids(project_id, normalize_trace_id(normalize_name(trace_id))).first()


def _scan_for_text(project: ProjectState, params: RunSearchParams) -> RunSearchPage:
    """Search the filtered runs in their sort order, until the page is full or `TEXT_SCAN_TIMEOUT_S` has passed.

    At least one run is searched, so that following `next` always ends.
    """
    deadline = monotonic() + TEXT_SCAN_TIMEOUT_S
    matches_by_run_id: dict[int, RunMatches] = {}
    last_run = None
    next_cursor = None
    timed_out = False
    for run, matches in _iterate_scanned_runs(project, params):
        is_page_full = len(matches_by_run_id) == params.limit
        if last_run and (monotonic() > deadline or (is_page_full and matches)):
            next_cursor = _build_cursor(params, last_run)
            timed_out = not is_page_full
            break
        if matches:
            matches_by_run_id[run.id] = matches
        last_run = run
    runs_by_id = Run.objects.in_bulk(matches_by_run_id)
    return RunSearchPage(
        runs=[runs_by_id[run_id] for run_id in matches_by_run_id],
        next=next_cursor,
        matches_by_run_id=matches_by_run_id,
        timed_out=timed_out,
        last_searched_us=last_run.started_us if last_run else 0,
    )


def _iterate_scanned_runs(
    project: ProjectState, params: RunSearchParams
) -> Iterator[tuple[_ScannedRun, RunMatches | None]]:
    """Yield the runs that satisfy the other filters and may contain `params.text`, each with its matches."""
    query = TextQuery(params.text)
    content_search = ContentSearch(project.id, query)
    candidate_ids = find_candidate_run_ids(project.id, query)
    batch_steps = MAX_SCAN_BATCH_STEPS // 16  # doubles, because the first runs may fill the page or be very large
    for page in _iterate_run_pages(project, params, candidate_ids):
        pending_runs = [run for run in page if candidate_ids is None or run.id in candidate_ids]
        while pending_runs:
            run_count = bisect_right(list(accumulate(run.step_count for run in pending_runs)), batch_steps) or 1
            batch = pending_runs[:run_count]
            del pending_runs[:run_count]
            yield from zip(batch, content_search.iterate_matches([run.id for run in batch]), strict=True)
            batch_steps = min(2 * batch_steps, MAX_SCAN_BATCH_STEPS)
        if candidate_ids is not None and page and page[-1].id not in candidate_ids:
            yield page[-1], None  # lets the caller time out between candidates


def _iterate_run_pages(
    project: ProjectState, params: RunSearchParams, candidate_ids: Set[int] | None
) -> Iterator[list[_ScannedRun]]:
    """Yield the runs that satisfy the filters other than `text`, in order. It may omit those that are no candidate."""
    condition = build_run_filter(project, params)
    columns = _ScannedRun._fields[:-1]
    if candidate_ids is not None and len(candidate_ids) <= MAX_SORTED_CANDIDATES:
        runs = _build_sorted_queryset(suppress_index(_SORT_KEYS[params.sort]), params).filter_visible()
        runs = runs.filter(match_id_set(candidate_ids), force_row_filter(Q(condition, project=project.id)))
        yield list(map(_ScannedRun._make, runs.values_list(*columns, "sort_key")))
        return
    while True:
        page = list(map(_ScannedRun._make, _fetch_runs(project, condition, params, ITERATION_BATCH_SIZE, columns)))
        yield page
        if len(page) < ITERATION_BATCH_SIZE:
            return
        params = params.model_copy(update={"cursor": _build_cursor(params, page[-1])})


def _build_cursor(params: RunSearchParams, last_run: Any) -> str:
    """Return the cursor of the runs after `last_run`, which `_fetch_runs` has given a `sort_key`."""
    return f"{params.sort}.{last_run.sort_key}.{last_run.id}"


def _fetch_runs(
    project: ProjectState, condition: Q, params: RunSearchParams, count: int, columns: tuple[str, ...] = ()
) -> list[Any]:
    """Return the first `count` visible runs after the cursor that satisfy `condition`.

    With `columns`, each run is a tuple of those and its sort key.
    """
    candidates = find_candidates(project, params)
    if not candidates:
        return _query_runs(project.id, condition, params, count, columns)
    runs = _fetch_candidates(candidates, params, count, columns)
    # A gap is read through the index of start times.
    sort_key = _SORT_KEYS[params.sort] if params.sort == "started" else suppress_index(_SORT_KEYS[params.sort])
    queryset = _build_sorted_queryset(sort_key, params).filter(project=project.id).filter_visible()
    for gap_condition in candidates.gap_conditions:
        runs += _fetch_first(queryset.filter(gap_condition), count, columns)
    return sorted(runs, key=attrgetter("sort_key", "id"), reverse=params.order == "desc")[:count]


def _fetch_candidates(
    candidates: Candidates, params: RunSearchParams, count: int, columns: tuple[str, ...]
) -> list[Any]:
    """Sort the candidates after the cursor in memory, and fetch them in growing batches until `count` have matched."""
    sign = -1 if params.order == "desc" else 1
    run_ids = candidates.read_column("id")
    sort_keys = np.sum([candidates.read_column(column) for column in _SORT_COLUMNS[params.sort]], axis=0)
    if params.cursor:
        last_key, last_id = _parse_cursor(params)
        is_after_cursor = sign * np.where(sort_keys == last_key, run_ids - last_id, sort_keys - last_key) > 0
        run_ids = run_ids[is_after_cursor]
        sort_keys = sort_keys[is_after_cursor]
    queryset = _build_sorted_queryset(suppress_index(_SORT_KEYS[params.sort]), params)
    queryset = queryset.filter(force_row_filter(candidates.condition))
    runs: list[Any] = []
    start = 0
    end = count
    while len(runs) < count and start < len(run_ids):
        batch_ids = run_ids[sort_first([sign * sort_keys, sign * run_ids], end)[start:end]].tolist()
        runs += _fetch_first(queryset.filter(match_id_set(batch_ids)), count, columns)
        start = end
        end *= CANDIDATE_BATCH_GROWTH
    return runs


def _query_runs(
    project_id: int, condition: Q, params: RunSearchParams, count: int, columns: tuple[str, ...]
) -> list[Any]:
    """Like `_fetch_runs`, without segments.

    Scanning the sort key's index is fast if matches are common, but causes much random I/O if they are rare. So only
    its first entries are tried: `INDEX_SCAN_ROWS_PER_RUN` for each of `count`, up to `MAX_INDEX_SCAN_ROWS`. If those
    have too few matches, all matches are read in order of start time, and then sorted.
    """
    sort_key = _SORT_KEYS[params.sort]
    in_project = Q(project=project_id)

    def fetch(runs: RunQuerySet) -> list[Any]:
        return _fetch_first(runs, count, columns)

    if params.conversation:
        # A conversation has few runs and its own index, but SQLite would prefer the sort key's index.
        sort_key = suppress_index(sort_key)
    if params.sort == "started" or params.conversation or params.failed_tool or not condition or _is_table_small():
        return fetch(_build_sorted_queryset(sort_key, params).filter(in_project, condition).filter_visible())

    scan_count = min(INDEX_SCAN_ROWS_PER_RUN * count, MAX_INDEX_SCAN_ROWS)
    candidate_ids = _build_sorted_queryset(sort_key, params).filter(in_project).values("id")[:scan_count]
    queryset = _build_sorted_queryset(suppress_index(sort_key), params).filter_visible()
    runs = fetch(queryset.filter(match_ids(candidate_ids), force_row_filter(condition)))
    if len(runs) == count:
        return runs
    return fetch(queryset.filter(in_project, condition, match_start_time(0, MAX_TIME_US)))


def _fetch_first(runs: RunQuerySet, count: int, columns: tuple[str, ...]) -> list[Any]:
    return list(runs.values_list(*columns, "sort_key", named=True)[:count] if columns else runs[:count])


def _is_table_small() -> bool:
    """Return whether a scan of `MAX_INDEX_SCAN_ROWS` index entries covers every run."""
    [(max_id,)] = sql.run_query("SELECT COALESCE(MAX(id), 0) FROM runs_run")
    return bool(max_id <= MAX_INDEX_SCAN_ROWS)


def _build_sorted_queryset(sort_key: NumericExpression, params: RunSearchParams) -> RunQuerySet:
    """Return all runs after `params.cursor`, annotated with and ordered by `sort_key`."""
    sign = "-" if params.order == "desc" else ""
    # Django types any sum as a 32-bit integer, and on PostgreSQL would drop a comparison with a larger cursor value.
    runs = Run.objects.annotate(sort_key=ExpressionWrapper(sort_key, BigIntegerField()))
    runs = runs.order_by(f"{sign}sort_key", f"{sign}id")
    if not params.cursor:
        return runs
    last_key, last_id = _parse_cursor(params)
    if params.order == "desc":
        return runs.filter(Q(sort_key__lte=last_key), Q(sort_key__lt=last_key) | Q(id__lt=last_id))
    return runs.filter(Q(sort_key__gte=last_key), Q(sort_key__gt=last_key) | Q(id__gt=last_id))


def _parse_cursor(params: RunSearchParams) -> tuple[int, int]:
    """Return the sort key and the id of the last run of the previous page."""
    cursor = _CURSOR.fullmatch(params.cursor)
    if not cursor or cursor["sort"] != params.sort:
        raise InvalidQueryError(
            f"`cursor` must be the `next` of a page with the same sort ({params.sort}), got {params.cursor[:50]!r}."
        )
    return int(cursor["sort_key"]), int(cursor["run_id"])
