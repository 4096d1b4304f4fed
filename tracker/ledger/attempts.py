"""A run that is resumed from a checkpoint has a root step for each attempt. The latest one decides its status."""

from tracker.ledger.preprocessing import IncomingStep
from tracker.ledger.run_row import RunRow
from tracker.runs.models import Step


def begin_attempts(run: RunRow, steps: list[IncomingStep]) -> bool:
    """Reopen `run` and return True if `steps` have the root of a later attempt. Call it before they are added to it."""
    attempt_count = run.attempt_count
    for step in steps:
        report = step.payload.get("checkpoint")
        if report and report.get("attempt", 1) > run.attempt_count and not step.row.parent_id:
            # Some of the attempt's steps may have arrived before its root.
            stored_steps = Step.objects.filter(run_id=run.id, started_us__gte=step.row.started_us)
            run.begin_attempt(
                report["attempt"], step.row.started_us, list(stored_steps.values_list("status", flat=True))
            )
    return run.attempt_count > attempt_count
