"""Dedup keys are stored, so a change of format would repeat old alerts. These are the keys in tests/stored/0.1.0."""

from importlib import import_module

from django.apps import apps

from tests.support.alerts import evaluate_alerts
from tests.support.steps import make_step_with_cost
from tracker.alerts.models import Alert
from tracker.alerts.rules import budget_periods, threshold, unpriced
from tracker.alerts.rules.context import build_dedup_key
from tracker.budgets.models import Budget
from tracker.budgets.partitions import BudgetPartition
from tracker.common.timestamps import DAY_US, now_us


def test_threshold_key_matches_stored_key():
    budget = Budget(id=1, unit="usd", period="total")
    dedup_key = budget_periods.build_partition_dedup_key(threshold.KIND, budget, BudgetPartition(agent="bot"))
    assert dedup_key == "threshold:1:9'usd/total:0:3'bot:0'"


def test_unpriced_key_matches_stored_key():
    assert build_dedup_key(unpriced.KIND, "unheard-of") == "unpriced:10'unheard-of"


def test_migrated_threshold_alert_is_not_repeated(api, time_machine):
    time_machine.move_to("2026-11-18 12:00 +0000")
    budget_id = api.post("/budgets", {"agent": "a:b", "period": "day", "limit_usd": 10})["id"]
    Alert.objects.create(
        project=api.project,
        kind=threshold.KIND,
        agent="a:b",
        dedup_key=f"threshold:{budget_id}:7'usd/day:{now_us() // DAY_US * DAY_US}:3'a:b:0'",
        dedup_stage="80% of 10000000000",
        facts={"budget_id": budget_id, "user": "", "threshold": 80, "unit": "usd", "spent": "8", "limit": "10"},
    )
    import_module("tracker.alerts.migrations.0004_create_first_occurrences").create_occurrences(apps, None)
    api.send(make_step_with_cost(9, agent="a:b"))
    assert evaluate_alerts() == []
