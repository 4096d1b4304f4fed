"""Finds aggregate spans: steps that report the sum of their descendants' usage, and so must not be counted."""

from tracker.ledger.call_matching import may_aggregate
from tracker.ledger.step_row import StepRow
from tracker.ledger.unit_of_work import UnitOfWork
from tracker.runs.models import SDK_SOURCE


def mark_aggregate_spans(unit_of_work: UnitOfWork, new_steps: list[StepRow]) -> None:
    """Set `repeats = "children"` on every aggregate span, whether it or its descendants arrived first."""
    # A step that replaces its running version has `has_descendant_usage` already. Only a wrapper needs its children.
    unit_of_work.load_children(
        step for step in new_steps if unit_of_work.dirty_steps[step] is None or _may_be_wrapper(step)
    )
    usage_steps = [step for step in new_steps if step.call_json or step.kind == "model"]
    for step in new_steps:
        if step.has_descendant_usage:
            _mark_descendant_usage(step)
        if unit_of_work.is_run_stored(step.run_id):
            usage_steps += unit_of_work.get_children(step)

    while usage_steps:
        usage_steps = _propagate_to_parents(unit_of_work, usage_steps)


def _propagate_to_parents(unit_of_work: UnitOfWork, children: list[StepRow]) -> list[StepRow]:
    """Update the parents of `children`. Return those whose `has_descendant_usage` was set, for the next level."""
    unit_of_work.load_steps((child.run_id, child.parent_id) for child in children)
    updated_parents = []
    for child in children:
        parent = unit_of_work.get_parent(child)
        if parent is None or parent is child:
            continue
        if _may_be_wrapper(parent) and parent.repeats != "children" and _is_wrapper(parent, child):
            unit_of_work.mark_dirty(parent)
            parent.repeats = "children"
            parent.preferred_call_json = ""
        if parent.has_descendant_usage:
            continue
        if child.has_descendant_usage or (child.is_finished and child.reports_usage):
            unit_of_work.mark_dirty(parent)
            _mark_descendant_usage(parent)
            updated_parents.append(parent)
    return updated_parents


def _mark_descendant_usage(step: StepRow) -> None:
    step.has_descendant_usage = 1
    # A model call is not an aggregate of the tools and sub-agents that some frameworks nest under it.
    if step.reports_usage and (step.kind != "model" or "job_id" in step.call):
        step.repeats = "children"


def _may_be_wrapper(step: StepRow) -> bool:
    return step.kind == "model" and step.source != SDK_SOURCE


def _is_wrapper(parent: StepRow, child: StepRow) -> bool:
    """Return whether the model span `parent` is a framework's wrapper around the real call `child`."""
    return (
        child.kind == "model"
        and child.is_finished
        and (child.reports_usage or not parent.reports_usage)
        and may_aggregate(parent, child)
    )
