"""The write path: every step enters the database through this module.

1. `preprocessing` normalizes, prices and compresses the steps, before any lock is taken.
2. Under the locks of their traces, `_stage_batch` adds the steps to a `UnitOfWork`. It then derives the fields that
   depend on the other steps of a trace, such as the agent, the user and the tags.
3. Under the project lock too, `_finish_batch` finds duplicates in other traces. `UnitOfWork.save` then writes the
   changed rows, and adds the deltas to run totals, budget counters and rollups.

On PostgreSQL, batches of different traces wait for each other only in the last part.
The result does not depend on the order of the steps, on how they are batched, on concurrency, or on retries.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import batched
from typing import NamedTuple

from runtab.core.tags import merge_tags
from tracker.accounts.project_lock import LockedProject, ProjectState, lock_ledger, lock_traces, queue_project_lock
from tracker.budgets import controls, counters, holds, shared_limits
from tracker.common.timestamps import now_us
from tracker.db import bulk
from tracker.db.group_commit import GroupCommit
from tracker.db.key_locks import WriteConflict, has_concurrent_writers
from tracker.db.short_transactions import should_keep_transactions_short
from tracker.ledger.aggregate_spans import mark_aggregate_spans
from tracker.ledger.attempts import begin_attempts
from tracker.ledger.attribution import attribute_steps
from tracker.ledger.deduplication import deduplicate_calls
from tracker.ledger.jobs import link_job_steps
from tracker.ledger.model_inheritance import inherit_model_names
from tracker.ledger.preprocessing import Batch, IncomingStep, prepare_batch
from tracker.ledger.run_row import RunRow
from tracker.ledger.step_row import ORIGIN_INHERITED, StepRow
from tracker.ledger.tool_deduplication import deduplicate_tool_calls
from tracker.ledger.unit_of_work import UnitOfWork
from tracker.runs.enclosing_agents import merge_agents
from tracker.runs.models import SDK_SOURCE, Content
from tracker.runs.search_index.queue import enqueue_runs
from tracker.usage.tags import register_tags

MAX_STEPS_PER_TRANSACTION = 512  # the default batch size of OpenTelemetry's exporters
MAX_STEPS_PER_SHORT_TRANSACTION = 64
MAX_SMALL_BATCH_STEPS = 16  # up to this many, a transaction's fixed cost exceeds that of its steps
MAX_GROUP_SIZE = MAX_STEPS_PER_TRANSACTION // MAX_SMALL_BATCH_STEPS  # in batches
MAX_GROUP_DELAY_S = 0.01


class _StagedBatch(NamedTuple):
    """What is left to do for a batch under the project lock."""

    unit_of_work: UnitOfWork
    new_steps: list[StepRow]
    resumed_runs: list[RunRow]
    settled_holds: dict[holds.StoredHold, StepRow]


def record_steps(project: ProjectState, steps: Iterable[IncomingStep]) -> None:
    """Store validated steps and update every total. Recording a step again has no effect.

    Concurrent small batches share a transaction. A large batch takes several, so that others can write in between.
    """
    steps = list(steps)
    link_job_steps(project, steps)
    budget_tags = counters.get_budget_index(project).tags
    if limited_tags := register_tags(project, {step.row.tags for step in steps}, budget_tags):
        for step in steps:
            step.row.tags = limited_tags.get(step.row.tags, step.row.tags)
    transaction_size = MAX_STEPS_PER_TRANSACTION
    if len(steps) > MAX_STEPS_PER_SHORT_TRANSACTION and should_keep_transactions_short():
        transaction_size = MAX_STEPS_PER_SHORT_TRANSACTION
    if len(steps) > transaction_size:  # loop detection needs each run's steps in order
        steps.sort(key=lambda step: (step.payload["trace_id"], step.row.started_us))
    elif 0 < len(steps) <= MAX_SMALL_BATCH_STEPS:
        _commit_groups.run(project, steps)
        return
    for transaction_steps in batched(steps, transaction_size, strict=False):
        project = _commit_batch(prepare_batch(project, transaction_steps))


def apply_batch(project: LockedProject, batch: Batch) -> None:
    """Write a prepared batch under the ledger lock."""
    if batch.project != project:  # the policy, and so perhaps a price, changed after the batch was priced
        batch.discard_prices()
    _finish_batch(project, _stage_batch(project, batch))


def _commit_group(project: ProjectState, batches: list[list[IncomingStep]]) -> Sequence[None]:
    _commit_batch(prepare_batch(project, [step.copy() for steps in batches for step in steps]))
    return [None] * len(batches)


_commit_groups = GroupCommit(_commit_group, MAX_GROUP_SIZE, MAX_GROUP_DELAY_S)


def _commit_batch(batch: Batch) -> ProjectState:
    """Write `batch` concurrently with others or, after a conflict, alone. Return the project's current state."""
    if has_concurrent_writers():
        with suppress(WriteConflict):
            _commit_concurrently(batch.copy())
            return batch.project
    with lock_ledger(batch.project.id) as project:
        apply_batch(project, batch)
    return ProjectState(*project)


def _commit_concurrently(batch: Batch) -> None:
    """Write `batch`, and take the project lock as late as possible.

    Raise `WriteConflict` if the policy has changed, or if a duplicate is in a trace that another batch has locked.
    """
    with lock_traces(batch.project.id, batch.steps_by_trace_id):
        staged = _stage_batch(batch.project, batch)
        if len(staged.new_steps) > MAX_SMALL_BATCH_STEPS:
            staged.unit_of_work.flush_steps()
        with queue_project_lock(batch.project) as project:
            _finish_batch(project, staged)


def _stage_batch(project: ProjectState, batch: Batch) -> _StagedBatch:
    """Do the work that involves only the batch's own traces."""
    unit_of_work = UnitOfWork(project)
    settled_holds = _settle_holds(project, batch)
    runs = unit_of_work.get_or_create_runs(batch.steps_by_trace_id)
    resumed_runs = [run for trace_id, run in runs.items() if begin_attempts(run, batch.steps_by_trace_id[trace_id])]
    new_steps = _upsert_steps(unit_of_work, runs, batch)
    attribute_steps(unit_of_work, new_steps)
    inherit_model_names(unit_of_work, new_steps)
    mark_aggregate_spans(unit_of_work, new_steps)
    _insert_content(project, batch, new_steps)
    return _StagedBatch(unit_of_work, new_steps, resumed_runs, settled_holds)


def _finish_batch(project: LockedProject, staged: _StagedBatch) -> None:
    """Do the work that involves the whole project."""
    for run in staged.resumed_runs:
        controls.lift_stop(project, run.trace_id, run.resumed_us)
    deduplicate_calls(project, staged.unit_of_work)
    deduplicate_tool_calls(staged.unit_of_work, staged.new_steps)
    staged.unit_of_work.save(project)
    holds.delete_holds(project, staged.settled_holds)
    shared_limits.add_spend(
        project, ((hold.trace_id, hold.limit_ids, row.totals) for hold, row in staged.settled_holds.items())
    )


def _settle_holds(project: ProjectState, batch: Batch) -> dict[holds.StoredHold, StepRow]:
    """Bill each of the batch's ended calls where and when it was held. Return the call of each such hold."""
    ended_calls = {
        (trace_id, step.row.span_id): step.row
        for trace_id, steps in batch.steps_by_trace_id.items()
        for step in steps
        if step.row.source == SDK_SOURCE and _is_ended_call(step.row)
    }
    calls_by_hold = {
        hold: ended_calls[hold.trace_id, hold.span_id] for hold in holds.find_holds(project.id, ended_calls)
    }
    for hold, row in calls_by_hold.items():
        row.billed_us = hold.billed_us
        row.enclosing_agents = merge_agents(row.enclosing_agents, hold.enclosing_agents, "", row.agent)
        if hold.tags != row.tags and counters.get_budget_index(project).tag_keys:
            row.tags = merge_tags(hold.tags, row.tags)  # a joined run's hold has the tags of its stored ancestors
        if hold.user and not row.user:  # and their end user
            row.user = hold.user
            row.user_origin = ORIGIN_INHERITED
    return calls_by_hold


def _is_ended_call(step: StepRow) -> bool:
    return step.status != "running" and (step.kind == "model" or bool(step.call_json))


def _upsert_steps(unit_of_work: UnitOfWork, runs: dict[str, RunRow], batch: Batch) -> list[StepRow]:
    """Add each step to its run. Return the steps that are new, or that replace an earlier state of themselves."""
    unit_of_work.prefetch_steps(
        (runs[trace_id].id, step.row) for trace_id, steps in batch.steps_by_trace_id.items() for step in steps
    )
    received_us = now_us()
    new_steps: list[StepRow] = []
    for trace_id, steps in batch.steps_by_trace_id.items():
        run = runs[trace_id]
        accepted = [step for step in steps if unit_of_work.upsert_step(run, step.row)]
        if accepted:
            run.apply_steps(accepted, received_us)
            new_steps += [step.row for step in accepted]
    return new_steps


def _insert_content(project: ProjectState, batch: Batch, new_steps: list[StepRow]) -> None:
    """Insert the content chunks that at least one of `new_steps` refers to, and queue their text for indexing."""
    run_id_by_key = {step.content_key: step.run_id for step in new_steps if step.content_key}
    rows = []
    for key, run_id in run_id_by_key.items():
        ended_us, data = batch.chunks_by_key[key]
        rows.append((project.id, run_id, key, ended_us, len(data), data))
    bulk.insert_rows(Content, ("project_id", "run_id", "key", "ended_us", "size", "data"), rows)
    if steps_with_text := [step for step in new_steps if step.content_key or step.error_type or step.error_message]:
        chunk_ends_us = [batch.chunks_by_key[key].ended_us for key in run_id_by_key]
        enqueue_runs(
            project.id,
            run_ids={step.run_id for step in steps_with_text},
            since_us=min(chunk_ends_us + [step.ended_us for step in steps_with_text]),
            content_size=sum(len(batch.chunks_by_key[key].data) for key in run_id_by_key),
        )
