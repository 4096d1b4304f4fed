"""Joins the results of a provider's job, such as a batch, to the step that started it.

A step starts a job if its call has a `job_id`. A result names the job in `result_of`, and may come from any process.
The results are moved below the starting step, so they inherit its agent, user and tags, and its estimate stops
counting as that of an aggregate span does.
"""

from runtab.core.names import normalize_name
from tracker.accounts.project_lock import ProjectState, lock_project
from tracker.ledger.models import ProviderJob
from tracker.ledger.preprocessing import IncomingStep
from tracker.ledger.step_row import ORIGIN_NONE


def link_job_steps(project: ProjectState, steps: list[IncomingStep]) -> None:
    """Register the jobs that `steps` start, and move those that are results, in place.

    The first step that names a job fixes its trace, so a result that is sent again has the same ids.
    """
    job_steps = [step for step in steps if "result_of" in step.payload or "job_id" in (step.payload.get("call") or ())]
    if not job_steps:
        return
    jobs: dict[str, ProviderJob] = {}

    def get_or_create_job(key: str, step: IncomingStep, span_id: str) -> ProviderJob:
        key = normalize_name(key)
        if key not in jobs:
            defaults = {"trace_id": step.payload["trace_id"], "span_id": span_id, "started_us": step.row.billed_us}
            jobs[key], _ = ProviderJob.objects.get_or_create(project_id=project.id, key=key, defaults=defaults)
        return jobs[key]

    with lock_project(project.id):
        for step in job_steps:
            if result_of := step.payload.get("result_of"):
                _move_result(step, get_or_create_job(result_of, step, ""))
            if job_id := step.row.call.get("job_id"):
                job = get_or_create_job(job_id, step, step.row.span_id)
                if job.span_id != step.row.span_id:  # the results arrived first, or the provider repeated a response
                    step.row.has_descendant_usage = 1


def _move_result(step: IncomingStep, job: ProviderJob) -> None:
    """Move `step` to the trace of `job`. If the job's starting step is known, also bill it as that step was."""
    step.payload["trace_id"] = job.trace_id
    if not job.span_id:
        return
    row = step.row
    row.parent_id = row.parent_id or job.span_id
    row.agent_origin = ORIGIN_NONE
    row.user = ""
    row.tags = ""
    row.user_origin = ORIGIN_NONE
    row.started_us = job.started_us
    row.ended_us = job.started_us
    row.billed_us = job.started_us
