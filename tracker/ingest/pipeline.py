"""The entry point for decoded steps from every source: validates them, then passes them to the ledger."""

from collections.abc import Iterable, Iterator
from itertools import batched, chain
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from runtab.core import protocol
from tracker.accounts.key_binding import NO_BINDING, KeyBinding
from tracker.accounts.project_lock import ProjectState
from tracker.budgets.counters import get_budget_index
from tracker.common.timestamps import now_us
from tracker.ingest import cardinality
from tracker.ledger.preprocessing import IncomingStep, encode_reported_tags, parse_step
from tracker.ledger.writer import record_steps
from tracker.usage.tags import register_tags

PREFETCH_BATCH_SIZE = 100
MAX_QUOTED_NAME_LENGTH = 50
MAX_REPORTED_ERRORS = 3

_validate_step = TypeAdapter(protocol.Step).validator.validate_python


class Rejection(NamedTuple):
    """A step that was not stored. `step_index` is its index in the batch."""

    step_index: int
    step_name: str
    reason: str


def ingest_steps(
    project: ProjectState, raw_steps: Iterable[tuple[Any, str]], binding: KeyBinding = NO_BINDING
) -> list[Rejection]:
    """Commit the valid steps of a batch, and return a rejection for each of the others.

    Each item of `raw_steps` is an unvalidated step and the name of its source. Steps are validated individually, so
    an invalid one does not affect the rest. `binding` is that of the key that sent them.
    """
    rejections: list[Rejection] = []
    received_us = now_us()
    is_bound = any(binding)
    _register_bound_tags(project, binding)
    steps_by_index = {
        index: parse_step(_bind_step(step, binding) if is_bound else step, source, received_us)
        for index, step, source in prefetch_items(_validate_steps(raw_steps, rejections))
    }
    if name_errors := cardinality.register_names(project, _collect_names(steps_by_index.values())):
        for index, step in list(steps_by_index.items()):
            if rejected_names := _collect_names([step]) & name_errors.keys():
                step_name = step.row.name[:MAX_QUOTED_NAME_LENGTH]
                rejections.append(Rejection(index, step_name, name_errors[min(rejected_names)]))
                del steps_by_index[index]
    record_steps(project, steps_by_index.values())
    return sorted(rejections)


def resolve_tags(project: ProjectState, binding: KeyBinding, reported_tags: Iterable[str]) -> str:
    """Return, encoded, the tags that a step with `reported_tags` is stored with, before it inherits any."""
    _register_bound_tags(project, binding)
    tags = encode_reported_tags(tuple(binding.apply_tags(reported_tags)))
    return register_tags(project, [tags], get_budget_index(project).tags).get(tags, tags)


def prefetch_items[Item](items: Iterable[Item]) -> Iterator[Item]:
    """Iterate over `items`, consuming them `PREFETCH_BATCH_SIZE` at a time.

    A stage of the pipeline runs faster on consecutive items, while its code is in the CPU caches. Running it on the
    whole request at once would take too much memory.
    """
    return chain.from_iterable(batched(items, PREFETCH_BATCH_SIZE, strict=False))


def format_validation_error(error: ValidationError) -> str:
    """Return the first few errors as `field.path: message`, without the input values."""
    messages = []
    for details in error.errors(include_url=False, include_input=False)[:MAX_REPORTED_ERRORS]:
        field_path = ".".join(map(str, details["loc"]))[:100] or "step"
        messages.append(f"{field_path}: {details['msg']}")
    return "; ".join(messages)


def _validate_steps(
    raw_steps: Iterable[tuple[Any, str]], rejections: list[Rejection]
) -> Iterator[tuple[int, protocol.Step, str]]:
    """Yield each valid step with its index and source. Append to `rejections` for each invalid one."""
    for index, (raw_step, source) in enumerate(raw_steps):
        try:
            yield index, _validate_step(raw_step), source
        except ValidationError as error:
            name = raw_step.get("name") if isinstance(raw_step, dict) else None
            step_name = name[:MAX_QUOTED_NAME_LENGTH] if isinstance(name, str) else ""
            rejections.append(Rejection(index, step_name, format_validation_error(error)))


def _register_bound_tags(project: ProjectState, binding: KeyBinding) -> None:
    """Store the tags of `binding`, so that no limit on tags replaces them."""
    if binding.tags:
        register_tags(project, [binding.tags], exempt_tags=set(binding.list_tags()))


def _bind_step(step: protocol.Step, binding: KeyBinding) -> protocol.Step:
    """Replace the agent, the end user and the tags of `step` with those that `binding` sets, in place."""
    if binding.agent:
        step["agent"] = binding.agent
        step.pop("enclosing_agents", None)
    if binding.user:
        step["user"] = binding.user
    if binding.tags:
        step["tags"] = binding.apply_tags(step.get("tags") or ())
    return step


def _collect_names(steps: Iterable[IncomingStep]) -> set[cardinality.NameKey]:
    """Return the distinct agent, model and tool names of `steps`."""
    rows = (step.row for step in steps)
    combinations = {(row.agent, row.model, row.name if row.kind == "tool" else "") for row in rows}
    return {
        (kind, name)
        for combination in combinations
        for kind, name in zip(("agent", "model", "tool"), combination, strict=True)
        if name
    }
