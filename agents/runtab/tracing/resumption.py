"""Begins an attempt of a run that has a checkpoint, as a continuation of the earlier attempts."""

import time
from collections.abc import Callable
from functools import partial

from runtab.checkpoints.checkpoint import Checkpoint, get_active_checkpoint
from runtab.client import IDLE_TIMEOUT_S, get_client
from runtab.core.budget import HoldAmount
from runtab.core.money import NANOS_PER_USD, to_usd
from runtab.core.names import REPLAY_STEP_PREFIX, normalize_name
from runtab.internal_errors import suppress_internal_errors
from runtab.tracing.step import Step, get_parent_step

STOP_REMOVAL_TIMEOUT_S = 5
STOP_POLL_INTERVAL_S = 0.05


def begin_attempt(name: str, agent: str, user: str | None, create_step: Callable[[str], Step]) -> Step:
    """Open the checkpoint `name`, and begin the step that `create_step` returns for the earlier attempts' trace id.

    Inside a run that has a checkpoint, `name` is ignored. That one keeps a sub-agent's calls even after it succeeds.
    """
    parent = get_parent_step()
    if get_active_checkpoint(parent):
        step = create_step("")
        step.begin()
        return step
    checkpoint = Checkpoint(name, agent, user or (parent.scope.user if parent else None))
    if not get_client().is_initialized:
        checkpoint.warn_once("init", "keeps no model calls, because runtab.init() has not been called")
    get_client().enable_integration("asyncio")
    step = create_step(checkpoint.trace_id)
    step.scope.checkpoint = checkpoint
    step.fields["checkpoint"] = {"name": normalize_name(name), "attempt": checkpoint.attempt_number}
    try:
        checkpoint.begin_attempt(step, partial(_report_replays, step, name))
        step.begin()
        if checkpoint.attempt_number > 1:
            with suppress_internal_errors:
                checkpoint.spend.charge_limits(checkpoint.own_limits)
                _wait_for_stop_removal(step)
    except BaseException as error:  # an interrupt or a time limit, after which the lock must not stay held
        step.end(error)
        raise
    return step


def _wait_for_stop_removal(step: Step) -> None:
    """If the run was stopped from the dashboard, wait until the tracker has received `step`, which lifts that stop."""
    client = get_client()
    poller = client.budgets.policy_poller
    error = poller.get_fresh_policy().find_stop_error(step.scope)
    if error and error.reason != "suspended" and "parent_id" not in step.fields and step.parent is None:
        client.flush(idle_timeout_s=IDLE_TIMEOUT_S)
        deadline = time.monotonic() + STOP_REMOVAL_TIMEOUT_S
        while client.budgets.is_stopped(step.scope) and time.monotonic() < deadline:
            time.sleep(STOP_POLL_INTERVAL_S)


def _report_replays(run_step: Step, name: str, *, start_us: int, call_count: int, saved: HoldAmount) -> None:
    """Record one free step for a series of replayed calls, which marks where the run went on live."""
    calls = "1 call" if call_count == 1 else f"{call_count:,} calls"
    step = Step("other", f"{REPLAY_STEP_PREFIX}{saved.cost_nanos / NANOS_PER_USD:,.4f} by replaying {calls}")
    step.parent = run_step
    step.scope = run_step.scope
    step.start_us = start_us
    step.fields["checkpoint"] = {
        "name": normalize_name(name),
        "replayed_calls": call_count,
        "saved_usd": to_usd(saved.cost_nanos),
    }
    step.end()
