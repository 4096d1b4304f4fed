from datetime import UTC, datetime

import pytest
import time_machine

from tests.support.steps import make_step_with_cost
from tracker.accounts.models import Project
from tracker.common.timestamps import to_us
from tracker.ledger.verify import find_mismatches
from tracker.usage.rollups import merge_pending_deltas


@time_machine.travel(datetime(2026, 3, 10, 20, tzinfo=UTC))
def test_time_zone_change_immediately_rebuilds_days_and_budget_counters(api):
    budget = api.post("/budgets", {"period": "day", "limit_usd": "10"})
    for usd, minute in ((1, 29), (2, 31)):  # midnight in Kolkata is at 18:30
        api.send(make_step_with_cost(usd, start_us=to_us(datetime(2026, 3, 10, 18, minute, tzinfo=UTC))))
    merge_pending_deltas()
    version = Project.objects.get().policy_version

    assert api.patch("/project", {"time_zone": " asia/kolkata"})["time_zone"] == "Asia/Kolkata"
    assert Project.objects.get().policy_version != version
    for _ in ("before the rollup job", "after the rollup job"):
        assert {day: float(usd) for day, usd in api.get_groups("day").items()} == {"2026-03-10": 1, "2026-03-11": 2}
        assert float(api.get(f"/budgets/{budget['id']}")["spent"]) == 2
        assert list(find_mismatches()) == []
        merge_pending_deltas()


def test_patch_changes_only_the_fields_in_the_body(api):
    api.patch("/project", {"retention_days": 30, "time_zone": "America/New York"})
    changed = api.patch("/project", {"name": "shop"})
    assert changed["name"] == "shop"
    assert changed["retention_days"] == 30
    assert changed["time_zone"] == "America/New_York"
    assert api.patch("/project", {"retention_days": None})["retention_days"] is None


@pytest.mark.parametrize(
    "invalid_fields",
    [
        {"time_zone": "Mars/Olympus"},
        {"time_zone": "../UTC"},
        {"time_zone": None},
        {"retention_days": 0},
        {"retention_days": True},
        {"retention_days": 10**30},
        {"name": "taken"},
        {"name": "a\0"},
        {"retention": 5},
    ],
)
def test_one_invalid_field_rolls_back_the_whole_patch(api, invalid_fields):
    Project.objects.create(name="taken")
    before = api.get("/project")
    assert api.request("patch", "/project", {"name": "new", "retention_days": 7, **invalid_fields}).status_code == 422
    assert api.get("/project") == before
