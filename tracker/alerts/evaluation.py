"""Evaluates the ledger's changes: flags the runs that exceed a limit, and runs the change-triggered rules.

`evaluate_project` reads a snapshot and takes no lock. `commit_evaluation` then consumes the changes, and writes the
flags and alerts, in one short transaction.
"""

from dataclasses import dataclass, field

from tracker.accounts.models import Project
from tracker.accounts.project_lock import get_project_state, lock_project
from tracker.alerts import outbox
from tracker.alerts.models import Alert, EvaluationCursor, RuleSettings
from tracker.alerts.rules import run_rules
from tracker.alerts.rules.base import Trigger
from tracker.alerts.rules.context import MAX_ALERT_AGE_US, RuleContext, RunState
from tracker.alerts.rules.overrun import find_breaches
from tracker.alerts.rules.paused import FROM_UNREPORTED_APPROVALS_SQL
from tracker.budgets.counters import UNEVALUATED_PROJECT_IDS_SQL, list_unevaluated_counters, mark_counters_evaluated
from tracker.budgets.models import Counter
from tracker.common.timestamps import now_us
from tracker.db import bulk, sql
from tracker.db.transactions import read_snapshot
from tracker.runs.models import Run
from tracker.runs.services import delete_run_changes, get_run_changes, set_overrun_flags

CHANGE_BATCH_SIZE = 500
RUN_BATCH_SIZE = 1000
COUNTER_BATCH_SIZE = 1000


@dataclass
class EvaluationResult:
    """What one evaluation consumed, and what it has to write."""

    cursor: EvaluationCursor
    run_change_ids: list[int] = field(default_factory=list)
    counters: list[Counter] = field(default_factory=list)
    overrun_by_run_id: dict[int, bool] = field(default_factory=dict)  # only the flags that change
    alerts: list[Alert] = field(default_factory=list)
    has_more: bool = False  # a batch was full


def find_projects_to_evaluate() -> list[int]:
    """Return the ids of the projects that have unevaluated runs, counters or approvals."""
    rows = sql.run_query(
        "SELECT project_id FROM runs_runchange "
        f"UNION {UNEVALUATED_PROJECT_IDS_SQL} "
        f"UNION ALL SELECT project_id {FROM_UNREPORTED_APPROVALS_SQL}"
    )
    return sorted({project_id for (project_id,) in rows})


def evaluate_project(project_id: int) -> EvaluationResult:
    """Evaluate one batch of the project's changes, without writing."""
    with read_snapshot():
        project = get_project_state(Project.all_objects.get(id=project_id))
        current_us = now_us()
        stored_cursor = EvaluationCursor.objects.filter(project_id=project_id).first()
        result = EvaluationResult(cursor=stored_cursor or EvaluationCursor(project_id=project_id))
        runs = _load_changed_runs(project_id, result)
        result.counters = list_unevaluated_counters(project_id, COUNTER_BATCH_SIZE)
        result.has_more |= len(result.counters) == COUNTER_BATCH_SIZE

        breaches = find_breaches(project, runs)
        result.overrun_by_run_id = {run.id: run.id in breaches for run in runs if run.overrun != (run.id in breaches)}

        context = RuleContext(
            project=project,
            settings=RuleSettings.get_for_project(project_id),
            now_us=current_us,
            runs=sorted(run for run in runs if run.ended_us > current_us - MAX_ALERT_AGE_US),
            counters=result.counters,
        )
        result.alerts = outbox.filter_new_alerts(project_id, run_rules(Trigger.CHANGE, context))
    return result


def commit_evaluation(result: EvaluationResult) -> None:
    """Write `result`. If another worker has committed since it was computed, discard it: the changes stay pending."""
    if not (result.run_change_ids or result.counters or result.alerts):
        return
    cursor = result.cursor
    # The ledger holds the same lock while it updates runs and counters, so the two cannot deadlock.
    with lock_project(cursor.project_id) as project:
        stored_versions = sql.run_query(
            "SELECT version FROM alerts_evaluationcursor WHERE project_id = %s", [project.id]
        )
        if stored_versions and stored_versions != [(cursor.version,)]:
            return
        cursor.version += 1
        cursor.save()
        delete_run_changes(project, result.run_change_ids)
        set_overrun_flags(project, result.overrun_by_run_id)
        mark_counters_evaluated(project, result.counters)
        outbox.save_alerts(project, result.alerts)


def _load_changed_runs(project_id: int, result: EvaluationResult) -> list[RunState]:
    """Return the runs of the oldest batch of run changes, and add the ids of those changes to `result`."""
    changes = get_run_changes(project_id, CHANGE_BATCH_SIZE)
    run_ids: set[int] = set()
    for change in changes:
        result.run_change_ids.append(change.id)
        run_ids.update(change.run_ids)
        if len(run_ids) >= RUN_BATCH_SIZE:
            break
    result.has_more |= len(run_ids) >= RUN_BATCH_SIZE or len(changes) == CHANGE_BATCH_SIZE
    rows = bulk.select_by_keys(Run, RunState._fields, ("id",), [(run_id,) for run_id in run_ids])
    return [RunState._make(row) for row in rows]
