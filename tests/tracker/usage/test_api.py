import random
from collections import Counter
from datetime import UTC, datetime

import pytest

from tests.support.steps import make_agent_step, make_model_step, make_tool_step
from tracker.common.timestamps import DAY_US, SLOT_US, to_datetime, to_us
from tracker.ledger.verify import find_mismatches
from tracker.usage import rollups
from tracker.usage.models import Rollup
from tracker.usage.rollups import merge_pending_deltas

pytestmark = pytest.mark.slow


def test_usage_is_grouped_by_agent_model_tool_and_user(api):
    root = make_agent_step("a", user="acme")
    other = make_agent_step("b")
    api.send(
        root,
        other,
        make_model_step(root),
        make_model_step(other, model="made-up"),
        make_tool_step(root, status="error"),
    )
    assert api.get_totals() == {
        **dict.fromkeys(["cache_read_tokens", "cache_write_tokens", "estimated_calls", "unenforced_calls"], 0),
        **dict.fromkeys(["tool_calls", "tool_failures", "unpriced_calls"], 1),
        **dict.fromkeys(["cache_saved_usd", "tool_definitions_usd"], "0"),
        "model_calls": 2,
        "input_tokens": 2000,
        "output_tokens": 200,
        "cost_usd": "0.0035",
    }
    assert api.get_groups("agent") == {"a": "0.0035", "b": "0"}
    assert api.get_groups("model", "unpriced_calls") == {"gpt-4o": 0, "made-up": 1}
    assert api.get_groups("tool", "tool_failures") == {"search": 1}
    assert api.get_groups("user", "model_calls") == {"acme": 1, "": 1}


@pytest.mark.parametrize("zone", ["UTC", "Asia/Kathmandu", "America/New_York"])
def test_usage_is_exact_for_any_range_with_merged_and_pending_deltas(api, project, zone):
    project.time_zone = zone
    project.save()
    rng = random.Random(zone)
    first_us = to_us(datetime(2025, 3, 6, tzinfo=UTC))  # three days before a daylight saving transition
    offset_ranges = [(0, 6 * DAY_US), (-70 * DAY_US, 70 * DAY_US)]
    timestamps_us = [first_us + rng.randrange(*rng.choice(offset_ranges)) for _ in range(300)]
    api.send(*(make_model_step(start_us=time_us) for time_us in timestamps_us[:200]))
    merge_pending_deltas()
    api.send(*(make_model_step(start_us=time_us) for time_us in timestamps_us[200:]))
    for _ in range(40):
        since_us = rng.choice([rng.choice(timestamps_us), rng.choice(timestamps_us) // SLOT_US * SLOT_US])
        until_us = since_us + rng.choice([1, SLOT_US, DAY_US, rng.randrange(5 * DAY_US), rng.randrange(200 * DAY_US)])
        expected_calls_by_day = Counter(
            str(to_datetime(time_us, project.zone).date())
            for time_us in timestamps_us
            if since_us <= time_us < until_us
        )
        bounds = {"since": to_datetime(since_us).isoformat(), "until": to_datetime(until_us).isoformat()}
        assert api.get_groups("day", "model_calls", **bounds) == expected_calls_by_day
        assert api.get_totals(**bounds)["model_calls"] == expected_calls_by_day.total()
    assert list(find_mismatches()) == []


@pytest.mark.parametrize("grain", ["slot", "day", "month"])
def test_verify_reports_corrupted_rollup(api, grain):
    api.send(make_model_step())
    merge_pending_deltas()
    Rollup.objects.filter(grain=Rollup.Grain[grain.upper()], dimension="model").update(cost_nanos=1)
    assert any(f"{grain} rollup" in line and "cost_nanos is 1," in line for line in find_mismatches())


def test_date_parameter_means_midnight_in_project_time_zone(api, project):
    project.time_zone = "Asia/Tokyo"
    project.save()
    api.send(make_model_step(start_us=to_us(datetime(2025, 1, 1, 16, tzinfo=UTC))))
    assert api.get_totals(since="2025-01-02")["model_calls"] == 1
    assert api.get_totals(until="2025-01-02")["model_calls"] == 0


def test_concurrent_merges_count_each_delta_once(api, monkeypatch):
    api.send(make_model_step())
    lock_project = rollups.lock_project

    def merge_concurrently_then_lock(project_id):
        monkeypatch.setattr(rollups, "lock_project", lock_project)
        merge_pending_deltas()
        api.send(make_model_step())
        return lock_project(project_id)

    monkeypatch.setattr(rollups, "lock_project", merge_concurrently_then_lock)
    merge_pending_deltas()
    assert api.get_totals()["model_calls"] == 2
    assert list(find_mismatches()) == []


def test_agent_filter_is_normalized_like_ingested_name(api):
    api.send(make_model_step(agent=" bot\0 "))
    assert api.get_totals(agent=" bot\0 ")["model_calls"] == 1
