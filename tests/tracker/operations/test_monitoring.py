"""Job health and `/metrics`."""

import pytest
import time_machine
from django.core.management import CommandError, call_command
from django.utils import timezone
from prometheus_client.parser import text_string_to_metric_families

from tests.support.api import Api
from tests.support.pages import get_page_url, sign_in_as
from tests.support.steps import make_agent_step, make_step_with_cost, make_tool_step
from tracker.accounts.models import Project
from tracker.alerts.jobs import evaluate_changes
from tracker.common.timestamps import SECOND_US, now_us
from tracker.operations import job_health, job_schedule, usage_metrics

SPECIAL_CHARACTER_NAME = 'say "hi" \\ {東京} 100%d'


@pytest.fixture
def clock(db, monkeypatch):
    with time_machine.travel(timezone.now(), tick=False) as clock:
        monkeypatch.setattr(job_health, "PROCESS_STARTED_US", now_us())
        monkeypatch.setattr(job_health, "_buffer", job_health.HeartbeatBuffer())
        yield clock


def complete_jobs(clock, *jobs):
    """Record a heartbeat for each of `jobs`, then trigger the write of the buffered heartbeats."""
    for job in jobs:
        job_health.record_heartbeat(job)
    clock.shift(6)
    job_health.record_heartbeat(jobs[0])


def scrape_metrics(api):
    """Return each sample's value, by its name followed by the values of its labels in the order of their names."""
    families = text_string_to_metric_families(api.client.get("/metrics").getvalue().decode())
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }


def test_one_stalled_job_shows_a_warning_and_fails_check_workers(project, clock):
    def has_warning():
        return "Background work has stalled" in sign_in_as(project).get(get_page_url("members", project)).text

    assert not has_warning()  # the workers may still be starting
    clock.shift(200)
    assert has_warning()
    complete_jobs(clock, *job_schedule.JOBS[1:])
    assert has_warning()
    with pytest.raises(CommandError, match=f"stalled: {job_schedule.JOBS[0].name}.$"):
        call_command("check_workers")

    complete_jobs(clock, *job_schedule.JOBS)
    assert not has_warning()
    assert call_command("check_workers") == "Every job is running."


def test_heartbeats_are_buffered_between_writes(clock, django_assert_num_queries):
    complete_jobs(clock, *job_schedule.JOBS)
    with django_assert_num_queries(0):
        jobs = job_schedule.JOBS * 5
        for job in jobs:
            clock.shift(0.95 * job_health.FLUSH_INTERVAL_US / SECOND_US / len(jobs))
            job_health.record_heartbeat(job)


def test_metrics_report_only_the_project_of_the_key(api, clock, receiver):
    api.post("/channels", {"kind": "webhook", "url": receiver.url})
    budget = api.post("/budgets", {"period": "total", "limit_usd": "2"})
    run = make_agent_step(SPECIAL_CHARACTER_NAME)
    api.send(run, make_step_with_cost("1.75", run), make_tool_step(run, status="error"))
    Api(Project.objects.create(name="other")).send(make_step_with_cost(5))
    evaluate_changes()
    clock.shift(11)

    samples = scrape_metrics(Api(api.project, "read"))
    assert {key: value for key, value in samples.items() if key[0] == "runtab_spend_usd"} == {
        ("runtab_spend_usd", SPECIAL_CHARACTER_NAME, "gpt-4o"): 1.75
    }
    assert samples["runtab_tokens", SPECIAL_CHARACTER_NAME, "input", "gpt-4o"] == 1000
    assert (
        samples["runtab_tool_failures", SPECIAL_CHARACTER_NAME, "search"]
        == samples["runtab_runs", SPECIAL_CHARACTER_NAME, "ok"]
        == 1
    )
    assert samples["runtab_budget_used_ratio", "alert", "", str(budget["id"]), "total", "usd"] == 0.875
    assert samples["runtab_deliveries", "pending"] == samples["runtab_alerts_open",] == 1
    assert samples["runtab_worker_lag_seconds", "fold_rollups"] == 10


def test_every_agent_keeps_its_own_series_as_totals_grow(api, monkeypatch):
    monkeypatch.setattr(usage_metrics, "LINES_PER_CHUNK", 200)
    assert not any(name == "runtab_spend_usd" for name, *_ in scrape_metrics(api))
    costs = {f"agent-{number}": number for number in range(1, 511)}
    api.send(*(make_step_with_cost(cost, agent=agent) for agent, cost in costs.items()))
    before = scrape_metrics(api)

    api.send(make_step_with_cost(1000, agent="agent-1"), make_step_with_cost("0.000000001", agent="new"))
    after = scrape_metrics(api)

    spend = {key[1]: value for key, value in after.items() if key[0] == "runtab_spend_usd"}
    assert spend == {**costs, "agent-1": 1001, "new": 1e-9}
    assert all(after[key] >= value for key, value in before.items())
