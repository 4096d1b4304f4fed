"""A run is running until all of its steps have ended."""

from datetime import timedelta
from itertools import permutations

import pytest
import time_machine
from django.utils.timezone import now

from tests.support.alerts import evaluate_alerts
from tests.support.otlp import export_spans, make_chat_span, make_span
from tests.support.steps import as_running, make_agent_step, make_model_step, make_step, make_tool_step, make_trace_id
from tracker.common.timestamps import SECOND_US, now_us
from tracker.ledger import expiry
from tracker.ledger.verify import find_mismatches


def get_status(api, step):
    return api.get(f"/runs/{step['trace_id']}")["status"]


def test_run_continues_after_sub_agent_is_stopped(api):
    root = make_agent_step("lead")
    helper = make_agent_step("helper", root, status="stopped")
    api.send(as_running(root), helper, make_step("model", "gpt-4o", helper, status="stopped"))
    assert get_status(api, root) == "running"
    assert [alert.kind for alert in evaluate_alerts()] == ["stopped"]
    api.send(make_model_step(root))
    assert [run["id"] for run in api.get("/runs", status="running")["results"]] == [root["trace_id"]]
    api.send(root)
    assert get_status(api, root) == "stopped"
    assert list(find_mismatches()) == []


@pytest.mark.parametrize("root_status", ["ok", "error"])
def test_run_is_running_until_worker_ends_in_any_arrival_order(api, root_status):
    for order in permutations(range(3)):
        root = make_agent_step("web", status=root_status)
        worker = make_agent_step("worker", root)
        versions = [as_running(root), root, as_running(worker)]
        for index in order:
            api.send(versions[index])
        assert get_status(api, root) == "running"
        api.send(worker)
        api.send(as_running(worker))
        assert get_status(api, root) == root_status


@pytest.mark.parametrize(
    ("root_status", "open_kind", "expected_status"),
    [("ok", "agent", "abandoned"), ("ok", "tool", "ok"), ("error", "agent", "error"), ("stopped", "agent", "stopped")],
)
def test_run_with_open_step_times_out_and_is_revived(api, root_status, open_kind, expected_status):
    with time_machine.travel(now(), tick=False) as clock:
        root = make_agent_step(status=root_status)
        open_step = make_step(open_kind, "work", root)
        api.send(root, as_running(open_step))
        for revive in (
            lambda: api.post("/heartbeat", {"trace_ids": [root["trace_id"]]}),
            lambda: api.send(make_model_step(open_step)),
        ):
            clock.shift(timedelta(seconds=100))
            expiry.abandon_idle_runs()
            assert get_status(api, root) == expected_status
            revive()
            assert get_status(api, root) == "running"
        api.send(open_step)
        assert get_status(api, root) == root_status
        assert list(find_mismatches()) == []


def test_otlp_run_is_running_when_a_call_follows_its_sub_agent(api):
    def get_times(start_s, end_s):
        return {"startTimeUnixNano": start_ns + start_s * 10**9, "endTimeUnixNano": start_ns + end_s * 10**9}

    start_ns = (now_us() - 60 * SECOND_US) * 1000
    agent_attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "lead"}
    root = make_span("lead", attributes=agent_attributes, **get_times(0, 30))
    helper = make_span("helper", parent=root, attributes=agent_attributes, **get_times(1, 5))
    export_spans(api, helper, make_chat_span(helper, **get_times(2, 4)))
    export_spans(api, make_chat_span(root, **get_times(6, 9)))
    assert [run["status"] for run in api.get("/runs")["results"]] == ["running"]
    export_spans(api, root)
    assert [run["status"] for run in api.get("/runs")["results"]] == ["ok"]


def test_duration_of_running_run_grows(api):
    with time_machine.travel(now(), tick=False) as clock:
        api.send(as_running(make_agent_step(seconds=1)))
        clock.shift(timedelta(seconds=9))
        assert api.get("/runs")["results"][0]["duration_us"] == 10 * SECOND_US


def test_run_is_found_by_each_of_its_users_in_any_arrival_order(api):
    api.send(make_agent_step("direct", user="tenant"), make_tool_step(user="stranger"))
    for order in permutations(range(3)):
        root = make_agent_step("lead", user="operator", trace_id=make_trace_id())
        helper = make_agent_step("helper", root, user="tenant")
        steps = [root, helper, make_model_step(helper)]
        for index in order:
            api.send(steps[index])
    for sort in ("started", "cost"):
        assert len(api.get("/runs", user="tenant", sort=sort)["results"]) == 7
        assert [run["user"] for run in api.get("/runs", user="operator", sort=sort)["results"]] == ["operator"] * 6
