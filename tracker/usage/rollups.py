"""The write side of usage: the ledger appends deltas, and a job merges them into rollups."""

import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from django.db.models import Exists, OuterRef

from tracker.accounts.models import Project
from tracker.accounts.project_lock import LockedProject, ProjectState, get_project_state, lock_project
from tracker.common.timestamps import SLOT_US, get_period_start
from tracker.db import bulk, sql
from tracker.db.short_transactions import should_keep_transactions_short
from tracker.runs.totals import TOTALS_COLUMNS
from tracker.usage import cuboids
from tracker.usage.aggregate import AMOUNT_COLUMNS, KEY_COLUMNS, Amounts, RollupKey, UsageAggregate, sum_amounts
from tracker.usage.cuboids import CUBOIDS, DETAIL, NAMES_BY_AGENT, Cuboid
from tracker.usage.models import Rollup, UsageDelta
from tracker.usage.tags import find_wide_keys

# A larger batch writes each day and month row less often, but on SQLite a hold waits longer for the write lock.
MERGE_BATCH_SIZE = 2000
SHORT_MERGE_BATCH_SIZE = 100
# Every usage query reads the pending deltas, which are about a third as many as their steps.
MAX_DEFERRED_DELTAS = 15_000
# Ingest is busy if it appends this many deltas in the interval, which takes some 3,000 steps a second.
BUSY_DELTA_COUNT = 200
BUSY_INTERVAL_S = 0.2

_ROW_KEY_COLUMNS = ("project_id", "cuboid", "grain", "key_hash", *KEY_COLUMNS)
_INDEX_COLUMNS = _ROW_KEY_COLUMNS[: _ROW_KEY_COLUMNS.index("name")]
_DELTA_COLUMNS = ("project_id", *KEY_COLUMNS, *AMOUNT_COLUMNS)

type _RowKey = tuple[Any, ...]  # the values of _ROW_KEY_COLUMNS
type _Rows = list[tuple[RollupKey, Amounts]]


class _RollupWrites(NamedTuple):
    inserts: list[tuple[Any, ...]]
    updates: list[tuple[Amounts, tuple[Any, ...]]]  # the stored amounts, then the new amounts and the row id
    deleted_ids: list[int]


def append_deltas(project_id: int, deltas: Mapping[RollupKey, UsageAggregate]) -> None:
    """Insert a UsageDelta for each non-zero value of `deltas`."""
    rows = []
    for key, aggregate in deltas.items():
        amounts = aggregate.to_amounts()
        if any(amounts):
            rows.append((project_id, *key, *amounts))
    bulk.insert_rows(UsageDelta, _DELTA_COLUMNS, rows)


def merge_pending_deltas() -> bool:
    """Merge one batch of each project's deltas into its rollups. Return whether more deltas may be pending."""
    projects = Project.objects.filter(Exists(UsageDelta.objects.filter(project=OuterRef("id"))))
    max_count = MERGE_BATCH_SIZE
    if should_keep_transactions_short():
        max_count = min(max_count, SHORT_MERGE_BATCH_SIZE)
    return max_count in [_merge_batch(get_project_state(project), max_count) for project in projects]


def has_pending_deltas(min_count: int) -> bool:
    """Return whether at least `min_count` deltas, of all projects together, wait to be merged."""
    return bool(sql.run_query("SELECT 1 FROM usage_usagedelta LIMIT 1 OFFSET %s", [min_count - 1]))


def is_ingest_bursting() -> bool:
    """Return whether deltas are arriving fast, and fewer than `MAX_DEFERRED_DELTAS` are pending.

    Background work can then wait, for as long as `jobs.runner` allows.
    """
    if not has_pending_deltas(BUSY_DELTA_COUNT) or has_pending_deltas(MAX_DEFERRED_DELTAS):
        return False
    earlier_id = _get_last_delta_id()
    time.sleep(BUSY_INTERVAL_S)
    return _get_last_delta_id() - earlier_id >= BUSY_DELTA_COUNT


def rebuild_rollups(project: LockedProject) -> None:
    """Convert the project's slot rollups back into deltas, so that days and months are summed in a new time zone.

    No cuboid has every field of a tool's deltas. So those get their totals from the steps, and only their histograms
    from the rollups.
    """
    insert_sql = f"INSERT INTO usage_usagedelta ({sql.quote_columns(_DELTA_COLUMNS)})"
    for cuboid, dimensions_sql in ((DETAIL, "'model', 'delegated'"), (NAMES_BY_AGENT, "'tool', 'run'")):
        sql.run_query(
            f"{insert_sql} SELECT {sql.quote_columns(_DELTA_COLUMNS)} FROM usage_rollup WHERE project_id = %s "
            f"AND cuboid = {cuboid.id:d} AND grain = {Rollup.Grain.SLOT:d} AND dimension IN ({dimensions_sql}) "
            "ORDER BY start_us",
            [project.id],
        )
    UsageDelta.objects.filter(project_id=project.id, dimension="tool").update(**dict.fromkeys(TOTALS_COLUMNS, 0))
    sums_sql = ", ".join(f"SUM({column})" for column in TOTALS_COLUMNS)
    sql.run_query(
        f'{insert_sql} SELECT project_id, kind, billed_us / {SLOT_US} * {SLOT_US}, agent, name, provider, "user", '
        f"tags, 0, '', {sums_sql} FROM runs_step WHERE project_id = %s AND kind = 'tool' "
        "GROUP BY 1, 2, 3, 4, 5, 6, 7, 8 ORDER BY 3",
        [project.id],
    )
    Rollup.objects.filter(project_id=project.id).delete()


def _get_last_delta_id() -> int:
    [(last_id,)] = sql.run_query("SELECT COALESCE(MAX(id), 0) FROM usage_usagedelta")
    return int(last_id)


def _merge_batch(project: ProjectState, max_count: int) -> int:
    """Merge up to `max_count` of the project's oldest deltas, and return how many were read.

    The sums are computed before the lock is taken, and are discarded if another worker has merged since.
    """
    from_sql = f"FROM usage_usagedelta WHERE project_id = {project.id:d}"
    rows = sql.run_query(
        f"SELECT id, {sql.quote_columns(KEY_COLUMNS + AMOUNT_COLUMNS)} {from_sql} ORDER BY id LIMIT {max_count}"
    )
    if not rows:
        return 0
    first_id = rows[0][0]
    last_id = rows[-1][0]
    key_end = 1 + len(KEY_COLUMNS)
    deltas = [(row[1:key_end], row[key_end:]) for row in rows]
    writes = _plan_writes(_sum_by_rollup(project, deltas))

    with lock_project(project.id) as locked_project:
        # Every merge deletes the oldest delta. If that row still exists, no merge has run since it was read.
        if locked_project == project and sql.run_query(f"SELECT id {from_sql} ORDER BY id LIMIT 1") == [(first_id,)]:
            sql.run_query(f"DELETE {from_sql} AND id BETWEEN {first_id:d} AND {last_id:d}")
            bulk.insert_rows(Rollup, _ROW_KEY_COLUMNS + AMOUNT_COLUMNS, writes.inserts)
            bulk.update_changed_columns(Rollup, AMOUNT_COLUMNS, writes.updates)
            bulk.delete_rows(Rollup, writes.deleted_ids)
    return len(rows)


def _sum_by_rollup(project: ProjectState, deltas: _Rows) -> dict[_RowKey, Amounts]:
    """Return the increment of each rollup row: `deltas` summed into slots, slots into days, and days into months."""
    wide_keys = find_wide_keys(project.id)
    has_tags = any(key[-1] for key, _ in deltas)
    increments: dict[_RowKey, Amounts] = {}
    partial_sums: dict[tuple[Cuboid, Rollup.Grain], _Rows] = {}
    for cuboid in reversed(CUBOIDS):
        grains = list(Rollup.Grain)[0 if cuboid.has_slots else 1 :]
        fields = cuboid.fields if has_tags else cuboid.fields - {"tags", "wide_tags"}
        # A larger cuboid that has every field of this one has already summed some of the deltas.
        sources = (
            rows
            for (source, grain), rows in partial_sums.items()
            if grain <= grains[0] and source.can_answer(cuboid.dimensions, fields)
        )
        rows = _project_rows(cuboid, min([deltas, *sources], key=len), wide_keys)
        for grain in grains:
            rows = partial_sums[cuboid, grain] = _sum_by_period(rows, grain, project.zone)
            prefix = (project.id, cuboid.id, grain.value)
            increments |= {(*prefix, cuboids.hash_key(key), *key): amounts for key, amounts in rows}
    return increments


def _project_rows(cuboid: Cuboid, rows: _Rows, wide_keys: frozenset[str]) -> _Rows:
    """Return the rows of the dimensions of `cuboid`, without the columns that it omits."""
    project_key = cuboid.build_projection(wide_keys)
    dimensions = {*cuboid.dimensions, "step"}
    has_histogram = "histogram" in cuboid.fields
    return [
        (project_key(key), amounts if has_histogram or not amounts[1] else (amounts[0], "", *amounts[2:]))
        for key, amounts in rows
        if key[0] in dimensions
    ]


def _sum_by_period(rows: _Rows, grain: Rollup.Grain, zone: ZoneInfo) -> _Rows:
    """Sum the rows whose keys are equal, once their times are rounded down to `grain`."""
    period_starts = {key[1]: key[1] for key, _ in rows}
    if grain != Rollup.Grain.SLOT:
        period = grain.name.lower()
        period_starts = {start_us: get_period_start(period, start_us, zone) for start_us in period_starts}
    groups: defaultdict[RollupKey, list[Amounts]] = defaultdict(list)
    for (dimension, start_us, agent, name, provider, user, tags), amounts in rows:
        groups[dimension, period_starts[start_us], agent, name, provider, user, tags].append(amounts)
    return [(key, sum_amounts(group)) for key, group in groups.items()]


def _plan_writes(increments: Mapping[_RowKey, Amounts]) -> _RollupWrites:
    """Add `increments` to the stored rollups in memory. A rollup whose amounts all become zero is deleted."""
    unmatched = dict(increments)
    updates = []
    deleted_ids = []
    key_length = len(_ROW_KEY_COLUMNS)
    index_keys = dict.fromkeys(key[: len(_INDEX_COLUMNS)] for key in increments)
    for row in bulk.select_by_keys(Rollup, (*_ROW_KEY_COLUMNS, *AMOUNT_COLUMNS, "id"), _INDEX_COLUMNS, index_keys):
        increment = unmatched.pop(row[:key_length], None)
        if increment is None:  # another key with the same hash
            continue
        stored_amounts = row[key_length:-1]
        rollup_id = row[-1]
        new_amounts = sum_amounts([stored_amounts, increment])
        if any(new_amounts):
            updates.append((stored_amounts, (*new_amounts, rollup_id)))
        else:
            deleted_ids.append(rollup_id)
    inserts = [key + amounts for key, amounts in unmatched.items() if any(amounts)]
    return _RollupWrites(inserts, updates, deleted_ids)
