"""A run's steps as a tree, with the totals of each subtree."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from itertools import starmap
from operator import attrgetter
from typing import Self

from tracker.db import bulk
from tracker.run_analysis.repetitions import find_repetitions
from tracker.runs.models import Kind, Run, Status, Step

MIN_FOLDED_COUNT = 4  # in cycles
REPETITION_KIND = "repetition"

_get_children = attrgetter("children")
_get_cost = attrgetter("cost_nanos")
_get_end = attrgetter("ended_us")


@dataclass(slots=True, eq=False)
class StepNode:
    """A step, or a group of sibling steps. It is much cheaper to load than a model instance.

    Each `__init__` parameter is loaded from the column of the same name. The token counts are the step's own, and
    the fields from `cost_nanos` on include its descendants.
    """

    started_us: int  # it and `id` are first, because rows are sorted by them
    id: int
    span_id: str
    parent_id: str
    kind: str
    name: str
    agent: str
    status: str
    error_type: str
    repeats: str
    ended_us: int
    input_tokens: int = 0
    cache_read_tokens: int = 0
    output_tokens: int = 0
    cost_nanos: int = 0
    unpriced_calls: int = 0
    estimated_calls: int = 0
    tokens: int = field(default=0, init=False)
    step_count: int = field(default=1, init=False)
    failure_count: int = field(default=0, init=False)
    first_failure: StepNode | None = field(default=None, init=False)
    own_cost_nanos: int = field(default=0, init=False)
    parent: StepNode | None = field(default=None, init=False)
    children: Sequence[StepNode] = field(default=(), init=False)
    is_group: bool = field(default=False, init=False)
    cycle_count: int = field(default=0, init=False)  # of a repetition

    def iterate_ancestors(self) -> Iterator[StepNode]:
        node = self
        while node.parent:
            node = node.parent
            yield node

    def set_children(self, children: Sequence[StepNode]) -> None:
        self.children = children
        for child in children:
            child.parent = self

    def add_child_totals(self) -> None:
        """Add the totals of the children, whose own totals must be complete."""
        for child in self.children:
            self.cost_nanos += child.cost_nanos
            self.tokens += child.tokens
            self.step_count += child.step_count
            self.unpriced_calls += child.unpriced_calls
            self.estimated_calls += child.estimated_calls
            if child.failure_count:
                self.failure_count += child.failure_count
                self.first_failure = self.first_failure or child.first_failure


_STEP_COLUMNS = tuple(node_field.name for node_field in fields(StepNode) if node_field.init)


class StepTree:
    """All steps of one run. `top` is a group whose children are the root steps.

    Use it as a context manager. Its nodes have reference cycles, which would otherwise keep a long run's steps in
    memory until the next full garbage collection.
    """

    def __init__(self, run: Run) -> None:
        # SQLite's sorter would copy every column twice.
        rows = sorted(bulk.select_many(Step, _STEP_COLUMNS, "run_id = %s", [run.id]))
        self.run = run
        self.steps = list(starmap(StepNode, rows))  # in order of start time
        self.steps_by_span_id = {step.span_id: step for step in self.steps}
        self.repetitions: list[StepNode] = []  # the groups that `fold_repetitions` has created
        self.failed_steps: list[StepNode] = []
        for step in self.steps:
            step.own_cost_nanos = step.cost_nanos
            step.tokens = step.input_tokens + step.output_tokens
            if step.status == "error":
                step.failure_count = 1
                step.first_failure = step
                self.failed_steps.append(step)
        roots, self._parents = self._link_steps()
        for parent in reversed(self._parents):
            parent.add_child_totals()
        self.top = build_group("run", run.name, roots)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        stack = [self.top]
        while stack:
            node = stack.pop()
            stack += filter(_get_children, node.children)
            node.children = ()
            node.first_failure = None
        for step in self.failed_steps:
            step.first_failure = None

    def fold_repetitions(self) -> None:
        """Replace each range of siblings that repeats a cycle with one group. Top-level agents stay unfolded."""
        for parent in (self.top, *self._parents):
            siblings = parent.children
            if len(siblings) < MIN_FOLDED_COUNT:
                continue
            keys = [
                step if parent is self.top and step.kind == Kind.AGENT else get_repetition_key(step)
                for step in siblings
            ]
            children: list[StepNode] = []
            next_index = 0
            for start, end, cycle_length in find_repetitions(keys, MIN_FOLDED_COUNT):
                name = " → ".join(step.name for step in siblings[start : start + cycle_length])
                group = build_group(REPETITION_KIND, name, siblings[start:end])
                group.cycle_count = (end - start) // cycle_length
                self.repetitions.append(group)
                children += (*siblings[next_index:start], group)
                next_index = end
            if children:
                parent.set_children([*children, *siblings[next_index:]])

    def find_final_error(self) -> StepNode | None:
        """Return the step where the error that failed or stopped the run originated, if the run has one."""
        if self.run.outcome not in (Status.ERROR, Status.STOPPED):
            return None
        latest_steps = (step for step in self.steps if step.started_us >= self.run.resumed_us)
        candidates = [step for step in latest_steps if step.status == self.run.outcome]
        if not candidates:
            return None
        if self.run.outcome == Status.STOPPED:  # the rejected call ends before its ancestors
            step = min(candidates, key=lambda step: (step.ended_us, -step.started_us))
        else:
            step = max(candidates, key=lambda step: (not step.parent_id, step.ended_us))
        while step.children:
            child = _find_last_step(step.children)
            # A model call's error type is its HTTP status, which the provider's client raises under another name.
            is_same_error = step.error_type in ("", child.error_type) or child.kind == Kind.MODEL
            if child.status != step.status or not is_same_error:
                break
            step = child
        return step

    def _link_steps(self) -> tuple[list[StepNode], list[StepNode]]:
        """Set each step's parent and children. Return the roots, and the steps with children, ancestors first.

        A step whose parent is missing is a root. So is one step of a parent cycle.
        """
        children_by_parent_id: defaultdict[str, list[StepNode]] = defaultdict(list)
        for step in self.steps:
            children_by_parent_id[step.parent_id].append(step)
        roots = []
        parents = []

        def add_root(root: StepNode) -> None:
            roots.append(root)
            stack = [root]
            while stack:
                parent = stack.pop()
                if children := children_by_parent_id.pop(parent.span_id, None):
                    parent.set_children([child for child in children if child is not root])
                    parents.append(parent)
                    stack += [child for child in parent.children if child.span_id in children_by_parent_id]

        for step in self.steps:
            if step.parent_id not in self.steps_by_span_id:
                add_root(step)
        if not children_by_parent_id.keys().isdisjoint(self.steps_by_span_id.keys()):  # no root reaches a cycle
            for step in self.steps:
                if step.parent_id in children_by_parent_id and step.parent_id in self.steps_by_span_id:
                    add_root(self._find_cycle_member(step))
        return roots, parents

    def _find_cycle_member(self, step: StepNode) -> StepNode:
        """Return the first ancestor of `step`, or `step` itself, that is its own ancestor."""
        visited = set()
        while step not in visited:
            visited.add(step)
            step = self.steps_by_span_id[step.parent_id]
        return step


def build_group(kind: str, name: str, members: Sequence[StepNode]) -> StepNode:
    """Return a node that has `members` as its children, and the ids of the first."""
    group = StepNode(
        id=members[0].id,
        span_id=members[0].span_id,
        parent_id="",
        kind=kind,
        name=name,
        agent=members[0].agent,
        status="",
        error_type="",
        repeats="",
        started_us=members[0].started_us,
        ended_us=max(map(_get_end, members)),
    )
    group.is_group = True
    group.step_count = 0
    group.set_children(members)
    group.add_child_totals()
    return group


def get_repetition_key(step: StepNode) -> tuple[str, ...]:
    """Return a value that is equal for steps that repeat each other. A failure can, but a rejected call cannot."""
    return step.kind, step.name, step.agent, "ok" if step.status == "error" else step.status


def find_representative_step(node: StepNode) -> StepNode:
    """Return a step itself or, for a group, its first failure or else its most expensive member."""
    while node.is_group:
        node = node.first_failure or max(node.children, key=_get_cost)
    return node


def _find_last_step(nodes: Sequence[StepNode]) -> StepNode:
    """Return the step that ended last, among `nodes` and the members of their groups."""
    node = max(reversed(nodes), key=_get_end)
    return _find_last_step(node.children) if node.is_group else node
