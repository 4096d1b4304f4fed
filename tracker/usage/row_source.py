"""Builds the SQL that reads each unit of usage in a time range exactly once, from the fewest rows.

Whole months, days and slots are read from rollups and pending deltas, and the rest from steps.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from math import inf
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import orjson

from runtab.core.tags import encode_tag, is_plain_tag
from tracker.accounts.project_lock import ProjectState
from tracker.common.timestamps import DAY_US, SLOT_US, get_period_bounds, get_period_start, now_us, round_up_to_slot
from tracker.db import sql
from tracker.usage.cuboids import STEP_DIMENSIONS, USERS, Cuboid, find_cuboid, hash_user
from tracker.usage.models import Rollup
from tracker.usage.tags import find_wide_keys, get_registered_key

MAX_TIMESTAMP_US = 2**62 // SLOT_US * SLOT_US
TIME_FIELDS = ("slot", "hour", "day", "week", "month")
TAG_PREFIX = "tag:"

_MAX_LISTED_STARTS = 200
_MAX_LISTED_USERS = 1000
# Reading one period of a small cuboid with tags takes about as long as scanning this many days of segments.
_TAG_CUBOID_COST = 3
_NAMED_TAG_CUBOID_COST = 24  # if it also has the models and tools
_PERIODS_PER_DAY = {Rollup.Grain.SLOT: inf, Rollup.Grain.DAY: 1, Rollup.Grain.MONTH: 1 / 30}  # it has no slots
_ROLLUP_EXPRESSIONS = {
    **dict.fromkeys(TIME_FIELDS, "start_us"),
    "model": "CASE dimension WHEN 'model' THEN name ELSE '' END",
    "tool": "CASE dimension WHEN 'tool' THEN name ELSE '' END",
}
_STEP_EXPRESSIONS = {
    **dict.fromkeys(TIME_FIELDS, f"billed_us / {SLOT_US} * {SLOT_US}"),
    "dimension": "CASE kind WHEN 'tool' THEN 'tool' ELSE 'model' END",
    "name": "CASE kind WHEN 'tool' THEN name ELSE model END",
    "model": "CASE kind WHEN 'tool' THEN '' ELSE model END",
    "tool": "CASE kind WHEN 'tool' THEN name ELSE '' END",
    "runs": "0",
    "histogram": "''",
}
_TEXT_FIELDS = ("dimension", "agent", "name", "provider", "user", "tags")


class _Dialect(NamedTuple):
    find_text: str  # the function that returns the position of a substring, or 0
    is_in_list: str
    tag_value: str
    join_histograms: str  # fetching one row for each histogram takes longer than merging them


_DIALECTS = {
    "sqlite": _Dialect(
        find_text="INSTR",
        is_in_list="{expression} IN (SELECT value FROM json_each({values}))",
        tag_value=(
            "CASE WHEN INSTR(tags, {prefix}) THEN SUBSTR(tags, INSTR(tags, {prefix}) + {length}, "
            "INSTR(SUBSTR(tags, INSTR(tags, {prefix}) + {length}), CHAR(10)) - 1) ELSE '' END"
        ),
        join_histograms="GROUP_CONCAT(histogram, ' ')",
    ),
    "postgresql": _Dialect(
        find_text="STRPOS",
        is_in_list="{expression} = ANY({values})",
        tag_value="SPLIT_PART(SPLIT_PART(tags, {prefix}, 2), CHR(10), 1)",
        join_histograms="STRING_AGG(histogram, ' ')",
    ),
}


class _RollupRange(NamedTuple):
    grain: Rollup.Grain
    start_us: int
    end_us: int
    is_subtracted: bool = False


@dataclass(kw_only=True)
class RowSource:
    """Sums `amount_columns` in the database, by the fields of `by`.

    A field is one of `TIME_FIELDS`, whose key is the start of a slot or a longer period within it, a key column of the
    rollups, "model", "tool", or "tag:KEY".
    """

    project: ProjectState
    by: Sequence[str]
    amount_columns: Sequence[str]
    conditions: Sequence[tuple[str, Collection[str]]]  # each is a field and the values that it may have
    params: dict[str, Any] = field(default_factory=dict)

    def query_sums(self, since_us: int, until_us: int, dimensions: Sequence[str]) -> list[tuple[Any, ...]]:
        """Return each group's keys and amounts in [`since_us`, `until_us`).

        Histograms are joined with spaces, and one that is subtracted has the prefix "-".
        """
        step_dimensions = [dimension for dimension in STEP_DIMENSIONS if dimension in dimensions]
        other_dimensions = [[Rollup.Dimension(name).value] for name in dimensions if name not in STEP_DIMENSIONS]
        groups = [self.narrow_dimensions(step_dimensions)] if step_dimensions else []
        selects = (
            select for group in groups + other_dimensions for select in self._build_selects(since_us, until_us, group)
        )
        return self._sum_rows(" UNION ALL ".join(selects))

    def query_steps(self, since_us: int, until_us: int) -> list[tuple[Any, ...]]:
        """Like `query_sums`, but read only steps."""
        return self._sum_rows(self._select_rows("runs_step", _match_range("billed_us", since_us, until_us)))

    def reads_few_rollups(self, since_us: int, until_us: int, dimensions: Sequence[str]) -> bool:
        """Return whether `query_sums` is faster than a scan of segments."""
        zone = self.project.zone
        dimensions = self.narrow_dimensions(dimensions)
        fields = self._get_cuboid_fields(dimensions)
        cuboid = find_cuboid(dimensions, fields, needs_slots=True)
        is_whole_days = _find_whole_periods("day", since_us, until_us, zone) == (since_us, until_us)
        if _get_rollup_periods(self.by) and (cuboid or is_whole_days):
            cuboid = find_cuboid(dimensions, fields, needs_slots=False)
        if not cuboid:
            return False
        if cuboid.is_small:
            return "tags" not in cuboid.fields or self._reads_few_periods(cuboid, since_us, until_us)
        indexed_field = "user" if cuboid is USERS else "agent"
        has_one_value = any(name == indexed_field and len(values) == 1 for name, values in self.conditions)
        return has_one_value and until_us - since_us <= _MAX_LISTED_STARTS * DAY_US

    def has_small_day_cuboid(self, dimensions: Sequence[str]) -> bool:
        """Return whether `query_sums` reads whole days from a small cuboid."""
        dimensions = self.narrow_dimensions(dimensions)
        cuboid = find_cuboid(dimensions, self._get_cuboid_fields(dimensions), needs_slots=False)
        return bool(_get_rollup_periods(self.by) and cuboid and cuboid.is_small)

    def narrow_dimensions(self, dimensions: Sequence[str]) -> list[str]:
        """Return only the dimension whose name a condition requires, if there is one."""
        required = (name for name, values in self.conditions if name in dimensions and "" not in values)
        return [*required][:1] or [*dimensions]

    def _reads_few_periods(self, cuboid: Cuboid, since_us: int, until_us: int) -> bool:
        """Return whether months cover enough of a range for a small `cuboid` with tags to be faster than segments."""
        current_us = now_us()  # later periods have no rows
        ranges = _split_by_grain(
            since_us, until_us, _get_rollup_periods(self.by), self.project.zone, is_month_small=True
        )
        read_us = sum(
            (min(end_us, current_us) - start_us) * _PERIODS_PER_DAY[grain]
            for grain, start_us, end_us, _ in ranges
            if start_us < current_us
        )
        cost = _NAMED_TAG_CUBOID_COST if "model" in cuboid.fields else _TAG_CUBOID_COST
        return cost * read_us <= min(until_us, current_us) - since_us

    def _build_selects(self, since_us: int, until_us: int, dimensions: list[str]) -> Iterator[str]:
        zone = self.project.zone
        fields = self._get_cuboid_fields(dimensions)
        periods = _get_rollup_periods(self.by)
        slot_cuboid = find_cuboid(dimensions, fields, needs_slots=True)
        day_cuboid = find_cuboid(dimensions, fields, needs_slots=False) if periods else None
        if slot_cuboid:
            start_us = min(round_up_to_slot(since_us), until_us)
            end_us = max(until_us // SLOT_US * SLOT_US, start_us)
        elif day_cuboid:
            start_us, end_us = _find_whole_periods("day", since_us, until_us, zone)
        else:
            start_us = end_us = until_us

        yield self._select_rows(
            "usage_usagedelta", f"{_match_dimensions(dimensions)} AND {_match_range('start_us', start_us, end_us)}"
        )
        is_month_small = bool(day_cuboid and day_cuboid.is_small) or "agent" in dict(self.conditions)
        for rollup_range in _split_by_grain(start_us, end_us, periods, zone, is_month_small):
            cuboid = slot_cuboid if rollup_range.grain == Rollup.Grain.SLOT else day_cuboid
            assert cuboid
            yield self._select_rollups(cuboid, dimensions, rollup_range)
        if dimensions[0] in STEP_DIMENSIONS:
            kind_sql = f"{_STEP_EXPRESSIONS['dimension']} IN ({_quote_dimensions(dimensions)})"
            for bounds in ((since_us, start_us), (end_us, until_us)):
                if bounds[0] < bounds[1]:
                    time_sql = _match_range("billed_us", *bounds)
                    yield self._select_rows("runs_step", f"{time_sql} AND {kind_sql}")

    def _sum_rows(self, from_sql: str) -> list[tuple[Any, ...]]:
        keys = [f"key{index}" for index in range(len(self.by))]
        sums = [
            _get_dialect().join_histograms if column == "histogram" else f"CAST(COALESCE(SUM({column}), 0) AS BIGINT)"
            for column in self.amount_columns
        ]
        group_by_sql = f"GROUP BY {', '.join(keys)}" if keys else ""
        return sql.run_recurring_query(
            f"SELECT {', '.join(keys + sums)} FROM ({from_sql}) AS usage_rows {group_by_sql}", self.params
        )

    def _get_cuboid_fields(self, dimensions: list[str]) -> set[str]:
        """Return the fields that a cuboid needs for this query."""
        names = {*self.by, *(name for name, _ in self.conditions)}
        fields = names & {"dimension", "agent", "provider", "user"}
        fields.update(dimension for dimension in dimensions if dimension in names or "name" in names)
        fields.discard("delegated")  # has no name
        if len(dimensions) == 1:
            fields.add("dimension")
        if "histogram" in self.amount_columns:
            fields.add("histogram")
        if tag_keys := {get_registered_key(name[len(TAG_PREFIX) :]) for name in names if name.startswith(TAG_PREFIX)}:
            fields.add("tags")
            if tag_keys & find_wide_keys(self.project.id):
                fields.add("wide_tags")
        return fields

    def _select_rollups(self, cuboid: Cuboid, dimensions: list[str], rollup_range: _RollupRange) -> str:
        grain, start_us, end_us, is_subtracted = rollup_range
        time_sql = _match_range("start_us", start_us, end_us)
        values_by_field = dict(self.conditions)
        users = values_by_field.get("user") if cuboid is USERS else None
        agent_count = len(values_by_field.get("agent", ()))
        # With every start listed, the index also finds the agent, or the hash that an end user determines. But a slot
        # has too few rows for several lookups to be faster than a scan.
        has_lookups = users or agent_count == 1 or (agent_count and grain != Rollup.Grain.SLOT)
        starts = self._list_starts(rollup_range) if has_lookups else []
        if starts:
            time_sql = f"start_us IN ({', '.join(map(str, starts))})"
            if users and len(users) <= _MAX_LISTED_USERS:
                time_sql += f" AND agent = '' AND key_hash IN ({', '.join(str(hash_user(user)) for user in users)})"
        dimension_sql = _match_dimensions(cuboid.get_stored_dimensions(dimensions))
        condition = f"cuboid = {cuboid.id:d} AND grain = {grain:d} AND {dimension_sql} AND {time_sql}"
        return self._select_rows(
            "usage_rollup", condition, is_subtracted, is_agent_unindexed=agent_count > 1 and not starts
        )

    def _list_starts(self, rollup_range: _RollupRange) -> Sequence[int]:
        """Return the start of each period of the range, or nothing if there are too many or they are in the future."""
        grain, start_us, end_us, _ = rollup_range
        if start_us > now_us():
            return []
        if grain == Rollup.Grain.SLOT:
            slots = range(start_us, end_us, SLOT_US)
            return list(slots) if len(slots) <= _MAX_LISTED_STARTS else []
        if end_us - start_us > _MAX_LISTED_STARTS * DAY_US:
            return []
        return _list_period_starts(grain.name.lower(), start_us, end_us, self.project.zone)

    def _select_rows(
        self, table: str, condition: str, is_subtracted: bool = False, *, is_agent_unindexed: bool = False
    ) -> str:
        """Return a SELECT from `table`. Only integers and validated names are interpolated into it."""
        expressions = _STEP_EXPRESSIONS if table == "runs_step" else _ROLLUP_EXPRESSIONS
        keys = [self._get_expression(name, expressions) for name in self.by]
        amounts = {column: expressions.get(column, column) for column in self.amount_columns}
        if is_subtracted:
            amounts = {column: "'-' || histogram" if column == "histogram" else f"-{column}" for column in amounts}
        columns = [
            *(f"{key} AS key{index}" for index, key in enumerate(keys)),
            *(f"{amount} AS {column}" for column, amount in amounts.items()),
        ]
        conditions = [f"project_id = {self.project.id:d}", condition]
        if is_agent_unindexed:  # PostgreSQL would repeat the scan of a time range for each agent
            expressions = {**expressions, "agent": "(agent || '')"}
        conditions += [self._match_values(name, values, expressions) for name, values in self.conditions]
        return f"SELECT {', '.join(columns)} FROM {table} WHERE {' AND '.join(conditions)}"

    def _get_expression(self, name: str, expressions: Mapping[str, str]) -> str:
        if name.startswith(TAG_PREFIX):
            prefix = f"\n{name.removeprefix(TAG_PREFIX)}:"
            return _get_dialect().tag_value.format(prefix=self._bind(prefix), length=len(prefix))
        if name in expressions:
            return expressions[name]
        if name not in _TEXT_FIELDS:
            raise ValueError(f"Usage has no field {name!r}.")
        return f'"{name}"'

    def _match_values(self, name: str, values: Collection[str], expressions: Mapping[str, str]) -> str:
        dialect = _get_dialect()
        if len(values) != 1:
            is_sqlite = sql.get_connection().vendor == "sqlite"
            bound_values = self._bind(orjson.dumps([*values]).decode() if is_sqlite else [*values])
            return dialect.is_in_list.format(expression=self._get_expression(name, expressions), values=bound_values)
        [value] = values
        key = name.removeprefix(TAG_PREFIX)
        if key != name and (value or is_plain_tag(key)):  # faster than extracting the value
            return f"{dialect.find_text}(tags, {self._bind(encode_tag(key, value))}) > 0"
        return f"{self._get_expression(name, expressions)} = {self._bind(value)}"

    def _bind(self, value: object) -> str:
        """Return the placeholder of a parameter with `value`."""
        new_name = f"p{len(self.params)}"
        name = next((name for name, bound_value in self.params.items() if bound_value == value), new_name)
        self.params[name] = value
        return f"%({name})s"


def _get_dialect() -> _Dialect:
    return _DIALECTS[sql.get_connection().vendor]


def _quote_dimensions(dimensions: Collection[str]) -> str:
    return ", ".join(f"'{dimension}'" for dimension in dimensions)


def _match_dimensions(dimensions: Collection[str]) -> str:
    return f"dimension IN ({_quote_dimensions(dimensions)})"


def _match_range(column: str, start_us: int, end_us: int) -> str:
    return f"{column} >= {start_us:d} AND {column} < {end_us:d}"


def _get_rollup_periods(by: Sequence[str]) -> tuple[str, ...]:
    """Return the rollup periods, longest first, that are fine enough to be grouped by `by`."""
    if "slot" in by or "hour" in by:
        return ()
    return ("day",) if "day" in by or "week" in by else ("month", "day")


@lru_cache(maxsize=256)
def _list_period_starts(period: str, start_us: int, end_us: int, zone: ZoneInfo) -> tuple[int, ...]:
    starts_us = []
    while start_us < end_us:
        starts_us.append(start_us)
        start_us = get_period_bounds(period, start_us, zone)[1]
    return tuple(starts_us)


def _find_whole_periods(period: str, start_us: int, end_us: int, zone: ZoneInfo) -> tuple[int, int]:
    """Return the start and the end of the whole local days or months within a range."""
    aligned_start_us = min(get_period_bounds(period, start_us - 1, zone)[1], end_us) if start_us else 0
    if end_us == MAX_TIMESTAMP_US:
        return aligned_start_us, end_us
    return aligned_start_us, max(get_period_start(period, end_us, zone), aligned_start_us)


def _split_by_grain(
    start_us: int, end_us: int, periods: Sequence[str], zone: ZoneInfo, is_month_small: bool
) -> Iterator[_RollupRange]:
    """Partition a range of whole slots into subranges, each of the longest of `periods` that fits."""
    if start_us >= end_us:
        return
    if not periods:
        yield _RollupRange(Rollup.Grain.SLOT, start_us, end_us)
        return
    days_start_us, days_end_us = _find_whole_periods("day", start_us, end_us, zone)
    yield from _split_by_grain(start_us, days_start_us, (), zone, is_month_small)
    yield from _split_by_grain(days_end_us, end_us, (), zone, is_month_small)
    if days_start_us == days_end_us:
        return
    if "month" not in periods:
        yield _RollupRange(Rollup.Grain.DAY, days_start_us, days_end_us)
        return
    months_start_us, months_end_us = _find_whole_periods("month", days_start_us, days_end_us, zone)
    if months_start_us < months_end_us:
        yield _RollupRange(Rollup.Grain.MONTH, months_start_us, months_end_us)
    yield from _cover_partial_month(days_start_us, months_start_us, zone, is_month_small)
    yield from _cover_partial_month(months_end_us, days_end_us, zone, is_month_small)


def _cover_partial_month(start_us: int, end_us: int, zone: ZoneInfo, is_month_small: bool) -> Iterator[_RollupRange]:
    """Cover whole days of one month: by their rollups, or by the month's less those of its few other days.

    With `is_month_small`, the query reads about as many rows for a month as for a day.
    """
    if start_us >= end_us:
        return
    month_start_us, month_end_us = get_period_bounds("month", start_us, zone)
    current_us = now_us()  # later days have no rows, so they cost nothing to read
    included_us = min(end_us, current_us) - start_us
    excluded_us = min(month_end_us, current_us) - month_start_us - included_us
    if included_us <= excluded_us + (DAY_US if is_month_small else excluded_us):
        yield _RollupRange(Rollup.Grain.DAY, start_us, end_us)
        return
    yield _RollupRange(Rollup.Grain.MONTH, month_start_us, month_end_us)
    for bounds in ((month_start_us, start_us), (end_us, month_end_us)):
        if bounds[0] < bounds[1]:
            yield _RollupRange(Rollup.Grain.DAY, *bounds, is_subtracted=True)
