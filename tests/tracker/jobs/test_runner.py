from unittest.mock import Mock

import pytest

from tests.support.steps import make_model_step
from tracker.jobs import runner
from tracker.operations.job_schedule import JOBS
from tracker.usage import rollups
from tracker.usage.models import UsageDelta


@pytest.fixture(autouse=True)
def reset_backlogs(monkeypatch):
    monkeypatch.setattr(runner, "_backlog_since_s", {})


@pytest.mark.parametrize(
    ("pending_call_count", "arriving_call_count", "is_deferred"),
    [(1, 5, False), (5, 5, True), (5, 1, False), (20, 5, False)],
)
def test_merge_is_deferred_only_while_ingest_is_busy_and_the_backlog_is_small(
    api, monkeypatch, pending_call_count, arriving_call_count, is_deferred
):
    def send_calls(count):
        api.send(*(make_model_step(user=f"user-{index}") for index in range(count)))

    monkeypatch.setattr(rollups, "BUSY_DELTA_COUNT", 5)
    monkeypatch.setattr(rollups, "MAX_DEFERRED_DELTAS", 20)
    monkeypatch.setattr(rollups, "time", Mock(sleep=lambda _: send_calls(arriving_call_count)))
    monkeypatch.setattr(runner, "close_old_connections", Mock())  # it would end the test's transaction
    send_calls(pending_call_count)
    runner.run_job(next(job for job in JOBS if job.name == "fold_rollups"))
    assert UsageDelta.objects.exists() == is_deferred


@pytest.mark.parametrize("job", [job for job in JOBS if job.yields_to_ingest], ids=lambda job: job.name)
def test_job_catches_up_during_a_burst_that_does_not_end(db, monkeypatch, job):
    def run_at(time_s):
        monkeypatch.setattr(runner, "time", Mock(monotonic=lambda: time_s))
        runner.run_job(job)
        return process_batch.call_count

    process_batch = Mock(side_effect=[True, True, False])
    monkeypatch.setattr(job.function_path, process_batch)
    monkeypatch.setattr(runner, "is_ingest_bursting", lambda: True)
    monkeypatch.setattr(runner, "close_old_connections", Mock())
    assert [run_at(time_s) for time_s in (0, 59, 60, 61)] == [0, 0, 3, 3]
