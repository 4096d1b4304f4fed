"""Recomputes every run and conversation total, rollup, segment and counter from the steps, and reports mismatches.

The sums are computed in SQL, independently of the ledger's arithmetic, and one day or id range at a time.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from django.db.models import Max, Min

from runtab.core.budget import BudgetIndex
from tracker.accounts.models import Project
from tracker.accounts.project_lock import ProjectState, get_project_state
from tracker.budgets import counters
from tracker.budgets.models import COUNTER_SET_ID, Budget, Counter
from tracker.columnar.arrays import decode_integers
from tracker.columnar.models import Column, Segment
from tracker.common.timestamps import SLOT_US, get_period_bounds
from tracker.db import sql
from tracker.db.transactions import read_snapshot
from tracker.runs.enclosing_agents import decode_agents
from tracker.runs.models import Run
from tracker.runs.totals import TOTALS_COLUMNS, ZERO_TOTALS, Totals, sum_totals
from tracker.usage.aggregate import KEY_COLUMNS, RollupKey
from tracker.usage.cuboids import CUBOIDS
from tracker.usage.models import Rollup, UsageDelta
from tracker.usage.outcomes import build_outcome
from tracker.usage.segment_builder import build_columns
from tracker.usage.tags import find_wide_keys

RUN_BATCH_SIZE = 5000

_MIN_TIMESTAMP_US = -(2**62)
_SLOT_CUBOID_IDS = frozenset(cuboid.id for cuboid in CUBOIDS if cuboid.has_slots)
_SUM_EXPRESSIONS = ", ".join(f"CAST(COALESCE(SUM({column}), 0) AS BIGINT)" for column in TOTALS_COLUMNS)

type _RollupKey = tuple[int, RollupKey]  # with the id of its cuboid first


class _Rollups:
    """Unsummed totals, and run counts, by rollup key."""

    def __init__(self, project: ProjectState) -> None:
        self.addends: defaultdict[_RollupKey, list[Totals]] = defaultdict(list)
        self.run_counts: defaultdict[_RollupKey, int] = defaultdict(int)
        wide_keys = find_wide_keys(project.id)
        self._projections = {cuboid.id: cuboid.build_projection(wide_keys) for cuboid in CUBOIDS}

    def add_usage(self, key: RollupKey, totals: Totals, run_count: int = 0) -> None:
        """Add the usage of steps, of runs or of a delta to each cuboid that has its dimension."""
        for cuboid in CUBOIDS:
            if key[0] in cuboid.dimensions:
                self.add_row(cuboid.id, key, totals, run_count)

    def add_row(self, cuboid_id: int, key: RollupKey, totals: Totals, run_count: int) -> None:
        """Add to one cuboid. A stored row is projected too, because its tag keys may have become wide since."""
        rollup_key = (cuboid_id, self._projections[cuboid_id](key))
        self.addends[rollup_key].append(totals)
        if run_count:
            self.run_counts[rollup_key] += run_count

    def sum_by_slot(self) -> dict[_RollupKey, Totals]:
        return _sum_addends({key: addends for key, addends in self.addends.items() if key[0] in _SLOT_CUBOID_IDS})

    def sum_by_day(self, day_start_us: int) -> dict[_RollupKey, Totals]:
        addends: defaultdict[_RollupKey, list[Totals]] = defaultdict(list)
        for (cuboid_id, key), totals in self.addends.items():
            addends[cuboid_id, (key[0], day_start_us, *key[2:])] += totals
        return _sum_addends(addends)


class _ExpectedUsage(NamedTuple):
    """One day's usage, recomputed from steps and runs."""

    rollups: _Rollups
    spend: dict[counters.SpendKey, list[Totals]]
    delegated_spend: dict[counters.SpendKey, list[Totals]]  # by enclosing agent


def find_mismatches() -> Iterator[str]:
    """Yield a description of each stored total that differs from its recomputed value, in every project."""
    with read_snapshot():
        for project in Project.objects.order_by("id"):
            for mismatch in _check_project(get_project_state(project)):
                yield f"{project.name}: {mismatch}"


def _check_project(project: ProjectState) -> Iterator[str]:
    yield from _check_runs(project)
    yield from _check_conversations(project)
    yield from _check_segments(project)
    budgets = BudgetIndex(Budget.objects.filter(project_id=project.id))
    expected_counters: dict[counters.CounterKey, Totals] = {}
    months = set()
    for start_us, end_us in _iterate_days_with_data(project):
        months.add(get_period_bounds("month", start_us, project.zone))
        expected = _compute_expected_usage(project, start_us, end_us)
        yield from _check_day(project, start_us, end_us, expected.rollups)
        day_counters = counters.group_spend_by_counter(budgets, expected.spend, expected.delegated_spend, project.zone)
        for key, totals in day_counters.items():
            expected_counters[key] = sum_totals([expected_counters.get(key, ZERO_TOTALS), totals])
    for start_us, end_us in sorted(months):
        for cuboid in CUBOIDS:
            yield from _compare_totals(
                "month rollup",
                stored=_sum_rollups(project, cuboid.id, Rollup.Grain.MONTH, start_us, end_us),
                expected=_sum_rollups(project, cuboid.id, Rollup.Grain.DAY, start_us, end_us),
            )
    yield from _compare_totals("counter", stored=_load_counters(project), expected=expected_counters)


def _check_runs(project: ProjectState) -> Iterator[str]:
    """Compare each run's step count and totals with its steps."""
    bounds = Run.objects.aggregate(min_id=Min("id", default=1), max_id=Max("id", default=0))
    for first_id in range(bounds["min_id"], bounds["max_id"] + 1, RUN_BATCH_SIZE):
        id_range = (first_id, first_id + RUN_BATCH_SIZE - 1)
        step_sums = sql.run_query(
            f"SELECT run_id, COUNT(*), {_SUM_EXPRESSIONS} FROM runs_step "
            "WHERE run_id BETWEEN %s AND %s GROUP BY run_id",
            id_range,
        )
        expected_by_run_id = {run_id: (count, Totals.from_columns(sums)) for run_id, count, *sums in step_sums}
        runs = Run.objects.filter(id__range=id_range)
        columns = ("id", "project_id", "trace_id", "step_count", *TOTALS_COLUMNS)
        for run_id, project_id, trace_id, step_count, *sums in runs.values_list(*columns):
            if project_id != project.id:
                continue
            expected_count, expected_totals = expected_by_run_id.get(run_id, (0, ZERO_TOTALS))
            if step_count != expected_count:
                yield f"run {trace_id}: step_count is {step_count}, but it has {expected_count} steps"
            yield from _compare_columns("run", trace_id, Totals.from_columns(sums), expected_totals)


def _check_conversations(project: ProjectState) -> Iterator[str]:
    """Compare each conversation's run count and totals with its visible runs."""
    negated_columns = ", ".join(f"-{column}" for column in TOTALS_COLUMNS)
    has_difference = " OR ".join(f"SUM({column}) <> 0" for column in ("run_count", *TOTALS_COLUMNS))
    rows = sql.run_query(
        f"SELECT name FROM (SELECT name, run_count, {sql.quote_columns(TOTALS_COLUMNS)} FROM runs_conversation "
        f"WHERE project_id = %s UNION ALL SELECT conversation, -1, {negated_columns} FROM runs_run "
        "WHERE project_id = %s AND conversation <> '' AND visible_step_count > 0) AS amounts "
        f"GROUP BY name HAVING {has_difference}",
        (project.id, project.id),
    )
    for (name,) in rows:
        yield f"conversation {name}: its totals differ from the sum of its runs"


def _check_segments(project: ProjectState) -> Iterator[str]:
    """Compare each segment's columns with those that its steps and runs give."""

    def decode_columns(columns: Iterable[Column]) -> set[tuple[str, str, bytes, str]]:
        return {
            (column.table, column.name, decode_integers(bytes(column.data)).tobytes(), column.strings_json)
            for column in columns
        }

    for segment in Segment.objects.filter(project_id=project.id, is_built=True):
        differences = decode_columns(segment.columns.all()) ^ decode_columns(build_columns(project, segment))
        for table, name in sorted({difference[:2] for difference in differences}):
            yield f"segment {segment.id}: the column {name} of the table {table} differs from its steps and runs"


def _iterate_days_with_data(project: ProjectState) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each local day that has a step, a run, a usage delta or a rollup."""
    # A table, its time column and a condition, such that each minimum is one index lookup.
    sources = [("runs_step", "billed_us", ""), ("runs_run", "started_us", ""), ("usage_usagedelta", "start_us", "")]
    sources += [
        ("usage_rollup", "start_us", f"AND cuboid = {cuboid.id} AND grain = {grain} AND dimension = '{dimension}'")
        for cuboid in CUBOIDS
        for grain in Rollup.Grain.values
        for dimension in cuboid.get_stored_dimensions(cuboid.dimensions)
    ]
    end_us = _MIN_TIMESTAMP_US
    while True:
        minimums = " UNION ALL ".join(
            f"SELECT MIN({column}) AS min_us FROM {table} "
            f"WHERE project_id = {project.id:d} AND {column} >= {end_us:d} {condition}"
            for table, column, condition in sources
        )
        [(next_us,)] = sql.run_query(f"SELECT MIN(min_us) FROM ({minimums}) AS minimums")
        if next_us is None:
            return
        start_us, end_us = get_period_bounds("day", next_us, project.zone)
        yield start_us, end_us


def _compute_expected_usage(project: ProjectState, start_us: int, end_us: int) -> _ExpectedUsage:
    expected = _ExpectedUsage(rollups=_Rollups(project), spend=defaultdict(list), delegated_spend=defaultdict(list))
    params = (project.id, start_us, end_us)
    step_sums = sql.run_query(
        f"SELECT billed_us / {SLOT_US} * {SLOT_US}, agent, \"user\", kind = 'tool', "
        f"CASE kind WHEN 'tool' THEN name ELSE model END, enclosing_agents, provider, tags, {_SUM_EXPRESSIONS} "
        "FROM runs_step WHERE project_id = %s AND billed_us >= %s AND billed_us < %s GROUP BY 1, 2, 3, 4, 5, 6, 7, 8",
        params,
    )
    for slot_us, agent, user, is_tool, name, enclosing_agents, provider, tags, *sums in step_sums:
        totals = Totals.from_columns(sums)
        expected.spend[slot_us, agent, user, tags].append(totals)
        expected.rollups.add_usage(("tool" if is_tool else "model", slot_us, agent, name, provider, user, tags), totals)
        for enclosing_agent in decode_agents(enclosing_agents):
            expected.delegated_spend[slot_us, enclosing_agent, user, tags].append(totals)
            expected.rollups.add_usage(("delegated", slot_us, enclosing_agent, "", "", user, tags), totals)

    run_sums = sql.run_query(
        f"SELECT started_us / {SLOT_US} * {SLOT_US}, agent, status, looping, COUNT(*), {_SUM_EXPRESSIONS} "
        "FROM runs_run WHERE project_id = %s AND started_us >= %s AND started_us < %s AND visible_step_count > 0 "
        "GROUP BY 1, 2, 3, 4",
        params,
    )
    for slot_us, agent, status, looping, run_count, *sums in run_sums:
        key = ("run", slot_us, agent, build_outcome(status, looping), "", "", "")
        expected.rollups.add_usage(key, Totals.from_columns(sums), run_count)
    return expected


def _check_day(project: ProjectState, start_us: int, end_us: int, expected: _Rollups) -> Iterator[str]:
    """Compare one day's slot rollups and day rollups with `expected`."""
    slots = _load_rollups(project, Rollup.Grain.SLOT, start_us, end_us)
    days = _load_rollups(project, Rollup.Grain.DAY, start_us, end_us)
    yield from _compare_totals("slot rollup", stored=slots.sum_by_slot(), expected=expected.sum_by_slot())
    yield from _compare_totals("day rollup", stored=days.sum_by_day(start_us), expected=expected.sum_by_day(start_us))
    for key in slots.run_counts.keys() | expected.run_counts.keys():
        if excess_count := slots.run_counts[key] - expected.run_counts[key]:
            yield f"slot rollup {key}: {excess_count:+} runs"


def _load_rollups(project: ProjectState, grain: int, start_us: int, end_us: int) -> _Rollups:
    """Load the rollups of one grain in a time range, and the deltas that have not been merged into them yet."""
    filters = {"project_id": project.id, "start_us__range": (start_us, end_us - 1)}
    columns = (*KEY_COLUMNS, "runs", *TOTALS_COLUMNS)
    key_length = len(KEY_COLUMNS)
    rollups = _Rollups(project)
    for row in UsageDelta.objects.filter(**filters).values_list(*columns):
        rollups.add_usage(row[:key_length], Totals.from_columns(row[key_length + 1 :]), row[key_length])
    for cuboid in CUBOIDS:
        merged = Rollup.objects.filter(cuboid=cuboid.id, grain=grain, dimension__in=Rollup.Dimension.values, **filters)
        for row in merged.values_list(*columns):
            rollups.add_row(cuboid.id, row[:key_length], Totals.from_columns(row[key_length + 1 :]), row[key_length])
    return rollups


def _sum_rollups(project: ProjectState, cuboid_id: int, grain: int, start_us: int, end_us: int) -> dict[Any, Totals]:
    """Sum the rollups of one cuboid and grain over a time range, by their other key columns."""
    dimensions = ", ".join(f"'{dimension}'" for dimension in Rollup.Dimension.values)
    key_columns = tuple(column for column in KEY_COLUMNS if column != "start_us")
    keys_sql = sql.quote_columns(key_columns)
    rows = sql.run_query(
        f"SELECT {keys_sql}, {_SUM_EXPRESSIONS} FROM usage_rollup WHERE project_id = %s AND cuboid = {cuboid_id:d} "
        f"AND grain = {grain:d} AND dimension IN ({dimensions}) AND start_us >= %s AND start_us < %s "
        f"GROUP BY {keys_sql}",
        (project.id, start_us, end_us),
    )
    return {
        (cuboid_id, start_us, row[: len(key_columns)]): Totals.from_columns(row[len(key_columns) :]) for row in rows
    }


def _load_counters(project: ProjectState) -> dict[counters.CounterKey, Totals]:
    columns = (*counters.KEY_COLUMNS, *TOTALS_COLUMNS)
    set_ids = Budget.objects.filter(project_id=project.id).values(set_id=COUNTER_SET_ID)
    rows = Counter.objects.filter(budget__in=set_ids).values_list(*columns)
    return {
        (budget_id, start_us, agent, user, tag): Totals.from_columns(sums)
        for budget_id, start_us, agent, user, tag, *sums in rows
    }


def _sum_addends(addends_by_key: Mapping[_RollupKey, list[Totals]]) -> dict[_RollupKey, Totals]:
    return {key: addends[0] if len(addends) == 1 else sum_totals(addends) for key, addends in addends_by_key.items()}


def _compare_totals(label: str, *, stored: Mapping[Any, Totals], expected: Mapping[Any, Totals]) -> Iterator[str]:
    """Compare the totals of every key. A missing key has zero totals."""
    for key in stored.keys() | expected.keys():
        yield from _compare_columns(label, key, stored.get(key, ZERO_TOTALS), expected.get(key, ZERO_TOTALS))


def _compare_columns(label: str, key: object, stored: Totals, expected: Totals) -> Iterator[str]:
    if stored == expected:
        return
    for column, stored_value, expected_value in zip(TOTALS_COLUMNS, stored, expected, strict=True):
        if stored_value != expected_value:
            yield f"{label} {key}: {column} is {stored_value}, but the steps give {expected_value}"
