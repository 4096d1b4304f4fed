"""A run's summary: what its cost went on, what repeated, what failed, and how its context grew."""

from collections import defaultdict
from itertools import batched
from math import ceil

from tracker.accounts.project_lock import ProjectState
from tracker.run_analysis.baseline import Baseline, build_baseline
from tracker.run_analysis.cost_shares import ChargeShare, CostSource, split_run_cost
from tracker.run_analysis.step_tree import StepNode, StepTree, find_representative_step
from tracker.runs.models import Kind, Step
from tracker.usage.insights.common import InsightSchema, NanosOut

MAX_SOURCES = 20
MAX_CONTEXT_POINTS = 120


class Failure(InsightSchema):
    """Failed steps with one name and error type. `step_id` and `error_message` are those of the latest."""

    step_id: str
    name: str
    error_type: str
    error_message: str
    count: int


class RepetitionSummary(InsightSchema):
    """Consecutive sibling steps that repeat one cycle of names."""

    step_id: str  # its first failure, or else its most expensive step
    cycle: list[str]
    count: int
    failures: int
    cost_nanos: NanosOut


class ContextPoint(InsightSchema):
    """The prompt size of one model call."""

    call_number: int  # from 1, in order of start time
    step_id: str
    agent: str
    input_tokens: int
    cache_read_tokens: int


class RunSummary(InsightSchema):
    cost_nanos: NanosOut
    sources: list[CostSource]  # the `MAX_SOURCES` most expensive
    source_count: int
    charges: list[ChargeShare]
    final_error: Failure | None  # what failed or stopped the run
    frequent_failure: Failure | None  # the most frequent failure of a model or tool call
    repetition: RepetitionSummary | None  # the most expensive
    context: list[ContextPoint]  # the first call, and the largest prompt of each equal range of the others
    baseline: Baseline | None


def build_run_summary(project: ProjectState, tree: StepTree) -> RunSummary:
    """Summarize the run of `tree`, whose repetitions must be folded."""
    sources, charges = split_run_cost(project, tree.run)
    final_error = tree.find_final_error()
    return RunSummary(
        cost_nanos=tree.run.cost_nanos,
        sources=sources[:MAX_SOURCES],
        source_count=len(sources),
        charges=charges,
        final_error=_build_failure(tree, [final_error]) if final_error else None,
        frequent_failure=_find_frequent_failure(tree),
        repetition=_summarize_repetition(tree),
        context=_build_context_points(tree),
        baseline=build_baseline(tree.run),
    )


def find_main_repetition(tree: StepTree) -> StepNode | None:
    """Return the most expensive repetition, or the longest if they cost the same."""
    return max(tree.repetitions, key=lambda group: (group.cost_nanos, group.step_count), default=None)


def _build_failure(tree: StepTree, steps: list[StepNode]) -> Failure:
    latest = steps[-1]
    message = Step.objects.values_list("error_message", flat=True).get(run=tree.run.id, span_id=latest.span_id)
    return Failure(
        step_id=latest.span_id, name=latest.name, error_type=latest.error_type, error_message=message, count=len(steps)
    )


def _find_frequent_failure(tree: StepTree) -> Failure | None:
    steps_by_signature = defaultdict(list)
    for step in tree.failed_steps:
        if step.kind in (Kind.MODEL, Kind.TOOL) and not step.repeats:
            steps_by_signature[step.name, step.error_type].append(step)
    return _build_failure(tree, max(steps_by_signature.values(), key=len)) if steps_by_signature else None


def _summarize_repetition(tree: StepTree) -> RepetitionSummary | None:
    group = find_main_repetition(tree)
    if group is None:
        return None
    return RepetitionSummary(
        step_id=find_representative_step(group).span_id,
        cycle=[step.name for step in group.children[: len(group.children) // group.cycle_count]],
        count=group.cycle_count,
        failures=group.failure_count,
        cost_nanos=group.cost_nanos,
    )


def _build_context_points(tree: StepTree) -> list[ContextPoint]:
    calls = [step for step in tree.steps if step.input_tokens]
    prompt_sizes = [step.input_tokens for step in calls]
    bucket_size = ceil(len(calls) / (MAX_CONTEXT_POINTS - 1)) or 1
    indexes = range(len(calls))
    buckets = batched(indexes[1:], bucket_size, strict=False)
    return [
        ContextPoint(
            call_number=index + 1,
            step_id=calls[index].span_id,
            agent=calls[index].agent,
            input_tokens=calls[index].input_tokens,
            cache_read_tokens=calls[index].cache_read_tokens,
        )
        for index in (*indexes[:1], *(max(bucket, key=prompt_sizes.__getitem__) for bucket in buckets))
    ]
