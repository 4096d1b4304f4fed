"""Runs one row of the coverage table against a real tracker, and judges it by the fake provider's own bill."""

from collections.abc import Callable
from contextlib import contextmanager
from decimal import Decimal
from itertools import count
from typing import NamedTuple

import pytest

import runtab
from runtab.testing import Provider, Reply
from tests.runtab.conftest import detach_tracker
from tests.support.services import wait_until
from tests.support.tracker import Tracker

LIMIT_USD = Decimal("0.05")
OUTPUT_TOKENS = 1000  # of each reply, so a request must allow that many
MAX_CALL_COUNT = 12  # costs more than LIMIT_USD with any model of the table
FINAL_ANSWER = "Final Answer: Paris"

_agent_numbers = count(1)


class Case(NamedTuple):
    """The arguments of a row's `spend`."""

    agent: str  # has a stop budget of LIMIT_USD
    mode: str
    provider: Provider
    tracker: Tracker

    @property
    def env(self):
        """The environment of a subprocess that calls `provider` and reports to `tracker`."""
        return self.tracker.agent_env | self.provider.env


class Row(NamedTuple):
    """One library or host.

    `spend(case)` calls a model as `case.agent`, at most MAX_CALL_COUNT times, and asserts that the caller received
    BudgetExceeded. It returns how many calls were rejected, or None if concurrency leaves that open.
    """

    name: str
    details: str
    modes: tuple[str, ...]
    spend: Callable[[Case], int | None]
    is_heavy: bool = False  # whether it needs the environment of tests/heavy


def parametrize_rows(rows):
    parameters = [pytest.param(row, mode, id=f"{row.name} {row.details} {mode}") for row in rows for mode in row.modes]
    return pytest.mark.parametrize(("row", "mode"), parameters)


@contextmanager
def start_tracker(directory, **options):
    """Start a tracker on which each agent has a stop budget."""
    with Tracker(directory, **options) as tracker:
        tracker.post("/budgets", {"agent": "*", "period": "total", "limit_usd": str(LIMIT_USD), "action": "stop"})
        yield tracker


def check_row(row, mode, tracker, monkeypatch):
    agent = f"agent-{next(_agent_numbers)}"
    with Provider(lambda request: Reply(FINAL_ANSWER, output_tokens=OUTPUT_TOKENS)) as provider:
        for name, value in provider.env.items():
            monkeypatch.setenv(name, value)
        runtab.init(tracker.url, tracker.key, spool_dir=tracker.directory / "spool")
        try:
            rejection_count = row.spend(Case(agent, mode, provider, tracker))
            assert runtab.flush(60) == 0
        finally:
            detach_tracker()

    def get_totals():
        return tracker.get("/usage", agent=agent)["totals"]

    assert LIMIT_USD / 2 < provider.bill_usd <= LIMIT_USD
    wait_until(lambda: get_totals()["model_calls"] >= len(provider.calls))
    totals = get_totals()
    assert Decimal(totals["cost_usd"]) == provider.bill_usd
    assert totals["model_calls"] == len(provider.calls)
    if rejection_count is not None:  # a retry or a fallback would be one more stopped step
        runs = [tracker.get(f"/runs/{run['id']}") for run in tracker.get("/runs", agent=agent)["results"]]
        statuses = [step["status"] for run in runs for step in run["steps"] if step["kind"] == "model"]
        assert statuses.count("stopped") == rejection_count
