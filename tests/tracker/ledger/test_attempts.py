"""A run with several attempts of one checkpoint."""

import itertools

from tests.support.alerts import list_open_alerts
from tests.support.steps import as_running, make_agent_step, make_step, make_step_with_cost
from tracker.common.timestamps import MINUTE_US, now_us


def make_attempt(number, first_attempt=None, **fields):
    if first_attempt:
        fields["trace_id"] = first_attempt["trace_id"]
    start_us = now_us() - (10 - number) * MINUTE_US
    return make_agent_step(start_us=start_us, checkpoint={"name": "job-42", "attempt": number}, **fields)


def make_replay_step(root):
    report = {"name": "job-42", "replayed_calls": 3, "saved_usd": "0.25"}
    return make_step(parent=root, start_us=root["start_us"], checkpoint=report)


def test_latest_attempt_decides_the_status_in_any_arrival_order(api):
    for order in itertools.permutations(range(4)):
        stopped = make_attempt(1, status="stopped")
        killed = make_attempt(2, stopped)
        finished = make_attempt(3, stopped, limit_usd="2")
        batches = [
            [stopped, make_step_with_cost(1, stopped, start_us=stopped["start_us"])],
            [as_running(killed), make_replay_step(killed)],
            [as_running(finished), make_replay_step(finished)],
            [finished],
        ]
        for index in (*order, order[0]):
            api.send(*batches[index])
        run = api.get(f"/runs/{stopped['trace_id']}")
        assert (run["status"], run["cost_usd"], run["limit_usd"], run["checkpoint"]) == ("ok", "1", "2", "job-42")
        assert (run["attempt_count"], run["replayed_calls"], run["replay_saved_usd"]) == (3, 6, "0.5")


def test_new_attempt_reopens_the_run_and_lifts_an_earlier_stop(api):
    first = make_attempt(1, status="stopped")
    api.send(as_running(first))
    api.post(f"/runs/{first['trace_id']}/stop")
    api.send(first)
    api.send(as_running(make_attempt(2, first)))  # it began before the stop
    assert first["trace_id"] in api.get("/policy")["stopped_runs"]
    api.send(as_running(make_attempt(11, first)))
    assert api.get("/policy")["stopped_runs"] == {}
    assert api.get(f"/runs/{first['trace_id']}")["status"] == "running"


def test_each_stopped_attempt_has_an_alert_that_names_the_checkpoint_until_it_is_resumed(api):
    first = make_attempt(1, status="stopped")
    for number, status in enumerate(["stopped", "stopped", "ok"], start=1):
        api.send(first if number == 1 else make_attempt(number, first, status=status))
        details = [alert["detail"] for alert in list_open_alerts(api) if alert["kind"] == "stopped"]
        assert ["checkpoint job-42" in detail for detail in details] == ([True] if status == "stopped" else [])
