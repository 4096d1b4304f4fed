"""The coverage table. tests/heavy/test_coverage.py runs the rows that need its environment."""

import pytest

from tests.runtab.conftest import internal_errors  # noqa: F401
from tests.support.coverage.check import check_row, parametrize_rows, start_tracker
from tests.support.coverage.table import ROWS, render_table
from tests.support.docs import ROOT


@pytest.fixture(scope="module")
def shared_tracker(tmp_path_factory):
    with start_tracker(tmp_path_factory.mktemp("coverage")) as tracker:
        yield tracker


@parametrize_rows(row for row in ROWS if not row.is_heavy)
def test_total_equals_the_bill_and_a_stop_budget_holds(row, mode, shared_tracker, monkeypatch):
    check_row(row, mode, shared_tracker, monkeypatch)


def test_docs_show_exactly_the_tested_rows():
    """`python -m tests.support.coverage.table` prints the expected table."""
    assert f"\n\n{render_table()}\n\n" in (ROOT / "docs/providers.md").read_text()
