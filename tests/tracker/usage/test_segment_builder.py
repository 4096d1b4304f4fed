"""When segments are built and deleted."""

from datetime import UTC, datetime

import pytest

from tests.support.database_dump import find_in_tables
from tests.support.steps import as_running, make_agent_step, make_step_with_cost
from tracker.accounts.project_lock import get_project_state
from tracker.columnar import cache
from tracker.columnar.models import Column, Segment
from tracker.columnar.segments import save_columns
from tracker.common.timestamps import DAY_US, HOUR_US, MINUTE_US, to_us
from tracker.ledger.verify import find_mismatches
from tracker.operations.project_settings import set_time_zone
from tracker.usage import segment_builder

DAY_START_US = to_us(datetime(2025, 2, 1, tzinfo=UTC))


@pytest.fixture
def run_job_at(monkeypatch):
    """Return a function that runs the job at some minutes after `DAY_START_US`, and lists the built segments' hours."""
    monkeypatch.setattr(segment_builder, "MIN_PROJECT_STEP_COUNT", 1)

    def run_job(*times_minutes):
        for minutes in times_minutes:
            monkeypatch.setattr(segment_builder, "now_us", lambda minutes=minutes: DAY_START_US + minutes * MINUTE_US)
            while segment_builder.build_next_segment():
                pass
        ranges = Segment.objects.filter(is_built=True).order_by("start_us").values_list("start_us", "end_us")
        return [tuple((time_us - DAY_START_US) / HOUR_US for time_us in bounds) for bounds in ranges]

    return run_job


def send_call(api, cost_usd, hours, user="acme"):
    api.send(make_step_with_cost(cost_usd, user=user, start_us=DAY_START_US + hours * HOUR_US))


def test_segments_cover_past_days_and_hours_of_a_large_project_once_they_are_unchanged(api, project, run_job_at):
    send_call(api, 1, hours=-1)
    assert run_job_at(150, 151) == []
    send_call(api, 2, hours=1)
    assert run_job_at(151) == []
    assert run_job_at(152) == [(-24, 0), (0, 1), (1, 2)]
    assert run_job_at(200, 210, 1470, 1471) == [(-24, 0), (0, 24)]

    send_call(api, 4, hours=-24)
    assert run_job_at(1471) == [(0, 24)]
    assert api.get_groups("user") == {"acme": "7"}
    set_time_zone(project.id, "Asia/Kathmandu")
    assert run_job_at(1130, 1131) == [(-29.75, -5.75), (-5.75, 18.25)]
    assert api.get_groups("day,user") == {"2025-01-31,acme": "4", "2025-02-01,acme": "3"}
    assert Column.objects.values("segment").distinct().count() == 2


def test_segment_is_not_saved_if_its_steps_change_while_it_is_built(api, project):
    send_call(api, 1, hours=0)
    segment = Segment.objects.create(
        project=project, start_us=DAY_START_US, end_us=DAY_START_US + HOUR_US, created_us=0
    )
    columns = segment_builder.build_columns(get_project_state(project), segment)
    send_call(api, 2, hours=0)
    save_columns(segment, columns)
    assert (Segment.objects.count(), api.get_groups("user")) == (0, {"acme": "3"})


def test_step_of_a_later_day_invalidates_the_segment_of_its_run(api, run_job_at):
    root = make_agent_step(start_us=DAY_START_US - HOUR_US)
    api.send(root, make_step_with_cost(1, root, start_us=root["start_us"]))
    assert run_job_at(30, 31) == [(-24, 0)]
    api.send(make_step_with_cost(2, root, model="o3", start_us=DAY_START_US + DAY_US))
    assert [run["cost_usd"] for run in api.get("/runs", model="o3")["results"]] == ["3"]


def test_step_without_usage_invalidates_its_segment(api, run_job_at):
    root = make_agent_step(start_us=DAY_START_US - HOUR_US)
    api.send(root, make_step_with_cost(1, root))
    send_call(api, 2, hours=0)
    run_job_at(90, 91)
    api.send(make_agent_step("helper", root, user="zoe@example.com", start_us=DAY_START_US))
    assert list(find_mismatches()) == []
    assert run_job_at(92, 93) == [(-24, 0), (0, 1)]
    api.post("/erasures", {"user": "zoe@example.com"})
    assert find_in_tables("zoe@example.com") == set()


def test_heartbeat_or_repeated_batch_invalidates_no_segment(api, run_job_at):
    root = make_agent_step(start_us=DAY_START_US - HOUR_US)
    steps = [as_running(root), make_step_with_cost(1, root)]
    api.send(*steps)
    run_job_at(30, 31)
    api.post("/heartbeat", {"trace_ids": [root["trace_id"]]})
    api.send(*steps)
    assert run_job_at() == [(-24, 0)]
    api.send(root)
    assert run_job_at() == []


def test_results_are_the_same_after_a_full_cache_is_replaced_and_verify_finds_a_wrong_column(
    api, run_job_at, monkeypatch
):
    send_call(api, 1, hours=-1)
    send_call(api, 2, hours=-1, user="globex")
    run_job_at(30, 31)
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 0)
    assert api.get_groups("user") == {"globex": "2", "acme": "1"}
    assert list(find_mismatches()) == []
    Column.objects.filter(table="model", name="cost_nanos").delete()
    assert api.get_groups("user") == {"acme": "0", "globex": "0"}
    [mismatch] = find_mismatches()
    assert "the column cost_nanos of the table model" in mismatch
