"""Aligns the steps of two runs.

The steps at the same position of a repeated cycle are merged first, so that a loop of 300 iterations aligns with one
of 2. Siblings are then matched by kind and name, as lines are in a diff, and so are the children of each match.
"""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import zip_longest

from tracker.run_analysis.repetitions import find_repetitions
from tracker.run_analysis.step_tree import StepNode, StepTree, get_repetition_key
from tracker.runs.models import Run
from tracker.usage.insights.common import InsightSchema, NanosOut

MAX_ROWS = 500
MAX_SIBLINGS = 300  # of one side; aligning them takes quadratic time

type _MergedSteps = Sequence[StepNode]  # empty if a side has no such step
type _Pair = tuple[_MergedSteps, _MergedSteps]


class ComparedSteps(InsightSchema):
    """One or more equal steps of one run. The sums include their descendants."""

    step_id: str  # the first
    kind: str
    name: str
    agent: str
    count: int
    failures: int
    tokens: int
    duration_us: int
    cost_nanos: NanosOut
    unpriced_calls: int
    estimated_calls: int


class ComparisonRow(InsightSchema):
    """Steps that correspond. A side is null if its run has no such step."""

    depth: int
    left: ComparedSteps | None
    right: ComparedSteps | None
    change_nanos: NanosOut  # left minus right


class RunComparison(InsightSchema):
    rows: list[ComparisonRow]  # in preorder
    is_truncated: bool


def compare_runs(left: Run, right: Run) -> RunComparison:
    """Return the first `MAX_ROWS` aligned rows of two runs."""
    with StepTree(left) as left_tree, StepTree(right) as right_tree:
        return _compare_trees(left_tree, right_tree)


def _compare_trees(left: StepTree, right: StepTree) -> RunComparison:
    rows: list[ComparisonRow] = []
    is_truncated = False
    stack: list[tuple[int, _Pair]] = [(-1, ([left.top], [right.top]))]
    while stack and len(rows) < MAX_ROWS:
        depth, pair = stack.pop()
        if depth >= 0:
            rows.append(_build_row(depth, *pair))
        left_children, right_children = (_merge_children(steps) for steps in pair)
        is_truncated |= max(len(left_children), len(right_children)) > MAX_SIBLINGS
        child_pairs = list(_align_siblings(left_children[:MAX_SIBLINGS], right_children[:MAX_SIBLINGS]))
        stack += [(depth + 1, child_pair) for child_pair in reversed(child_pairs)]
    return RunComparison(rows=rows, is_truncated=is_truncated or bool(stack))


def _merge_children(parents: _MergedSteps) -> list[_MergedSteps]:
    """Return the children of all `parents`, with the steps at each position of a repeated cycle merged."""
    children = [child for parent in parents for child in parent.children if child.repeats != "copy" or child.children]
    merged: list[_MergedSteps] = []
    next_index = 0
    for start, end, cycle_length in find_repetitions(map(get_repetition_key, children), min_count=2):
        merged += ([child] for child in children[next_index:start])
        merged += (children[start + offset : end : cycle_length] for offset in range(cycle_length))
        next_index = end
    return [*merged, *([child] for child in children[next_index:])]


def _align_siblings(left: list[_MergedSteps], right: list[_MergedSteps]) -> Iterator[_Pair]:
    """Pair the steps that have the same kind and name and, between those pairs, the steps of the same kind."""
    for left_range, right_range, is_equal in _diff_siblings(left, right, key_length=2):
        ranges = [(left_range, right_range, True)] if is_equal else _diff_siblings(left_range, right_range, 1)
        for left_steps, right_steps, is_paired in ranges:
            if is_paired:
                yield from zip(left_steps, right_steps, strict=True)
            else:
                yield from zip_longest(left_steps, (), fillvalue=())
                yield from zip_longest((), right_steps, fillvalue=())


def _diff_siblings(
    left: list[_MergedSteps], right: list[_MergedSteps], key_length: int
) -> list[tuple[list[_MergedSteps], list[_MergedSteps], bool]]:
    """Split both lists into ranges, with whether the first `key_length` items of their steps' keys are equal."""
    left_keys, right_keys = ([get_repetition_key(steps[0])[:key_length] for steps in side] for side in (left, right))
    opcodes = SequenceMatcher(a=left_keys, b=right_keys, autojunk=False).get_opcodes()
    return [
        (left[left_start:left_end], right[right_start:right_end], tag == "equal")
        for tag, left_start, left_end, right_start, right_end in opcodes
    ]


def _build_row(depth: int, left: _MergedSteps, right: _MergedSteps) -> ComparisonRow:
    change_nanos = sum(step.cost_nanos for step in left) - sum(step.cost_nanos for step in right)
    return ComparisonRow(depth=depth, left=_sum_steps(left), right=_sum_steps(right), change_nanos=change_nanos)


def _sum_steps(steps: _MergedSteps) -> ComparedSteps | None:
    if not steps:
        return None
    return ComparedSteps(
        step_id=steps[0].span_id,
        kind=steps[0].kind,
        name=steps[0].name,
        agent=steps[0].agent,
        count=len(steps),
        failures=sum(step.status == "error" for step in steps),
        tokens=sum(step.tokens for step in steps),
        duration_us=sum(step.ended_us - step.started_us for step in steps),
        cost_nanos=sum(step.cost_nanos for step in steps),
        unpriced_calls=sum(step.unpriced_calls for step in steps),
        estimated_calls=sum(step.estimated_calls for step in steps),
    )
