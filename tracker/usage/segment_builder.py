"""The job that keeps a segment for each past day of a large project, and for each past hour of the current day."""

from collections.abc import Iterator

from tracker.accounts.models import Project
from tracker.accounts.project_lock import ProjectState, get_project_state, lock_project
from tracker.columnar.models import Column, Segment
from tracker.columnar.segments import MIN_AGE_US, Bounds, encode_columns, save_columns
from tracker.common.timestamps import DAY_US, MINUTE_US, get_period_bounds, get_period_start, now_us
from tracker.runs.models import Step
from tracker.runs.run_columns import build_run_tables
from tracker.runs.time_range import MAX_DAYS
from tracker.usage.step_columns import build_step_tables

MIN_PROJECT_STEP_COUNT = 50_000  # with fewer, every query is fast without segments
BUILD_DELAY_US = MINUTE_US  # for which a range must be unchanged, so that a backfill does not cause useless builds


def build_next_segment() -> bool:
    """Insert the segments that are missing, and build the latest one that is due. Return whether there was one."""
    projects = {project.id: get_project_state(project) for project in Project.objects.all()}
    for project in projects.values():
        _insert_missing_segments(project)
    due_segments = Segment.objects.filter(
        project__in=projects, is_built=False, created_us__lte=now_us() - BUILD_DELAY_US
    )
    segment = due_segments.order_by("-start_us").first()
    if segment:
        save_columns(segment, build_columns(projects[segment.project_id], segment))
    return segment is not None


def build_columns(project: ProjectState, segment: Segment) -> list[Column]:
    """Return the unsaved columns of `segment`. The same steps and runs always give the same columns."""
    bounds = (segment.start_us, segment.end_us)
    return encode_columns(segment, {**build_step_tables(project, *bounds), **build_run_tables(project.id, *bounds)})


def _insert_missing_segments(project: ProjectState) -> None:
    segments = Segment.objects.filter(project_id=project.id)
    stored_ranges = set(segments.values_list("start_us", "end_us"))
    times_us = Step.objects.filter(project_id=project.id).order_by("billed_us").values_list("billed_us", flat=True)
    if not (stored_ranges or times_us[MIN_PROJECT_STEP_COUNT:].exists()):
        return
    ranges = set(_iterate_ranges(project, times_us[0]))
    if ranges <= stored_ranges:
        return
    with lock_project(project.id):
        # An unbuilt segment is obsolete if it is an hour of a day that has ended, or a day of another time zone.
        for segment in segments.filter(is_built=False):
            if (segment.start_us, segment.end_us) not in ranges:
                segment.delete()
        new_segments = [
            Segment(project_id=project.id, start_us=start_us, end_us=end_us, created_us=now_us())
            for start_us, end_us in sorted(ranges - stored_ranges)
        ]
        Segment.objects.bulk_create(new_segments, ignore_conflicts=True)


def _iterate_ranges(project: ProjectState, first_step_us: int) -> Iterator[Bounds]:
    """Yield the bounds of each segment that the project should have."""
    cutoff_us = now_us() - MIN_AGE_US
    start_us = get_period_start("day", max(first_step_us, cutoff_us - MAX_DAYS * DAY_US), project.zone)
    for period in ("day", "hour"):
        while (end_us := get_period_bounds(period, start_us, project.zone)[1]) <= cutoff_us:
            yield start_us, end_us
            start_us = end_us
