"""The lines of a statement: querying them, storing them, and comparing them with later values."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from operator import sub
from typing import NamedTuple, Self
from zoneinfo import ZoneInfo

import orjson

from tracker.accounts.project_lock import ProjectState
from tracker.columnar.arrays import np
from tracker.columnar.cache import ColumnCache
from tracker.common.timestamps import get_midnight_us
from tracker.runs.dimension_filters import NO_VALUE
from tracker.usage.frames import UsageFrame, sum_frames
from tracker.usage.groups import PERIOD_FIELDS, format_group_key
from tracker.usage.queries import query_frame

type Keys = tuple[str, ...]  # a value for each dimension, or "" for the spend that has none


class Amounts(NamedTuple):
    """The figures of one line. Statements store them by position."""

    cost_nanos: int = 0
    model_calls: int = 0
    tool_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    unpriced_calls: int = 0
    estimated_calls: int = 0

    @property
    def calls(self) -> int:
        return self.model_calls + self.tool_calls

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens


ZERO_AMOUNTS = Amounts()
_ISSUED_PREFIX = "issued_"


class Line(NamedTuple):
    keys: Keys
    issued: Amounts  # zero for a line that appeared after the statement was issued
    current: Amounts

    @property
    def label(self) -> str:
        return format_keys(self.keys)

    @property
    def is_adjusted(self) -> bool:
        return self.issued != self.current

    @property
    def adjustment(self) -> Amounts:
        return Amounts._make(map(sub, self.current, self.issued, strict=True))


@dataclass(frozen=True)
class LineTable:
    """The lines of a statement, as arrays. A `Line` is created only for those that are sliced or iterated.

    Issued lines are first. Lines are then ordered by any period, and by descending cost.
    """

    frame: UsageFrame  # has the issued amounts, then the current ones
    zone: ZoneInfo

    @classmethod
    def compare(cls, issued: UsageFrame, current: UsageFrame, zone: ZoneInfo) -> Self:
        issued = issued.prefix_amounts(_ISSUED_PREFIX)
        return cls(sum_frames([issued, current], [*issued.amounts, *current.amounts]), zone)

    @classmethod
    def from_draft(cls, current: UsageFrame, zone: ZoneInfo) -> Self:
        return cls(
            replace(current, amounts={**current.prefix_amounts(_ISSUED_PREFIX).amounts, **current.amounts}), zone
        )

    def __len__(self) -> int:
        return len(self.frame)

    def __iter__(self) -> Iterator[Line]:
        return self._iterate_lines(0, None)

    def __getitem__(self, indexes: slice) -> list[Line]:
        start, stop, _ = indexes.indices(len(self))
        return list(self._iterate_lines(start, stop - start))

    def compute_total(self) -> Line:
        return _build_line((), [int(values.sum()) for values in self.frame.amounts.values()])

    def select_adjusted(self) -> Self:
        amounts = self.frame.amounts
        is_adjusted = np.any([amounts[name] != amounts[_ISSUED_PREFIX + name] for name in Amounts._fields], axis=0)
        return replace(self, frame=self.frame.select(is_adjusted))

    def _iterate_lines(self, offset: int, limit: int | None) -> Iterator[Line]:
        frame = self.frame
        dimensions = list(frame.keys)
        is_new = np.all([frame.amounts[_ISSUED_PREFIX + name] == 0 for name in Amounts._fields], axis=0)
        costs_nanos = np.where(is_new, frame.amounts["cost_nanos"], frame.amounts[f"{_ISSUED_PREFIX}cost_nanos"])
        sort_keys = [is_new.astype(np.int8), *frame.build_sort_keys(costs_nanos)]
        for row in frame.sort_page(sort_keys, offset, limit).iterate_rows():
            yield _build_line(format_group_key(row[: len(dimensions)], dimensions, self.zone), row[len(dimensions) :])


def query_amounts(
    project: ProjectState, since_us: int, until_us: int, dimensions: Sequence[str]
) -> dict[Keys, Amounts]:
    """Return the amounts of every group, by any period and then by descending cost."""
    frame = query_frame(project, since_us, until_us, dimensions, Amounts._fields)
    key_length = len(dimensions)
    return {
        format_group_key(row[:key_length], dimensions, project.zone): Amounts._make(row[key_length:])
        for row in frame.sort_page(frame.build_sort_keys(frame.amounts["cost_nanos"])).iterate_rows()
    }


def sum_amounts(addends: Iterable[Amounts]) -> Amounts:
    return Amounts._make(map(sum, zip(ZERO_AMOUNTS, *addends, strict=True)))


def subtract_lines(total: Line, lines: Sequence[Line]) -> Line:
    issued = map(sub, total.issued, sum_amounts(line.issued for line in lines), strict=True)
    current = map(sub, total.current, sum_amounts(line.current for line in lines), strict=True)
    return Line((), Amounts._make(issued), Amounts._make(current))


def encode_lines(amounts_by_keys: Mapping[Keys, Amounts]) -> str:
    return orjson.dumps([[keys, *amounts] for keys, amounts in amounts_by_keys.items()]).decode()


def decode_lines(encoded: str) -> dict[Keys, Amounts]:
    return {tuple(keys): Amounts(*amounts) for keys, *amounts in orjson.loads(encoded)}


def decode_frame(cache: ColumnCache, encoded: str, dimensions: Sequence[str], zone: ZoneInfo) -> UsageFrame:
    """Like `decode_lines`, as arrays."""
    rows = orjson.loads(encoded)
    columns = [[row[0][index] for row in rows] for index in range(len(dimensions))]
    for index, dimension in enumerate(dimensions):
        if dimension in PERIOD_FIELDS:
            suffix = "-01" if dimension == "month" else ""
            starts_us = {key: get_midnight_us(date.fromisoformat(key + suffix), zone) for key in set(columns[index])}
            columns[index] = [starts_us[key] for key in columns[index]]
    columns += [[row[index] for row in rows] for index in range(1, 1 + len(Amounts._fields))]
    return UsageFrame.from_columns(cache, dimensions, Amounts._fields, columns)


def format_keys(keys: Keys) -> str:
    return " / ".join(key or NO_VALUE for key in keys)


def format_dimension(dimension: str) -> str:
    """Return the noun for a value of `group_by`, such as `team` for `tag:team`."""
    return "end user" if dimension == "user" else dimension.removeprefix("tag:")


def format_group_by(group_by: str) -> str:
    return " and ".join(map(format_dimension, group_by.split(",")))


def _build_line(keys: Keys, amounts: Sequence[int]) -> Line:
    count = len(Amounts._fields)
    return Line(keys, issued=Amounts._make(amounts[:count]), current=Amounts._make(amounts[count:]))
