"""The usage in a segment: its steps, summed by slot and by every field, with a column for each tag key.

The table "model" has the model calls. Tool calls are in two tables: "named_tool" has the tool's name, and "tool" has
several times fewer rows without it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from runtab.core.tags import decode_tags, is_plain_tag
from tracker.accounts.project_lock import ProjectState
from tracker.columnar.arrays import Array, np
from tracker.columnar.cache import ColumnCache
from tracker.columnar.dictionary import Dictionary
from tracker.columnar.segments import Bounds, BuiltSegment, ColumnData, Tables
from tracker.columnar.table import Table
from tracker.common.timestamps import SLOT_US
from tracker.db import sql
from tracker.db.transactions import cache_per_snapshot
from tracker.runs.totals import TOTALS_COLUMNS
from tracker.usage.frames import UsageFrame, concatenate_frames
from tracker.usage.row_source import TAG_PREFIX, TIME_FIELDS, RowSource

_FIELDS = ("slot", "dimension", "agent", "model", "tool", "provider", "user", "tags")
_PLAIN_TAG_VALUE = "1"  # in the column of a plain tag, for the rows that have it


def build_step_tables(project: ProjectState, start_us: int, end_us: int) -> Tables:
    """Read the steps of a range of whole slots. Each slot is a query, so that few rows are Python objects at once."""
    cache = ColumnCache()
    source = RowSource(project=project, by=_FIELDS, amount_columns=TOTALS_COLUMNS, conditions=())
    frames = [
        UsageFrame.from_rows(cache, _FIELDS, TOTALS_COLUMNS, sorted(source.query_steps(slot_us, slot_us + SLOT_US)))
        for slot_us in _iterate_slots(project.id, start_us, end_us)
    ]
    usage = concatenate_frames(frames).select_nonzero()
    is_tool = cache.get_dictionary("dimension").match_any(usage.keys["dimension"], ["tool"])
    named_tools = usage.select(is_tool)
    tools = replace(named_tools, keys={field: named_tools.keys[field] for field in _FIELDS if field != "tool"})
    tables = {"model": usage.select(~is_tool), "tool": tools.sum_groups(), "named_tool": named_tools}
    return {name: _build_columns(frame) for name, frame in tables.items()}


def read_step_tables(
    cache: ColumnCache, segments: Sequence[BuiltSegment], bounds: Bounds, source: RowSource, dimensions: Sequence[str]
) -> Iterator[UsageFrame]:
    """Yield the unsummed rows that `source` selects in `segments`, within a range of whole slots.

    A frame lacks the amounts that its table does not store.
    """
    fields = {*source.by, *(field for field, _ in source.conditions)}
    for dimension in dimensions:
        name = "named_tool" if dimension == "tool" and fields & {"tool", "name"} else dimension
        table = Table(cache, segments, name, required_column="slot")
        amount_columns = [*filter(table.has_values, source.amount_columns)]
        if not amount_columns:  # for example, the cost of free tools
            continue
        is_match = np.ones(len(table), bool)
        if bounds[0] > segments[0].start_us or bounds[1] < segments[-1].end_us:
            slots = table.read_column("slot")
            is_match = (slots >= bounds[0] // SLOT_US) & (slots < bounds[1] // SLOT_US)
        for field, values in source.conditions:
            if is_plain_tag(field.removeprefix(TAG_PREFIX)):
                values = [_PLAIN_TAG_VALUE]
            is_match &= table.match_any(_get_column(field, dimension), values)
        columns = table.read_rows({_get_column(field, dimension) for field in source.by}, is_match)
        keys = {field: columns[_get_column(field, dimension)] for field in source.by}
        if "name" in keys:
            names = cache.get_dictionary(dimension).list_strings()
            keys["name"] = cache.get_dictionary("name").encode(names)[keys["name"]]
        yield UsageFrame(cache, keys, table.read_rows(amount_columns, is_match))


@cache_per_snapshot
def find_first_billed_us(project_id: int) -> int:
    """Return the earliest time at which a step of the project was billed, or 0 if it has no steps."""
    [(time_us,)] = sql.run_query("SELECT MIN(billed_us) FROM runs_step WHERE project_id = %s", [project_id])
    return time_us or 0


def _iterate_slots(project_id: int, start_us: int, end_us: int) -> Iterator[int]:
    """Yield the first slot of the range, and each later one that has a step."""
    statement = "SELECT MIN(billed_us) FROM runs_step WHERE project_id = %s AND billed_us >= %s AND billed_us < %s"
    time_us: int | None = start_us
    while time_us is not None:
        slot_us = time_us // SLOT_US * SLOT_US
        yield slot_us
        [(time_us,)] = sql.run_query(statement, [project_id, slot_us + SLOT_US, end_us])


def _get_column(field: str, dimension: str) -> str:
    """Return the column that `field` is read from. The field "name" is the model or the tool."""
    if field in TIME_FIELDS:
        return "slot"
    return dimension if field == "name" else field


def _build_columns(frame: UsageFrame) -> dict[str, ColumnData]:
    columns = {name: ColumnData(values) for name, values in frame.amounts.items()}
    for field, codes in frame.keys.items():
        strings = frame.cache.get_dictionary(field).list_strings()
        if field == "tags":
            columns |= _split_tags(codes, strings)
        else:
            columns[field] = ColumnData(codes, () if field == "slot" else strings)
    return columns


def _split_tags(codes: Array, encoded_sets: list[str]) -> dict[str, ColumnData]:
    """Return a column for each tag key. `codes` has each row's index in `encoded_sets`."""
    values_by_key: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for code, encoded in enumerate(encoded_sets):
        for key, value in decode_tags(encoded).items():
            values_by_key[key][code] = value or _PLAIN_TAG_VALUE
    columns = {}
    for key, values_by_code in values_by_key.items():
        dictionary = Dictionary()
        value_codes = dictionary.encode(values_by_code.values())
        codes_by_set = np.zeros(len(encoded_sets), value_codes.dtype)
        codes_by_set[[*values_by_code]] = value_codes
        columns[TAG_PREFIX + key] = ColumnData(codes_by_set.take(codes), dictionary.list_strings())
    return columns
