"""The all-time totals of `/metrics`, which have a series for each agent and each of its models, tools or statuses.

A project with 3,000 agents has over 100,000 of them. prometheus_client builds objects for each sample and one string
for the response, so these are formatted from arrays instead, a batch at a time.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import orjson

from runtab.core.money import NANOS_PER_USD
from tracker.accounts.project_lock import ProjectState
from tracker.columnar.arrays import Array, find_groups, np
from tracker.usage.frames import UsageFrame
from tracker.usage.outcomes import get_outcome_status
from tracker.usage.queries import query_frame


class _Gauge(NamedTuple):
    """Not a counter, because spend moves when a parent arrives late, and falls when a price is corrected."""

    name: str
    description: str
    columns: Mapping[str, str]  # each amount that it reports, and the labels that are added to that amount's series


_MODEL_GAUGES = (
    _Gauge("spend_usd", "All-time spend.", {"cost_nanos": ""}),
    _Gauge(
        "tokens", "All-time tokens.", {"input_tokens": 'direction="input",', "output_tokens": 'direction="output",'}
    ),
    _Gauge("model_calls", "All-time model calls.", {"model_calls": ""}),
    _Gauge("unpriced_calls", "Calls whose cost is unknown.", {"unpriced_calls": ""}),
)
_TOOL_GAUGES = (
    _Gauge("tool_calls", "All-time tool calls.", {"tool_calls": ""}),
    _Gauge("tool_failures", "All-time failed tool calls.", {"tool_failures": ""}),
    _Gauge("tool_spend_usd", "All-time spend on paid tools.", {"cost_nanos": ""}),
)
_RUN_GAUGES = (_Gauge("runs", "All-time runs.", {"runs": ""}),)

_GROUP_FIELDS = ("agent", "name")
LINES_PER_CHUNK = 10_000


def render_usage_metrics(project: ProjectState) -> Iterator[bytes]:
    """Query the totals of `project`, and return an iterator that formats them without using the database."""
    return chain(
        _format_gauges(_MODEL_GAUGES, _query_totals(project, _MODEL_GAUGES, "model"), "model"),
        _format_gauges(_TOOL_GAUGES, _query_totals(project, _TOOL_GAUGES, "tool"), "tool"),
        _format_gauges(_RUN_GAUGES, _sum_by_status(_query_totals(project, _RUN_GAUGES, "run")), "status"),
    )


def _query_totals(project: ProjectState, gauges: Sequence[_Gauge], dimension: str) -> UsageFrame:
    columns = [column for gauge in gauges for column in gauge.columns]
    return query_frame(project, None, None, _GROUP_FIELDS, columns, dimensions=[dimension])


def _sum_by_status(outcomes: UsageFrame) -> UsageFrame:
    rows = [(agent, get_outcome_status(outcome), count) for agent, outcome, count in outcomes.iterate_rows()]
    return UsageFrame.from_rows(outcomes.cache, _GROUP_FIELDS, ["runs"], rows).sum_groups()


def _format_gauges(gauges: Sequence[_Gauge], totals: UsageFrame, name_label: str) -> Iterator[bytes]:
    """Yield `gauges` in the Prometheus text format. `name_label` is the label of the field "name"."""
    agent_labels = _format_labels(totals, "agent", 'agent="{}",')
    line_formats = (agent_labels + _format_labels(totals, "name", name_label + '="{}"}} %b')).tolist()
    for gauge in gauges:
        yield f"# HELP runtab_{gauge.name} {gauge.description}\n# TYPE runtab_{gauge.name} gauge".encode()
        for column, added_labels in gauge.columns.items():
            prefix = f"\nruntab_{gauge.name}{{{added_labels}".encode()
            values = totals.amounts[column] / NANOS_PER_USD if column == "cost_nanos" else totals.amounts[column]
            for offset in range(0, len(totals), LINES_PER_CHUNK):
                batch = slice(offset, offset + LINES_PER_CHUNK)
                # Much faster than the `repr` of each number.
                numbers = orjson.dumps(values[batch].copy(), option=orjson.OPT_SERIALIZE_NUMPY).strip(b"[]").split(b",")
                yield prefix + prefix.join(line_formats[batch]) % tuple(numbers)
        yield b"\n"


def _format_labels(totals: UsageFrame, field: str, template: str) -> Array:
    """Return `template` formatted with each row's escaped `field`. Rows with the same value share one object."""
    numbers, rows = find_groups([totals.keys[field]], len(totals))
    values = totals.select(rows).decode_field(field)
    labels: Array = np.array([_format_label(template, value) for value in values], object)
    return labels.take(numbers)


@lru_cache(maxsize=16_384)
def _format_label(template: str, value: str) -> bytes:
    """Escape `value` for the text format, and for the `%` operator that inserts the samples' values."""
    escaped = value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n").replace("%", "%%")
    return template.format(escaped).encode()
