"""Finds steps that need not have run at all: those in a loop, and those of a run that failed or was abandoned."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby
from operator import eq
from typing import NamedTuple

from tracker.runs.models import Status
from tracker.savings.analyzed_runs import AnalyzedRun, AnalyzedStep, StepSaving
from tracker.savings.models import SavingKind

MAX_CYCLE_LENGTH = 8
MIN_REPETITIONS = 5
# For a run that the ledger did not mark as looping, because its cycle is long or its calls are slow.
MIN_UNMARKED_REPETITIONS = 20


class _Loop(NamedTuple):
    """Indexes into a run's tool calls."""

    cycle_length: int
    first_repeat_index: int  # the last call of the cycle's second occurrence
    last_index: int


def find_wasted_steps(run: AnalyzedRun) -> Iterator[StepSaving]:
    """Yield each paid step once: under its loop if it is in one, or else under its run's failure."""
    loop_savings: dict[AnalyzedStep, StepSaving] = {}
    for saving in _find_loop_steps(run):
        loop_savings.setdefault(saving.step, saving)  # a multiple of a cycle is a cycle too
    yield from loop_savings.values()
    if run.status in (Status.ERROR, Status.ABANDONED):
        for step in run.steps:
            if step.cost_nanos and step not in loop_savings:
                yield StepSaving(step, SavingKind.FAILED_RUNS, run.status, step.cost_nanos)


def _find_loop_steps(run: AnalyzedRun) -> Iterator[StepSaving]:
    """Yield the paid steps from each loop's first repetition to its end, or to the run's if no other tool follows."""
    tools = run.tool_steps
    min_repetitions = MIN_REPETITIONS if run.looping else MIN_UNMARKED_REPETITIONS
    loops = list(_find_loops([_get_repetition_key(step) for step in tools], min_repetitions))
    is_inferred = run.looping and not loops
    if is_inferred:  # the ledger compared fingerprints, which are not stored
        loops = list(_find_loops([(step.name, step.status) for step in tools], min_repetitions))
    if not loops:
        return
    indexes = {step: index for index, step in enumerate(run.steps)}
    for loop in loops:
        cycle = tools[loop.last_index + 1 - loop.cycle_length : loop.last_index + 1]
        subject = ", ".join(sorted({step.name for step in cycle}))
        last_step = run.steps[-1] if loop.last_index == len(tools) - 1 else tools[loop.last_index]
        for step in run.steps[indexes[tools[loop.first_repeat_index]] + 1 : indexes[last_step] + 1]:
            if step.cost_nanos:
                yield StepSaving(step, SavingKind.LOOPS, subject, step.cost_nanos, is_inferred=is_inferred)


def _get_repetition_key(step: AnalyzedStep) -> Hashable:
    """Return a value that is equal for calls with the same input that both failed, or had the same result."""
    if not step.tool or step.tool.input_hash is None:
        return step
    if step.status == Status.ERROR:
        return step.name, step.tool.input_hash
    return step if step.tool.output_hash is None else (step.name, step.tool.input_hash, step.tool.output_hash)


def _find_loops(keys: Sequence[Hashable], min_repetitions: int) -> Iterator[_Loop]:
    """Yield each range of `keys` in which a cycle occurs at least `min_repetitions` times, shortest cycles first."""
    for cycle_length in range(1, min(MAX_CYCLE_LENGTH, len(keys) // min_repetitions) + 1):
        index = cycle_length
        for is_repeat, comparisons in groupby(map(eq, keys, keys[cycle_length:], strict=False)):
            count = len(list(comparisons))
            if is_repeat and count >= (min_repetitions - 1) * cycle_length:
                yield _Loop(cycle_length, first_repeat_index=index + cycle_length - 1, last_index=index + count - 1)
            index += count
