import pytest

from tests.support.holds import request_hold
from tests.support.steps import as_running, make_agent_step, make_step_with_cost, make_tool_step
from tracker.budgets import controls
from tracker.budgets.models import StoppedRun

pytestmark = pytest.mark.usefixtures("clock")


def send_running_run(api, agent="bot", tool_results=""):
    """Start a run that calls one tool with the same input for each of `tool_results`, and return its root step."""
    run = make_agent_step(agent)
    api.send(as_running(run), *(make_tool_step(run, input={}, output=result) for result in tool_results))
    return run


def list_audit_actions(api):
    return [entry["action"] for entry in api.get("/audit", category="budgets")["results"]]


def test_policy_lists_only_blocking_budgets(api):
    api.post("/budgets", {"period": "day", "limit_usd": 1})
    budget = api.post("/budgets", {"agent": "bot", "period": "run", "limit_tokens": 5, "action": "stop"})
    assert api.get("/policy")["budgets"] == [
        {
            "id": budget["id"],
            "agent": "bot",
            "user": "",
            "tag": "",
            "overrides": None,
            "period": "run",
            "unit": "tokens",
            "on_outage": "stop",
            "sub_agents": True,
            "matches_prefix": False,
        }
    ]


def test_unchanged_policy_takes_one_query(api, django_assert_num_queries):
    api.post("/controls", {"agent": "guarded", "stop_loops": True})
    version = api.get("/policy")["version"]
    with django_assert_num_queries(1):
        assert api.get("/policy", version=version) is None


def test_stopped_run_is_in_the_policy_and_gets_no_hold(api):
    run = send_running_run(api)
    api.post(f"/runs/{run['trace_id']}/stop")
    assert api.get("/policy")["stopped_runs"] == {run["trace_id"]: "stopped"}
    assert request_hold(api, make_step_with_cost(1, run))["reason"] == "stopped"
    assert list_audit_actions(api) == ["run_stopped"]


def test_stopping_an_unknown_run_returns_404(api):
    assert api.request("post", f"/runs/{'f' * 32}/stop").status_code == 404


def test_stop_reason_does_not_depend_on_the_actor(api, project):
    run = send_running_run(api)
    controls.stop_run(project.id, run["trace_id"], controls.LOOP_GUARD_ACTOR)
    assert api.get("/policy")["stopped_runs"] == {run["trace_id"]: "stopped"}


def test_suspension_applies_to_sub_agents_until_resumed(api):
    api.post("/controls", {"agent": "team/rogue", "suspended": True})
    policy = api.get("/policy")
    assert policy["suspended_agents"] == ["team/rogue"]
    assert request_hold(api, make_step_with_cost(1, agent="worker"), run_agent="team/rogue")["reason"] == "suspended"
    assert api.get("/controls")["results"] == [{"agent": "team/rogue", "suspended": True, "stop_loops": False}]

    api.post("/controls", {"agent": "team/rogue", "suspended": False})
    assert api.get("/policy", version=policy["version"])["suspended_agents"] == []
    assert list_audit_actions(api) == ["agent_resumed", "agent_suspended"]


def test_looping_run_is_stopped_on_ingest_only_if_its_agent_has_stop_loops(api):
    api.post("/controls", {"agent": "guarded", "stop_loops": True})
    version = api.get("/policy")["version"]
    looping_run = send_running_run(api, "guarded", "aaaaa")
    send_running_run(api, "guarded", "abcde")
    send_running_run(api, "unguarded", "aaaaa")
    assert StoppedRun.objects.get().trace_id == looping_run["trace_id"]

    policy = api.get("/policy", version=version)
    assert policy["stopped_runs"] == {looping_run["trace_id"]: "loop"}
    assert api.get("/audit")["results"][0]["actor"] == "the loop guard"
    api.send(make_tool_step(looping_run, input={}, output="a"))
    assert api.get("/policy", version=policy["version"]) is None


def test_enabling_stop_loops_stops_a_run_that_is_already_looping(api):
    looping_run = send_running_run(api, "guarded", "aaaaa")
    finished_run = send_running_run(api, "guarded", "aaaaa")
    api.send(finished_run)
    send_running_run(api, "unguarded", "aaaaa")
    api.post("/controls", {"agent": "guarded", "stop_loops": True})
    assert api.get("/policy")["stopped_runs"] == {looping_run["trace_id"]: "loop"}


@pytest.mark.parametrize(
    ("calls", "is_loop"),
    [
        pytest.param([("search", 1, "none")] * 5, True, id="five identical calls"),
        pytest.param([("search", 1, "none")] * 4, False, id="four identical calls"),
        pytest.param([(name, 1, "ok") for name in ("plan", "edit", "test", "undo")] * 5, True, id="cycle of four"),
        pytest.param([("poll", 1, f"{percent}%") for percent in range(30)], False, id="polling"),
        pytest.param([("list", page, "a page") for page in range(30)], False, id="paging"),
        pytest.param(
            [call for count in range(30) for call in (("wait", 1, "ok"), ("poll", 1, count))],
            False,
            id="polling with waits",
        ),
    ],
)
def test_run_is_looping_only_if_a_short_cycle_repeats_with_equal_results(api, calls, is_loop):
    run = send_running_run(api)
    for name, argument, result in calls:
        api.send(make_tool_step(run, name, input={"n": argument}, output=result))
    assert api.get(f"/runs/{run['trace_id']}")["looping"] is is_loop
