"""Keeps each conversation's totals equal to the sum of its visible runs."""

from msgspec import Struct

from tracker.accounts.project_lock import LockedProject
from tracker.db import bulk
from tracker.ledger.row_mapper import RowMapper
from tracker.ledger.run_row import RunRow
from tracker.runs.models import Conversation
from tracker.runs.totals import ZERO_TOTALS, Totals, sum_totals


class _ConversationRow(Struct):
    """A conversation. `runs.Conversation` documents the fields."""

    project_id: int
    name: str
    id: int = 0  # 0 until it is stored
    agent: str = ""
    user: str = ""
    active_us: int = 0
    run_count: int = 0
    totals: Totals = ZERO_TOTALS

    def add_run(self, run: RunRow, sign: int) -> None:
        self.run_count += sign
        self.totals = sum_totals([self.totals, run.totals if sign > 0 else -run.totals])
        ended_us = run.started_us + run.duration_us
        if sign > 0 and ended_us >= self.active_us:
            self.active_us = ended_us
            self.agent = run.agent
            self.user = run.user


_MAPPER = RowMapper(_ConversationRow, Conversation)


def update_conversations(project: LockedProject, signed_runs: list[tuple[RunRow, int]]) -> None:
    """Add each run with sign 1 to its conversation, and subtract each with sign -1. Delete an empty conversation."""
    keys = {(run.conversation, project.id) for run, _ in signed_runs}
    rows = {name: _ConversationRow(project_id, name) for name, project_id in keys}
    stored_values_by_id = {}
    for values in bulk.select_by_keys(Conversation, _MAPPER.columns_with_id, ("name", "project_id"), keys):
        row = _MAPPER.from_values(values)
        rows[row.name] = row
        stored_values_by_id[row.id] = values
    for run, sign in signed_runs:
        rows[run.conversation].add_run(run, sign)

    new_rows = [row for row in rows.values() if not row.id]
    stored_rows = [row for row in rows.values() if row.id]
    updates = [(stored_values_by_id[row.id], (*_MAPPER.to_values(row), row.id)) for row in stored_rows if row.run_count]
    bulk.insert_rows(Conversation, _MAPPER.columns, [_MAPPER.to_values(row) for row in new_rows])
    bulk.update_changed_columns(Conversation, _MAPPER.columns, updates)
    bulk.delete_rows(Conversation, [row.id for row in stored_rows if not row.run_count])
