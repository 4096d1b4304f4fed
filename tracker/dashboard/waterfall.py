"""Lays out a run's step tree as rows. static/js/timeline.js renders the rows that are in the viewport."""

import math
from collections import defaultdict
from functools import lru_cache
from itertools import batched
from operator import attrgetter
from typing import Any, NamedTuple

from runtab.core.names import REPLAY_STEP_PREFIX
from tracker.dashboard import formatting
from tracker.dashboard.charts.colors import Palette
from tracker.run_analysis.step_tree import StepNode, StepTree, build_group, find_representative_step
from tracker.run_analysis.summary import find_main_repetition
from tracker.runs.models import Status

COST_CURVE_RESOLUTION = 400
# A run with more steps has rows only for the top of its tree and for the surroundings of the selected step.
MAX_EAGER_STEP_COUNT = 2000
RANGE_SIZE = 500  # in such a run, a longer list of siblings is split into groups of this size
MAX_EAGER_ROOT_COUNT = 10


class CostPoint(NamedTuple):
    progress: float  # the elapsed fraction of the run, from 0 to 1
    cumulative_cost_nanos: int


class Waterfall(NamedTuple):
    columns: dict[str, list[Any]]  # for each field that timeline.js reads, its value in every row
    duration_us: int
    cost_curve: list[CostPoint]
    selected_span_id: str
    should_unfold: bool  # whether to unfold the groups around the selected step, rather than select their row


class _Rows(NamedTuple):
    """The rows in preorder, in columnar form."""

    nodes: list[StepNode]
    depths: list[int]
    descendant_counts: list[int]  # in rows


def build_waterfall(tree: StepTree, palette: Palette, requested_span_id: str) -> Waterfall:
    """Lay out `tree`, whose repetitions must be folded. Without a requested step, the run's error is selected."""
    duration_us = max(1, tree.run.elapsed_us)
    requested_step = tree.steps_by_span_id.get(requested_span_id)
    final_error = tree.find_final_error()
    selected_step = requested_step or final_error or _choose_default_step(tree)
    # Unfolding a loop to show the error that ended it would fill the timeline with that loop.
    is_error_in_loop = tree.run.looping and any(node.cycle_count for node in selected_step.iterate_ancestors())
    loaded_nodes = _choose_loaded_nodes(tree, selected_step) if len(tree.steps) > MAX_EAGER_STEP_COUNT else None
    return Waterfall(
        columns=_build_columns(tree, _list_rows(tree, loaded_nodes), palette, duration_us),
        duration_us=duration_us,
        cost_curve=_build_cost_curve(tree, duration_us),
        selected_span_id=selected_step.span_id,
        should_unfold=bool(requested_step or (final_error and not is_error_in_loop)),
    )


def _choose_default_step(tree: StepTree) -> StepNode:
    """Return a step of the loop if the run has one, and otherwise the most expensive step."""
    if tree.run.looping and (repetition := find_main_repetition(tree)):
        return find_representative_step(repetition)
    return max(tree.steps, key=attrgetter("own_cost_nanos"))


def _choose_loaded_nodes(tree: StepTree, selected_step: StepNode) -> set[StepNode]:
    """Return the nodes whose children get rows. Long lists of those children are split into ranges."""
    nodes = [selected_step, *selected_step.iterate_ancestors()]
    if len(tree.top.children) <= MAX_EAGER_ROOT_COUNT:
        nodes += [root for root in tree.top.children if not root.is_group]
    for node in set(nodes):
        if len(node.children) > RANGE_SIZE:
            ranges = []
            first_number = 1
            for members in batched(node.children, RANGE_SIZE, strict=False):
                step_count = sum(member.step_count for member in members)
                name = f"Steps {first_number:,}{formatting.EN_DASH}{first_number + step_count - 1:,}"
                ranges.append(build_group("range", name, members))
                ranges[-1].parent_id = node.kind  # a range of a repetition may start at the same step as one around it
                first_number += step_count
            node.set_children(ranges)
    return {*nodes, *selected_step.iterate_ancestors()}


def _list_rows(tree: StepTree, loaded_nodes: set[StepNode] | None) -> _Rows:
    """Return a row for each child of `loaded_nodes`, or for every node if that is None."""
    rows = _Rows([], [], [])
    open_indexes: list[int] = []  # of the rows whose descendants are being listed
    stack = [(root, 0) for root in reversed(tree.top.children)]
    while True:
        node, depth = stack.pop() if stack else (None, 0)
        while len(open_indexes) > depth:
            index = open_indexes.pop()
            rows.descendant_counts[index] = len(rows.nodes) - index - 1
        if node is None:
            return rows
        if node.children and (loaded_nodes is None or node in loaded_nodes):
            open_indexes.append(len(rows.nodes))
            stack += [(child, depth + 1) for child in reversed(node.children)]
        rows.nodes.append(node)
        rows.depths.append(depth)
        rows.descendant_counts.append(0)


def _build_columns(tree: StepTree, rows: _Rows, palette: Palette, duration_us: int) -> dict[str, list[Any]]:
    """Return the rows in columnar form, so that the JSON has each field name once and not once per step."""
    nodes = rows.nodes
    start_us = tree.run.started_us
    live_since_us = tree.run.resumed_us if tree.run.status == Status.RUNNING else math.inf
    statuses = [
        "abandoned" if node.status == "running" and node.started_us < live_since_us else node.status for node in nodes
    ]
    # In a live attempt, a running step extends to the end of the timeline. In any other, its end was never reported.
    durations_us = [
        max(0, (start_us + duration_us if status == "running" else node.ended_us) - node.started_us)
        for node, status in zip(nodes, statuses, strict=True)
    ]
    get_color = lru_cache(palette.get_color)
    format_tokens = lru_cache(maxsize=4096)(_format_tokens)
    decimal_places = formatting.choose_decimal_places(node.cost_nanos for node in nodes)
    return {
        "spanId": [find_representative_step(node).span_id if node.is_group else node.span_id for node in nodes],
        "groupId": [f"{node.kind}-{node.span_id}-{node.parent_id}" if node.is_group else "" for node in nodes],
        "depth": rows.depths,
        "descendantCount": rows.descendant_counts,
        "hasChildren": [bool(node.children) for node in nodes],
        "kind": [node.kind for node in nodes],
        "name": [node.name for node in nodes],
        "cycleCount": [node.cycle_count for node in nodes],
        "color": [get_color(node.agent) for node in nodes],
        "status": statuses,
        "isResumed": [bool(tree.run.checkpoint) and _is_replay_step(node) for node in nodes],
        "failureCount": [node.failure_count for node in nodes],
        "firstFailureId": [node.first_failure.span_id if node.first_failure else "" for node in nodes],
        "isDuplicate": [bool(node.repeats) for node in nodes],
        "barStart": [round((node.started_us - start_us) / duration_us, 5) for node in nodes],
        "barWidth": [round(node_duration_us / duration_us, 5) for node_duration_us in durations_us],
        "duration": list(map(formatting.format_duration, durations_us)),
        "tokens": [format_tokens(node.tokens) for node in nodes],
        "cost": [_format_cost(node, decimal_places) for node in nodes],
    }


def _is_replay_step(node: StepNode) -> bool:
    return node.kind == "other" and node.name.startswith(REPLAY_STEP_PREFIX)


def _format_tokens(token_count: int) -> str:
    return formatting.format_compact(token_count) if token_count else ""


def _format_cost(node: StepNode, decimal_places: int) -> str:
    has_usage = node.cost_nanos or node.unpriced_calls or node.tokens
    return formatting.format_cost(node, decimal_places) if has_usage else ""


def _build_cost_curve(tree: StepTree, duration_us: int) -> list[CostPoint]:
    """Return the cumulative cost over the run, with each step charged at its end time."""
    start_us = tree.run.started_us
    cost_by_bucket: defaultdict[int, int] = defaultdict(int)
    for step in tree.steps:
        if step.own_cost_nanos:
            cost_by_bucket[(step.ended_us - start_us) * COST_CURVE_RESOLUTION // duration_us] += step.own_cost_nanos
    points = []
    cumulative_cost_nanos = 0
    for bucket, cost_nanos in sorted(cost_by_bucket.items()):
        cumulative_cost_nanos += cost_nanos
        points.append(CostPoint(min(1, bucket / COST_CURVE_RESOLUTION), cumulative_cost_nanos))
    return points
