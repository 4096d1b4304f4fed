"""Creates schedules, and sends their reports when they are due."""

from datetime import date

from tracker.accounts.project_lock import ProjectState, get_project_state, lock_project
from tracker.alerts import outbox
from tracker.alerts.models import Alert, Channel
from tracker.alerts.rules.context import build_dedup_key
from tracker.common.timestamps import HOUR_US, MINUTE_US, get_midnight_us, get_period_bounds, now_us, to_datetime
from tracker.db.transactions import read_snapshot
from tracker.statements import reports, services
from tracker.statements.models import Schedule, Statement

SCHEDULE_ACTOR = "the schedule"
# After the end of a period, so that calls in flight and spooled steps are included.
REPORT_DELAY_US = 6 * HOUR_US


def create_schedule(project: ProjectState, channel: Channel, kind: str, group_by: str) -> tuple[Schedule, bool]:
    """Create a schedule unless it exists, and return it and whether it is new. It first reports the next due period."""
    period_start = _get_period_start(Schedule(kind=kind).period, now_us() - REPORT_DELAY_US, project)
    with lock_project(project.id):
        return Schedule.objects.get_or_create(
            project_id=project.id,
            channel=channel,
            kind=kind,
            group_by=group_by,
            defaults={"next_period_start": period_start},
        )


def delete_schedule(schedule: Schedule) -> None:
    with lock_project(schedule.project_id):
        Schedule.objects.filter(id=schedule.id).delete()


def get_due_us(schedule: Schedule, project: ProjectState) -> int:
    return _get_period_end_us(schedule.period, schedule.next_period_start, project) + REPORT_DELAY_US


def send_statement(project: ProjectState, statement: Statement, channel: Channel) -> None:
    """Queue `statement` for `channel`. Requests within one minute of the clock send it once."""
    with read_snapshot():
        report = reports.build_statement_report(project, statement)
    report.dedup_key = build_dedup_key("statement", statement.id, channel.id)
    report.dedup_stage = str(now_us() // MINUTE_US)
    with lock_project(project.id) as locked_project:
        outbox.save_report(locked_project, report, channel.id)


def send_due_report() -> bool:
    """Run the `send_reports` job: queue the report that has been due for longest. Return whether there was one."""
    with read_snapshot():
        schedules = list(Schedule.objects.select_related("project"))
    due_times_us = {schedule: get_due_us(schedule, get_project_state(schedule.project)) for schedule in schedules}
    schedule = min(due_times_us, key=due_times_us.__getitem__, default=None)
    if schedule is None or due_times_us[schedule] > now_us():
        return False
    _send_report(schedule, get_project_state(schedule.project))
    return True


def _send_report(schedule: Schedule, project: ProjectState) -> None:
    """Queue the next report and advance the schedule in one transaction, unless another worker has done that.

    After an outage every missed statement is sent, but only the latest digest.
    """
    period_start = schedule.next_period_start
    if schedule.kind == Schedule.Kind.WEEKLY_DIGEST:
        week_start_us, _ = get_period_bounds("week", now_us() - REPORT_DELAY_US, project.zone)
        period_start = _get_period_start("week", week_start_us - 1, project)
    report = _build_report(schedule, period_start, project)
    report.dedup_key = build_dedup_key(schedule.kind, schedule.id)
    report.dedup_stage = str(period_start)
    next_start = to_datetime(_get_period_end_us(schedule.period, period_start, project), project.zone).date()
    with lock_project(project.id) as locked_project:
        unchanged = Schedule.objects.filter(id=schedule.id, next_period_start=schedule.next_period_start)
        if unchanged.update(next_period_start=next_start):
            outbox.save_report(locked_project, report, schedule.channel_id)


def _build_report(schedule: Schedule, period_start: date, project: ProjectState) -> Alert:
    if schedule.kind == Schedule.Kind.WEEKLY_DIGEST:
        with read_snapshot():
            return reports.build_digest_report(project, period_start, schedule.group_by)
    statement, _ = services.issue_statement(project, period_start, schedule.group_by, SCHEDULE_ACTOR)
    with read_snapshot():
        return reports.build_statement_report(project, statement)


def _get_period_start(period: str, at_us: int, project: ProjectState) -> date:
    return to_datetime(get_period_bounds(period, at_us, project.zone)[0], project.zone).date()


def _get_period_end_us(period: str, period_start: date, project: ProjectState) -> int:
    return get_period_bounds(period, get_midnight_us(period_start, project.zone), project.zone)[1]
