"""Counts a tool call once when several sources report it.

A tool step is a copy if its run has a step of a preferred source with the same name, at an overlapping time. A later
step never reverses that, so the result does not depend on arrival order.
"""

from bisect import bisect_right
from collections import defaultdict
from itertools import accumulate

from tracker.ledger.step_row import StepRow
from tracker.ledger.unit_of_work import UnitOfWork
from tracker.runs.labels import LabelSetField
from tracker.runs.models import SDK_SOURCE

TIME_TOLERANCE_US = 1000  # Node.js rounds timestamps to milliseconds


def deduplicate_tool_calls(unit_of_work: UnitOfWork, new_steps: list[StepRow]) -> None:
    """Set `repeats = "copy"` on the duplicates of the tool calls in `new_steps`, and on those that are duplicates."""
    new_calls = [step for step in new_steps if step.kind == "tool" and step.is_finished]
    run_ids = {
        run_id
        for run_id in {step.run_id for step in new_calls}
        if LabelSetField.count_labels(unit_of_work.runs[run_id].labels, "tool_source") > 1
    }
    if not run_ids:
        return
    new_calls = [step for step in new_calls if step.run_id in run_ids]
    overlap_condition = (
        "kind = 'tool'"
        f" AND ended_us >= {min(step.started_us for step in new_calls) - TIME_TOLERANCE_US:d}"
        f" AND started_us <= {max(step.ended_us for step in new_calls) + TIME_TOLERANCE_US:d}"
    )
    stored_run_keys = [(run_id,) for run_id in run_ids if unit_of_work.is_run_stored(run_id)]
    calls_by_tool: defaultdict[tuple[int, str], list[StepRow]] = defaultdict(list)
    for step in {*new_calls, *unit_of_work.select_steps(("run_id",), stored_run_keys, overlap_condition)}:
        if step.kind == "tool" and step.is_finished:
            calls_by_tool[step.run_id, step.name].append(step)
    for calls in calls_by_tool.values():
        _mark_copies(unit_of_work, calls)


def _mark_copies(unit_of_work: UnitOfWork, calls: list[StepRow]) -> None:
    """Mark each of one tool's `calls` that overlaps a call of a preferred source. The SDK is preferred to all."""
    sources = sorted({step.source for step in calls}, key=lambda source: (source != SDK_SOURCE, source))
    calls.sort(key=lambda step: step.started_us)
    for index, source in enumerate(sources[1:], start=1):
        preferred_calls = [step for step in calls if step.source in sources[:index]]
        start_times = [step.started_us for step in preferred_calls]
        latest_end_times = list(accumulate((step.ended_us for step in preferred_calls), max))
        for step in calls:
            if step.source != source or step.repeats or step.call_json:  # a step that states a cost keeps it
                continue
            started_count = bisect_right(start_times, step.ended_us + TIME_TOLERANCE_US)
            if started_count and latest_end_times[started_count - 1] + TIME_TOLERANCE_US >= step.started_us:
                unit_of_work.mark_dirty(step)
                step.repeats = "copy"
