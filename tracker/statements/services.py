"""Drafts and issues statements, and compares an issued one with the current spend of its month."""

import re
from datetime import date

from django.db.models import QuerySet

from runtab.core.names import normalize_name
from tracker.accounts.project_lock import ProjectState, lock_project
from tracker.columnar.cache import ColumnCache
from tracker.common.timestamps import get_midnight_us, get_period_bounds, now_us
from tracker.db.transactions import read_snapshot
from tracker.runs.time_range import InvalidQueryError
from tracker.statements import lines
from tracker.statements.lines import Amounts, LineTable
from tracker.statements.models import Statement
from tracker.usage.frames import UsageFrame
from tracker.usage.groups import parse_group_by
from tracker.usage.queries import query_frame

_MONTH = re.compile(r"(2[0-9]{3})-(0?[1-9]|1[0-2])")


def parse_month(text: str) -> date:
    """Return the first day of a month that is written as `2026-12`. Raises InvalidQueryError."""
    if match := _MONTH.fullmatch(text.strip()):
        return date(int(match[1]), int(match[2]), 1)
    raise InvalidQueryError(f"`month` must have the form 2026-12, got {text[:50]!r}.")


def normalize_group_by(text: str) -> str:
    """Return `text` in the form that statements and schedules store. Raises InvalidQueryError."""
    if dimensions := parse_group_by(text):
        return ",".join(dimensions)
    raise InvalidQueryError("`group_by` must name a dimension, such as agent or tag:team.")


def list_statements(project_id: int) -> QuerySet[Statement]:
    """Return the issued statements, latest month first, with their lines deferred."""
    return Statement.objects.filter(project_id=project_id).defer("lines_json").order_by("-month", "id")


def find_statement(project_id: int, month: date, group_by: str) -> Statement | None:
    return list_statements(project_id).filter(month=month, group_by=group_by).first()


def build_draft(project: ProjectState, month: date, group_by: str) -> Statement:
    """Return an unsaved statement with no lines."""
    since_us, until_us = get_period_bounds("month", get_midnight_us(month, project.zone), project.zone)
    return Statement(
        project_id=project.id,
        month=month,
        group_by=group_by,
        time_zone=project.zone.key,
        since_us=since_us,
        until_us=until_us,
    )


def issue_statement(project: ProjectState, month: date, group_by: str, actor: str) -> tuple[Statement, bool]:
    """Issue the statement of an ended month, unless it exists. Return it, and whether it is new.

    Raises InvalidQueryError. The spend is read before the lock is taken, so that holds do not wait for it.
    """
    statement = build_draft(project, month, group_by)
    with read_snapshot():
        if stored := find_statement(project.id, month, group_by):
            return stored, False
        statement.issued_us = now_us()
        if statement.issued_us < statement.until_us:
            raise InvalidQueryError(f"{month:%B %Y} has not ended, so its statement can only be viewed as a draft.")
        amounts = lines.query_amounts(project, statement.since_us, statement.until_us, statement.dimensions)
    statement.issued_by = normalize_name(actor)
    statement.cost_nanos = lines.sum_amounts(amounts.values()).cost_nanos
    statement.lines_json = lines.encode_lines(amounts)
    with lock_project(project.id):
        if stored := find_statement(project.id, month, group_by):
            return stored, False
        statement.save()
    return statement, True


def query_lines(project: ProjectState, statement: Statement) -> LineTable:
    """Return each line as issued and as it is now. In a draft, the two are equal."""
    bounds_us = (statement.since_us, statement.until_us)
    current = query_frame(project, *bounds_us, statement.dimensions, Amounts._fields, zone=statement.zone)
    if not statement.id:
        return LineTable.from_draft(current, statement.zone)
    return LineTable.compare(load_issued_lines(project, statement, current.cache), current, statement.zone)


def load_issued_lines(project: ProjectState, statement: Statement, cache: ColumnCache) -> UsageFrame:
    """Return the stored lines, which are decoded unless `cache` has them. `statement` may have them deferred."""
    key = (project, statement.id)  # the policy version names one database, and an erasure changes it
    arrays = cache.results.get_result(key)
    if arrays is None:
        frame = lines.decode_frame(cache, statement.lines_json, statement.dimensions, statement.zone)
        arrays = [*frame.keys.values(), *frame.amounts.values()]
        cache.results.add_result(key, arrays)
    key_count = len(statement.dimensions)
    keys = dict(zip(statement.dimensions, arrays[:key_count], strict=True))
    return UsageFrame(cache, keys, dict(zip(Amounts._fields, arrays[key_count:], strict=True)))
