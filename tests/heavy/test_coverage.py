"""The rows of the coverage table that need this environment."""

import pytest

from tests.support.coverage.check import check_row, parametrize_rows, start_tracker
from tests.support.coverage.table import ROWS


@pytest.fixture(scope="module")
def shared_tracker(tmp_path_factory):
    """Runs in the environment at SERVER_VENV, because the server requires a newer openai than CrewAI allows."""
    with start_tracker(tmp_path_factory.mktemp("coverage")) as tracker:
        yield tracker


@parametrize_rows(row for row in ROWS if row.is_heavy)
def test_total_equals_the_bill_and_a_stop_budget_holds(row, mode, shared_tracker, monkeypatch):
    check_row(row, mode, shared_tracker, monkeypatch)
