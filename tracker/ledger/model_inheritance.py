"""Completes the model calls in a coding agent's spans that have usage but no model name, as Codex's do.

An ancestor span names the model. It ends later than the call, so it often arrives in a later batch.
"""

import orjson

from tracker.ledger.step_row import StepRow
from tracker.ledger.unit_of_work import UnitOfWork
from tracker.runs.models import CODING_AGENT_SPAN_SOURCE
from tracker.runs.providers import get_call_provider

MAX_ANCESTOR_DEPTH = 2


def inherit_model_names(unit_of_work: UnitOfWork, new_steps: list[StepRow]) -> None:
    """Set the model of each unnamed call that `new_steps` connect to an ancestor with a model name."""
    steps = [step for step in new_steps if step.source == CODING_AGENT_SPAN_SOURCE]
    intermediates = [step for step in steps if step.kind == "other"]
    for _ in range(MAX_ANCESTOR_DEPTH):
        unit_of_work.load_children(intermediates)
        children = [child for parent in intermediates for child in unit_of_work.get_children(parent)]
        steps += children
        intermediates = [child for child in children if child.kind == "other" and not child.model]

    ancestor_by_call = {step: step for step in steps if step.source == CODING_AGENT_SPAN_SOURCE and _is_unnamed(step)}
    for _ in range(MAX_ANCESTOR_DEPTH):
        unit_of_work.load_steps((step.run_id, step.parent_id) for step in ancestor_by_call.values())
        parent_by_call = {call: unit_of_work.get_parent(step) for call, step in ancestor_by_call.items()}
        ancestor_by_call = {}
        for call, parent in parent_by_call.items():
            if parent and parent.model:
                _set_model(unit_of_work, call, parent.model)
            elif parent:
                ancestor_by_call[call] = parent


def _is_unnamed(step: StepRow) -> bool:
    return step.kind == "model" and not step.call.get("request_model")


def _set_model(unit_of_work: UnitOfWork, step: StepRow, model: str) -> None:
    unit_of_work.mark_dirty(step)
    step.name = model
    step.model = model
    step.parsed_call = {**step.call, "request_model": model}
    step.call_json = orjson.dumps(step.parsed_call).decode()
    step.provider = get_call_provider(step.parsed_call)
    step.price = None
