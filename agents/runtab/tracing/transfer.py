"""Transfers the current step, with its run's limits in code, to another process on the same machine."""

import pickle
from typing import NamedTuple

from runtab.client import get_client
from runtab.step_data import Scope
from runtab.tracing.step import Step


class _StepStub(NamedTuple):
    """What the descendants of a step read from it."""

    id: str
    kind: str
    name: str
    scope: Scope
    is_admitted: bool
    remote_parent_id: str | None


def share_limits(step: Step) -> None:
    """Make the limits in code around `step` common to this process and those that receive or inherit it."""
    if limits := step.scope.limits:
        with get_client().budgets.local_lock:
            limits.share()


def serialize_step(step: Step) -> bytes:
    """Pickle `step` and its ancestors, without their content. Keep `step` referenced while the receiver uses it."""
    share_limits(step)
    stubs = [
        _StepStub(
            id=member.id,
            kind=member.kind,
            name=member.name,
            scope=member.scope,
            is_admitted=member.is_admitted and not member.end_us,
            remote_parent_id=member.fields.get("parent_id"),
        )
        for member in (step, *step.iter_ancestors())
    ]
    return pickle.dumps(stubs)


def deserialize_step(data: bytes) -> Step | None:
    """Return a step that can be the parent of this process's steps. It is never exported from here."""
    parent = None
    for stub in reversed(pickle.loads(data)):
        step = Step(stub.kind, stub.name)
        step.id = stub.id
        step.parent = parent
        step.scope = stub.scope
        step.is_admitted = stub.is_admitted
        if stub.remote_parent_id:
            step.fields["parent_id"] = stub.remote_parent_id
        parent = step
    return parent
