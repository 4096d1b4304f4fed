"""Counts a model call, or a coding agent's tool call, once when several sources report it.

Possible duplicates are grouped, closest pairs first, with at most one report from each source in a group. The report
with the best attribution is billed, using the call of the most reliable one. Groups are recomputed from all
neighboring reports, so the result does not depend on arrival order.
"""

from typing import Literal, NamedTuple

from tracker.accounts.project_lock import LockedProject
from tracker.db import bulk, sql
from tracker.ledger import call_matching
from tracker.ledger.call_matching import strip_hour_prefix
from tracker.ledger.duplicate_groups import group_duplicates
from tracker.ledger.hosted_searches import deduplicate_searches, is_hosted_search
from tracker.ledger.models import CallSource
from tracker.ledger.preprocessing import MAX_CLOCK_SKEW_US
from tracker.ledger.step_row import StepRow
from tracker.ledger.unit_of_work import UnitOfWork
from tracker.runs.models import SDK_SOURCE

# Similar calls can overlap in an unbounded chain. Only those within this many links of a change are updated, and those
# within twice as many are read as context.
MAX_UPDATE_DEPTH = 4


class _LinkedCalls(NamedTuple):
    """The calls that are linked to some changed calls by shared lookup keys."""

    steps: set[StepRow]
    updatable_steps: set[StepRow]  # those for which enough context was loaded


def deduplicate_calls(project: LockedProject, unit_of_work: UnitOfWork) -> None:
    """Regroup the calls around every changed call, and set `repeats = "copy"` on all but one of each group.

    A duplicate can be in any trace. The project lock ensures that of two concurrent reports, the later sees the other.
    """
    changed_calls = [step for step in (*unit_of_work.flushed_steps, *unit_of_work.dirty_steps) if step.usage_key]
    if not changed_calls:
        return
    source_count = _register_sources(project, {step.source for step in changed_calls})
    if source_count == 1:  # true for most projects, which then never need to search for duplicates
        return
    linked_calls = _load_linked_calls(unit_of_work, changed_calls)
    calls = (step for step in linked_calls.steps if step.repeats != "children" and not is_hosted_search(step))
    for group in group_duplicates(calls):
        _update_group(unit_of_work, group, linked_calls.updatable_steps)
    deduplicate_searches(unit_of_work)


def _register_sources(project: LockedProject, sources: set[str]) -> int:
    """Store `sources` unless the project has several already. Return its source count, which is exact up to 2."""
    statement = "SELECT name FROM ledger_callsource WHERE project_id = %s LIMIT 2"
    stored_sources = {name for (name,) in sql.run_prepared_query(statement, [project.id])}
    if len(stored_sources) < 2:
        bulk.insert_rows(CallSource, ("project_id", "name"), [(project.id, name) for name in sources - stored_sources])
    return len(stored_sources | sources)


def _load_linked_calls(unit_of_work: UnitOfWork, changed_calls: list[StepRow]) -> _LinkedCalls:
    """Search breadth-first from `changed_calls`."""
    visited = set(changed_calls)
    updatable = set(changed_calls)
    frontier = changed_calls
    for depth in range(2 * MAX_UPDATE_DEPTH):
        frontier = [step for step in _load_neighbors(unit_of_work, frontier) if step not in visited]
        if not frontier:
            return _LinkedCalls(steps=visited, updatable_steps=visited)
        visited.update(frontier)
        if depth < MAX_UPDATE_DEPTH:
            updatable.update(frontier)
    return _LinkedCalls(steps=visited, updatable_steps=updatable)


def _load_neighbors(unit_of_work: UnitOfWork, steps: list[StepRow]) -> set[StepRow]:
    """Return the stored calls that share a lookup key with one of `steps`, and overlap their time range."""
    ranges = [call_matching.get_reported_range(step) for step in steps]
    tolerance_us = max(map(call_matching.get_tolerance_us, steps))
    start_us = min(start_us for start_us, _ in ranges) - tolerance_us
    end_us = max(end_us for _, end_us in ranges) + tolerance_us
    overlap_condition = f"{unit_of_work.project_condition} AND ended_us >= {start_us:d} AND started_us <= {end_us:d}"
    if flushed_ids := [str(step.id) for step in unit_of_work.flushed_steps if step.usage_key]:
        overlap_condition += f" AND id NOT IN ({', '.join(flushed_ids)})"  # the search starts from these

    def select_matches(column: Literal["id_key", "usage_key"], calls: list[StepRow], where: str) -> list[StepRow]:
        keys = {(key,) for call in calls for key in call_matching.get_adjacent_keys(getattr(call, column), call)}
        return unit_of_work.select_steps((column,), keys, f"{column} > 0 AND {where}")

    with_id = [step for step in steps if step.id_key]
    without_id = [step for step in steps if not step.id_key]
    # Usage links two calls only if at least one of them has no response id.
    neighbors = {
        *select_matches("id_key", with_id, overlap_condition),
        *select_matches("usage_key", with_id, f"{overlap_condition} AND id_key = 0"),
        *select_matches("usage_key", without_id, overlap_condition),
        *_load_clamped_neighbors(unit_of_work, steps, start_us, end_us),
    }
    # If `steps` have one source, its other calls matter only through a call from another source, one link further.
    sources = {step.source for step in steps}
    return {neighbor for neighbor in neighbors if sources != {neighbor.source}}


def _load_clamped_neighbors(
    unit_of_work: UnitOfWork, steps: list[StepRow], start_us: int, end_us: int
) -> list[StepRow]:
    """Return the neighbors of `steps` whose stored times were clamped, and whose reported times overlap a range."""
    rows = sql.run_query(
        "SELECT run_id, span_id, usage_key, id_key FROM runs_step "
        # A clamped step lasts at most MAX_CLOCK_SKEW_US. The third term selects the partial index.
        f"WHERE reported_start_us >= {start_us - MAX_CLOCK_SKEW_US:d} AND reported_start_us <= {end_us:d} "
        f"AND reported_start_us > 0 AND reported_start_us + ended_us - started_us >= {start_us:d} "
        f"AND {unit_of_work.project_condition}"
    )
    if not rows:
        return []
    hashes = {strip_hour_prefix(key) for step in steps for key in (step.usage_key, step.id_key) if key}
    step_keys = [
        (run_id, span_id) for run_id, span_id, *keys in rows if not hashes.isdisjoint(map(strip_hour_prefix, keys))
    ]
    return unit_of_work.select_steps(("run_id", "span_id"), step_keys)


def _update_group(unit_of_work: UnitOfWork, group: list[StepRow], updatable_steps: set[StepRow]) -> None:
    """Bill one step of `group`, on the most reliable report, and mark the others as copies."""
    preferred_step = max(group, key=call_matching.get_source_priority)
    billed_step = max(group, key=_get_attribution_priority)
    for step in updatable_steps.intersection(group):
        repeats = "" if step is billed_step else "copy"
        uses_other_report = step is billed_step and step is not preferred_step
        preferred_call_json = preferred_step.call_json if uses_other_report else ""
        if repeats != step.repeats or preferred_call_json != step.preferred_call_json:
            unit_of_work.mark_dirty(step)
            step.repeats = repeats
            step.preferred_call_json = preferred_call_json
            step.model = _choose_model_name(step, preferred_step if preferred_call_json else step)


def _get_attribution_priority(step: StepRow) -> tuple[object, ...]:
    """Return a sort key that is larger for a step whose position in its trace better identifies the caller."""
    return (
        step.source == SDK_SOURCE,
        call_matching.get_coding_agent_priority(step),
        bool(step.agent_origin),
        bool(step.parent_id),
        call_matching.get_source_priority(step),
    )


def _choose_model_name(step: StepRow, priced_step: StepRow) -> str:
    """Return a model name that `priced_step` has too, so that a price override for the displayed name applies."""
    own_name = step.call.get("model") or step.call.get("request_model", "")
    response_model = priced_step.call.get("model")
    request_model = priced_step.call.get("request_model")
    if own_name in (response_model, request_model):
        return own_name
    return response_model or request_model or own_name
