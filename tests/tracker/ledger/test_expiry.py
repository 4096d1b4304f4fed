from datetime import timedelta

import pytest
import time_machine
from django.utils.timezone import now

from tests.support.api import Api
from tests.support.steps import as_running, make_agent_step, make_model_step
from tracker.accounts.models import Project
from tracker.ledger import expiry
from tracker.ledger.verify import find_mismatches
from tracker.runs.models import Run


@pytest.fixture
def advance_clock():
    """Return a function that advances the clock, runs the `abandon_runs` job, and verifies every total."""
    with time_machine.travel(now(), tick=False) as clock:

        def advance_clock(seconds):
            clock.shift(timedelta(seconds=seconds))
            while expiry.abandon_idle_runs():
                pass
            assert list(find_mismatches()) == []

        yield advance_clock


def get_statuses():
    return dict(Run.objects.values_list("name", "status"))


def test_idle_run_is_abandoned_until_its_root_step_ends(api, advance_clock):
    idle_root = make_agent_step("idle")
    api.send(as_running(idle_root), make_model_step(idle_root), make_agent_step("finished"))
    advance_clock(80)
    assert get_statuses() == {"idle": "running", "finished": "ok"}
    advance_clock(20)
    assert get_statuses() == {"idle": "abandoned", "finished": "ok"}
    assert api.get_totals()["cost_usd"] == "0.0035"
    api.send(idle_root)
    advance_clock(100)
    assert get_statuses() == {"idle": "ok", "finished": "ok"}


def test_heartbeat_renews_only_running_and_abandoned_runs(api, advance_clock):
    idle_root = make_agent_step("idle")
    finished_root = make_agent_step("finished")
    api.send(as_running(idle_root), finished_root)
    heartbeat = {"trace_ids": [idle_root["trace_id"], finished_root["trace_id"], "f" * 32]}
    advance_clock(80)
    api.post("/heartbeat", heartbeat)
    advance_clock(80)
    assert get_statuses() == {"idle": "running", "finished": "ok"}
    advance_clock(20)
    assert get_statuses() == {"idle": "abandoned", "finished": "ok"}
    api.post("/heartbeat", heartbeat)
    advance_clock(80)
    assert get_statuses() == {"idle": "running", "finished": "ok"}


def test_heartbeat_from_another_project_renews_nothing(api, advance_clock):
    root = make_agent_step("idle")
    api.send(as_running(root))
    advance_clock(80)
    Api(Project.objects.create(name="other")).post("/heartbeat", {"trace_ids": [root["trace_id"]]})
    advance_clock(20)
    assert get_statuses() == {"idle": "abandoned"}


def test_backlog_of_idle_runs_is_abandoned_in_batches(api, advance_clock, monkeypatch):
    monkeypatch.setattr(expiry, "RUN_BATCH_SIZE", 2)
    api.send(*(as_running(make_agent_step(name)) for name in "abcde"))
    advance_clock(100)
    assert get_statuses() == dict.fromkeys("abcde", "abandoned")
