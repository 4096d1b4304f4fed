"""The background jobs and their intervals, for both Celery and the embedded worker.

A job finds its work in the database, so it is safe to run twice, or on two workers concurrently. Each call processes a
bounded batch, and returns True if more work remains. Functions are named by path because Celery beat reads this module
without loading Django.
"""

from typing import NamedTuple


class Job(NamedTuple):
    name: str  # stored in `JobHeartbeat`, and used as a Celery task name and a metric label
    function_path: str
    interval_s: float
    yields_to_ingest: bool = False  # it only makes reads faster, so it can wait for the end of a burst


JOBS = [
    Job("fold_rollups", "tracker.usage.rollups.merge_pending_deltas", 1, yields_to_ingest=True),
    Job("build_segments", "tracker.usage.segment_builder.build_next_segment", 10, yields_to_ingest=True),
    Job("review_alerts", "tracker.alerts.jobs.evaluate_changes", 0.25),
    Job("watch_trends", "tracker.alerts.jobs.evaluate_trends", 30),
    Job("resolve_alerts", "tracker.alerts.jobs.resolve_alerts", 2),
    Job("deliver_alerts", "tracker.alerts.jobs.dispatch_deliveries", 0.25),
    Job("expire_holds", "tracker.ledger.expiry.expire_holds_and_approvals", 2),
    Job("abandon_runs", "tracker.ledger.expiry.abandon_idle_runs", 10),
    Job("reprice", "tracker.ledger.reprice.advance_repricings", 1),
    Job("reconcile", "tracker.reconciliation.services.reconcile_next_account", 5),
    Job("send_reports", "tracker.statements.schedules.send_due_report", 10),
    Job("analyze_savings", "tracker.savings.jobs.analyze_next_days", 2),
    Job("index_content", "tracker.runs.search_index.builder.update_search_index", 2, yields_to_ingest=True),
    Job("checkpoint", "tracker.operations.db_maintenance.checkpoint_sqlite", 1),
    Job("vacuum", "tracker.operations.db_maintenance.vacuum_queue_tables", 5),
    Job("expire_content", "tracker.operations.retention.delete_expired_content", 5),
    Job("erase_end_users", "tracker.operations.erasure.services.advance_erasures", 5),
    Job("truncate_log", "tracker.operations.deleted_bytes.truncate_log_if_requested", 2),
    Job("purge_counters", "tracker.budgets.counter_staging.purge_unused_counters", 30),
    Job("purge_projects", "tracker.operations.project_deletion.purge_deleted_projects", 5),
]
