"""Timeouts for processes that stop reporting: their holds expire, and their runs are abandoned."""

from collections import defaultdict
from collections.abc import Collection

import orjson
from django.db.models import F

from runtab.core.tags import decode_tags, format_tags
from tracker.accounts.project_lock import add_project_lock, lock_ledger, lock_traces
from tracker.budgets import approvals, counters, server_heartbeat
from tracker.budgets.models import Hold
from tracker.common.timestamps import now_us
from tracker.ledger.preprocessing import IncomingStep, parse_step, prepare_batch
from tracker.ledger.run_row import SDK_IDLE_TIMEOUT_US
from tracker.ledger.unit_of_work import UnitOfWork
from tracker.ledger.writer import apply_batch
from tracker.runs.models import SDK_SOURCE, Kind, Run, Status, Step
from tracker.usage.tags import register_tags

HOLD_BATCH_SIZE = 200
RUN_BATCH_SIZE = 500

_UNFINISHED_STATUSES = (Status.RUNNING, Status.ABANDONED)


def expire_holds_and_approvals() -> bool:
    """Run the `expire_holds` job, which covers both kinds of expiry. Return whether more work may remain."""
    approvals.expire_approvals()
    approvals.withdraw_stale_approvals()
    return expire_holds()


def expire_holds() -> bool:
    """Replace one batch of each project's expired holds with estimated steps. Return whether more may remain.

    If the real step arrives later, it replaces the estimate.
    """
    has_more = False
    for project_id in set(server_heartbeat.find_expired_holds().values_list("project_id", flat=True)):
        with lock_ledger(project_id) as project:
            # Query again under the lock, since a hold may have been renewed or settled meanwhile.
            holds = list(server_heartbeat.find_expired_holds().filter(project_id=project_id)[:HOLD_BATCH_SIZE])
            limited_tags = register_tags(
                project, {hold.tags for hold in holds}, counters.get_budget_index(project).tags
            )
            for hold in holds:
                hold.tags = limited_tags.get(hold.tags, hold.tags)
            apply_batch(project, prepare_batch(project, map(_build_abandoned_step, holds)))
        has_more |= len(holds) == HOLD_BATCH_SIZE
    return has_more


def abandon_idle_runs() -> bool:
    """End one batch of the runs whose idle timeout has passed. Return whether more may remain."""
    cutoff_us = now_us()
    expired_runs = Run.objects.filter(expires_us__gt=0, expires_us__lte=cutoff_us)
    rows = list(expired_runs.values_list("project_id", "id")[:RUN_BATCH_SIZE])
    run_ids_by_project_id = defaultdict(list)
    for project_id, run_id in rows:
        run_ids_by_project_id[project_id].append(run_id)

    for project_id, run_ids in run_ids_by_project_id.items():
        with lock_ledger(project_id) as project:
            unit_of_work = UnitOfWork(project)
            unit_of_work.load_runs(run_ids)
            undecided_ids = [run.id for run in unit_of_work.runs.values() if run.outcome == Status.OK]
            open_agents = Step.objects.filter(run_id__in=undecided_ids, kind=Kind.AGENT, status=Status.RUNNING)
            ids_with_open_agent = set(
                open_agents.filter(started_us__gte=F("run__resumed_us")).values_list("run_id", flat=True)
            )
            for run in unit_of_work.runs.values():
                if 0 < run.expires_us <= cutoff_us:  # a step or a heartbeat may have arrived before the lock was taken
                    run.time_out(has_open_agent=run.id in ids_with_open_agent)
            unit_of_work.save(project)
    return len(rows) == RUN_BATCH_SIZE


def renew_runs(project_id: int, trace_ids: Collection[str]) -> None:
    """Restart the idle timeout of the unfinished runs in a heartbeat. One that has timed out is running again."""
    rows = Run.objects.filter_by_trace_ids(project_id, *trace_ids).values_list("id", "status", "open_step_count")
    run_ids = [run_id for run_id, status, open_step_count in rows if open_step_count or status in _UNFINISHED_STATUSES]
    if not run_ids:
        return
    with lock_traces(project_id, trace_ids), add_project_lock(project_id) as project:
        unit_of_work = UnitOfWork(project)
        unit_of_work.load_runs(run_ids)
        for run in unit_of_work.runs.values():
            if run.open_step_count or run.status in _UNFINISHED_STATUSES:
                run.status = Status.RUNNING.value
                run.expires_us = max(run.expires_us, now_us() + SDK_IDLE_TIMEOUT_US)
        unit_of_work.save(project)


def _build_abandoned_step(hold: Hold) -> IncomingStep:
    payload = orjson.loads(hold.step_json)
    payload.update(
        status=Status.ABANDONED.value,
        tags=format_tags(decode_tags(hold.tags)),
        end_us=hold.expires_us - hold.ttl_us,  # the time of its last renewal
        error_type="HoldExpired",
        error_message="The process stopped renewing this call's hold, so the whole hold is charged as an estimate.",
    )
    return parse_step(payload, SDK_SOURCE, now_us())
