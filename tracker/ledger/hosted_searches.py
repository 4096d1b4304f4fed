"""Counts the fee of a hosted search once, when both a coding agent's log and the gateway report it.

The log has a step for each search, before the step of the response that made it. The gateway reports the fees as part
of that response. So a logged search is a copy whenever the next logged response of its run is one.
"""

from collections import defaultdict
from collections.abc import Iterable

from tracker.ledger.call_matching import get_reported_range
from tracker.ledger.step_row import StepRow
from tracker.ledger.unit_of_work import UnitOfWork
from tracker.runs.models import CODING_AGENT_LOG_SOURCE, HOSTED_SEARCH_NAME

_LOGGED_CALL_SQL = f"kind = 'model' AND source = '{CODING_AGENT_LOG_SOURCE}'"


def is_hosted_search(step: StepRow) -> bool:
    return step.name == HOSTED_SEARCH_NAME and _is_logged_call(step)


def deduplicate_searches(unit_of_work: UnitOfWork) -> None:
    """Update the searches of each run in which a logged call has changed. Call this after the calls are grouped."""
    changed_calls = set(filter(_is_logged_call, (*unit_of_work.flushed_steps, *unit_of_work.dirty_steps)))
    search_sql = f"{_LOGGED_CALL_SQL} AND name = '{HOSTED_SEARCH_NAME}'"
    searches = [*filter(is_hosted_search, changed_calls), *_load_steps(unit_of_work, changed_calls, search_sql)]
    if not searches:
        return
    calls_by_run_id: defaultdict[int, list[StepRow]] = defaultdict(list)
    for call in changed_calls.union(_load_steps(unit_of_work, searches, _LOGGED_CALL_SQL)):
        calls_by_run_id[call.run_id].append(call)
    for calls in calls_by_run_id.values():
        repeats = ""
        for call in sorted(calls, key=_get_log_position, reverse=True):
            if not is_hosted_search(call):
                repeats = call.repeats
            elif call.repeats != repeats:
                unit_of_work.mark_dirty(call)
                call.repeats = repeats


def _is_logged_call(step: StepRow) -> bool:
    return step.source == CODING_AGENT_LOG_SOURCE and step.kind == "model"


def _get_log_position(step: StepRow) -> tuple[int, bool, str]:
    _, ended_us = get_reported_range(step)
    return ended_us, not is_hosted_search(step), step.span_id


def _load_steps(unit_of_work: UnitOfWork, steps: Iterable[StepRow], where: str) -> list[StepRow]:
    """Return the stored steps that satisfy `where`, in the runs of `steps`."""
    run_keys = {(step.run_id,) for step in steps if unit_of_work.is_run_stored(step.run_id)}
    return unit_of_work.select_steps(("run_id",), run_keys, where)
