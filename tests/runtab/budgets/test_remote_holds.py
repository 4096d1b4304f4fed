"""The SDK's hold requests, and its behavior when the tracker is slow or down."""

import asyncio
import signal
import threading
from functools import partial

import pytest

import runtab
from runtab.budgets import admission, enforcer, hold_renewer, policy_poller
from runtab.client import get_client
from runtab.export import exporter
from tests.support.services import wait_until

GRANTED = (200, {"status": "granted"})
DOWN = (503, {})


def make_budget(**fields):
    return {"id": 1, "agent": "bot", "user": "", "period": "day", "unit": "usd", "on_outage": "stop", **fields}


def attach_with_policy(fake_tracker, *budgets, holds=lambda _: GRANTED, **policy):
    fake_tracker.policy |= {"budgets": budgets, **policy}
    fake_tracker.routes |= {"/holds": holds, "/holds/renew": lambda _: (200, {}), "/holds/release": lambda _: (200, {})}
    fake_tracker.init()


def get_request_bodies(fake_tracker, path):
    return [request.json() for request in fake_tracker.requests if request.path == f"/api/v1{path}"]


def make_model_call(agent="bot", **options):
    with runtab.run(agent, **options), runtab.model_call("gpt-4o", input_tokens=10, max_output_tokens=5) as call:
        call.record(input_tokens=10, output_tokens=5)


def test_hold_is_requested_only_under_a_blocking_budget(unattached_fake_tracker):
    attach_with_policy(
        unattached_fake_tracker,
        make_budget(),
        make_budget(agent="boss", period="run"),
        make_budget(agent="*", user="acme"),
    )
    make_model_call("other")
    make_model_call("other", user="zeta")
    with runtab.run("other"):
        make_model_call("boss")
    assert not get_request_bodies(unattached_fake_tracker, "/holds")

    make_model_call()
    make_model_call("other", user="acme")
    with runtab.run("boss"):
        make_model_call("helper")
    requested = [
        (body["agent"], body["user"], body["run_agent"])
        for body in get_request_bodies(unattached_fake_tracker, "/holds")
    ]
    assert requested == [("bot", "", "bot"), ("other", "acme", "other"), ("helper", "", "boss")]


def test_hold_and_step_normalize_an_invalid_name_equally(unattached_fake_tracker):
    attach_with_policy(unattached_fake_tracker, make_budget(agent="*"))
    make_model_call("half \ud800 a pair")
    assert (
        get_request_bodies(unattached_fake_tracker, "/holds")[0]["agent"]
        == unattached_fake_tracker.get_step("model")["agent"]
    )


def test_step_starts_when_its_hold_is_granted(unattached_fake_tracker):
    responses = iter(
        [(200, {"status": "wait", "message": ""}), DOWN, (200, {"status": "paused", "message": ""}), GRANTED]
    )
    attach_with_policy(unattached_fake_tracker, make_budget(), holds=lambda _: next(responses))
    make_model_call()
    assert (
        unattached_fake_tracker.get_step("model")["start_us"] - unattached_fake_tracker.get_step("agent")["start_us"]
        > 20_000
    )
    assert len({body["id"] for body in get_request_bodies(unattached_fake_tracker, "/holds")}) == 1


def test_hold_is_renewed_until_its_step_is_acknowledged(unattached_fake_tracker, monkeypatch):
    monkeypatch.setattr(hold_renewer, "TTL_S", 1)
    attach_with_policy(unattached_fake_tracker, make_budget())
    unattached_fake_tracker.routes["/steps"] = lambda _: DOWN
    make_model_call()
    wait_until(lambda: len(get_request_bodies(unattached_fake_tracker, "/holds/renew")) >= 2)
    unattached_fake_tracker.routes["/steps"] = unattached_fake_tracker.accept
    runtab.flush()
    wait_until(lambda: not get_client().budgets.hold_renewer.active_holds)


async def test_task_cancelled_during_its_hold_request_releases_the_hold(
    unattached_fake_tracker,
):
    requested = threading.Event()
    may_respond = threading.Event()

    def grant_when_allowed(request):
        requested.set()
        may_respond.wait(30)
        return GRANTED

    attach_with_policy(unattached_fake_tracker, make_budget(agent=""), holds=grant_when_allowed)
    task = asyncio.create_task(runtab.model_call("gpt-4o").__aenter__())
    await asyncio.to_thread(requested.wait, 30)
    task.cancel()
    await asyncio.wait([task])
    may_respond.set()
    step = unattached_fake_tracker.get_step()
    assert step["kind"] == "other"
    assert step["status"] == "cancelled"
    assert "call" not in step
    assert (
        wait_until(lambda: get_request_bodies(unattached_fake_tracker, "/holds/release"))[0]["holds"][0]["id"]
        == step["id"]
    )


@pytest.mark.parametrize("call_style", ["called", "dispatched", "unknown"])
async def test_event_loop_runs_while_a_tool_call_waits_for_the_policy(unattached_fake_tracker, monkeypatch, call_style):
    monkeypatch.setattr(policy_poller, "REFRESH_TIMEOUT_S", 5)
    may_respond = threading.Event()

    def send_policy_when_allowed(request):
        may_respond.wait(30)
        return 200, unattached_fake_tracker.policy

    unattached_fake_tracker.routes["/policy"] = send_policy_when_allowed
    attach_with_policy(unattached_fake_tracker, suspended_agents=["bot"])

    @runtab.tool
    async def search():
        pass

    dispatch = partial(runtab.collect_tools(search).call_async, "search" if call_style == "dispatched" else "invented")
    asyncio.get_running_loop().call_later(0.02, may_respond.set)
    with pytest.raises(runtab.BudgetExceeded, match="suspended"), runtab.run("bot"):
        await (search if call_style == "called" else dispatch)()


@pytest.mark.parametrize("response", [DOWN, (401, {"detail": "Send a valid API key."})])
def test_outage_rejects_a_call_unless_every_budget_continues(unattached_fake_tracker, monkeypatch, response):
    monkeypatch.setattr(admission, "MAX_OUTAGE_S", 0.05)
    attach_with_policy(
        unattached_fake_tracker, make_budget(), make_budget(agent="*", on_outage="continue"), holds=lambda _: response
    )
    make_model_call("other")
    with pytest.raises(runtab.BudgetExceeded) as raised:
        make_model_call()
    assert raised.value.reason == "outage"
    steps = sorted(unattached_fake_tracker.get_steps("model"), key=lambda step: step["start_us"])
    assert [(step["status"], "call" in step) for step in steps] == [("ok", True), ("stopped", False)]


def test_new_process_uses_the_saved_policy_during_an_outage(unattached_fake_tracker, monkeypatch, caplog):
    monkeypatch.setattr(policy_poller, "REFRESH_TIMEOUT_S", 0.05)
    working_route = unattached_fake_tracker.routes["/policy"]
    unattached_fake_tracker.routes["/policy"] = unattached_fake_tracker.hang
    attach_with_policy(unattached_fake_tracker, suspended_agents=["bot"])
    monkeypatch.setattr(enforcer, "MAX_POLICY_WAIT_S", 0.05)
    with pytest.raises(runtab.BudgetExceeded, match="cannot tell which budgets"):
        make_model_call()
    assert "cannot reach the tracker" in caplog.text

    monkeypatch.setattr(policy_poller, "REFRESH_TIMEOUT_S", 30)
    for route in (working_route, lambda _: DOWN):
        unattached_fake_tracker.routes["/policy"] = route
        unattached_fake_tracker.init()
        with pytest.raises(runtab.BudgetExceeded, match="bot is suspended"):
            make_model_call()


@pytest.mark.parametrize(
    ("response", "cause"), [(DOWN, "HTTP 503"), ((401, {}), "rejected RUNTAB_API_KEY"), ((200, b"<html>"), "HTTP 200")]
)
def test_process_with_no_policy_makes_paid_calls_only_if_on_outage_is_continue(
    unattached_fake_tracker, monkeypatch, response, cause
):
    monkeypatch.setattr(enforcer, "MAX_POLICY_WAIT_S", 0.05)
    unattached_fake_tracker.routes["/policy"] = lambda _: response
    unattached_fake_tracker.init()
    for paid_call in (make_model_call, runtab.tool(lambda: None, name="paid", cost_usd=1)):
        with pytest.raises(runtab.BudgetExceeded, match=f"{cause}.*RUNTAB_ON_OUTAGE=continue") as raised:
            paid_call()
        assert raised.value.reason == "outage"
    assert runtab.tool(lambda: "done", name="free")() == "done"
    monkeypatch.setenv("RUNTAB_ON_OUTAGE", "continue")
    unattached_fake_tracker.init()
    make_model_call()


def test_rejected_key_stops_paid_calls_despite_a_saved_policy(unattached_fake_tracker):
    attach_with_policy(unattached_fake_tracker)
    make_model_call()
    unattached_fake_tracker.routes["/policy"] = lambda _: (401, {})
    unattached_fake_tracker.init()
    with pytest.raises(runtab.BudgetExceeded, match="HTTP 401"):
        make_model_call()


def test_invalid_url_stops_paid_calls():
    runtab.init("http://two words", "key")
    with pytest.raises(runtab.BudgetExceeded, match="not a valid URL"):
        make_model_call()


def test_invalid_on_outage_is_rejected():
    with pytest.raises(ValueError, match="must be 'stop' or 'continue', not 'ignore'"):
        runtab.init(on_outage="ignore")


def test_init_with_no_tracker_warns_once(monkeypatch, caplog):
    monkeypatch.setattr(get_client(), "has_warned_of_no_tracker", False)
    runtab.init()
    runtab.init()
    assert caplog.text.count("no tracker budget applies") == 1


def test_polling_stops_when_idle_and_resumes_on_the_next_call(unattached_fake_tracker, monkeypatch):
    monkeypatch.setattr(policy_poller, "IDLE_TIMEOUT_S", 0.05)
    monkeypatch.setattr(policy_poller, "POLL_INTERVAL_S", 0.01)
    attach_with_policy(unattached_fake_tracker)
    make_model_call()
    wait_until(lambda: not get_client().budgets.policy_poller.fresh_until)
    unattached_fake_tracker.policy |= {"version": "2", "suspended_agents": ["boss"]}
    with pytest.raises(runtab.BudgetExceeded), runtab.run("boss"):
        make_model_call("helper")


def test_limit_in_code_uses_the_project_prices(unattached_fake_tracker):
    attach_with_policy(
        unattached_fake_tracker, prices=[{"model": "gpt-4o", "rates": {"input_mtok": "100000", "output_mtok": "0"}}]
    )
    with pytest.raises(runtab.BudgetExceeded, match=r"needs \$1\.00"):
        make_model_call(budget_usd="0.5")
    assert unattached_fake_tracker.get_step("agent")["limit_usd"] == "0.5"


def test_forked_child_polls_the_policy_and_renews_only_its_own_holds(unattached_fake_tracker):
    attach_with_policy(unattached_fake_tracker, make_budget())
    script = """
        import os, threading, runtab
        from runtab.client import get_client

        runtab.init()
        with runtab.run("bot"), runtab.model_call("gpt-4o"):
            if not (child := os.fork()):
                budgets = get_client().budgets
                inherited = set(budgets.hold_renewer.active_holds)
                with runtab.model_call("gpt-4o"):
                    is_polling = any(thread.name == "runtab-policy" for thread in threading.enumerate())
                    os._exit(0 if not inherited and len(budgets.hold_renewer.active_holds) == 1 and is_polling else 1)
            assert os.waitpid(child, 0)[1] == 0
    """
    result = unattached_fake_tracker.run_script(script)
    assert result.returncode == 0, result.stderr
    assert len(get_request_bodies(unattached_fake_tracker, "/holds")) == 2, result.stderr


def test_hold_request_lists_the_ancestors_that_may_have_holds(unattached_fake_tracker):
    attach_with_policy(unattached_fake_tracker, make_budget())
    remote = "b" * 16
    with runtab.run("bot", traceparent=f"00-{'a' * 32}-{remote}-01"):
        runtab.tool(make_model_call, cost_usd=1)()
    tool, model = get_request_bodies(unattached_fake_tracker, "/holds")
    assert model["ancestors"] == [tool["id"], remote]
    assert model["joined"] is True


@pytest.mark.parametrize("error", [RuntimeError, TimeoutError])
@pytest.mark.parametrize("during", ["pause", "request"])
def test_signal_handler_exception_interrupts_admission(unattached_fake_tracker, during, error):
    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    def holds(request):
        if len(get_request_bodies(unattached_fake_tracker, "/holds")) == 1:
            threading.Timer(0.1, interrupt).start()
        return (
            (200, {"status": "paused", "message": "Paused."})
            if during == "pause"
            else unattached_fake_tracker.hang(request)
        )

    def raise_timeout(*_):
        raise error("Time is up.")

    attach_with_policy(unattached_fake_tracker, make_budget(), holds=holds)
    previous_handler = signal.signal(signal.SIGUSR1, raise_timeout)
    try:
        with pytest.raises(error, match="Time is up"):
            make_model_call()
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert not any("call" in step for step in unattached_fake_tracker.get_steps())


@pytest.mark.parametrize("failing_paths", [["/contexts"], ["/contexts", "/policy"]])
def test_context_is_published_after_the_tracker_recovers(unattached_fake_tracker, failing_paths):
    tracker = unattached_fake_tracker
    contexts = []

    def handle_context(request):
        if request.method == "POST":
            contexts.append(request.json())
        return 200, contexts[0]

    attach_with_policy(tracker)
    poller = get_client().budgets.policy_poller
    poller.get_fresh_policy()
    recovered_routes = tracker.routes | {"/contexts": handle_context}
    tracker.routes |= dict.fromkeys(failing_paths, lambda _: DOWN)
    wait_until(lambda: poller.is_failing == ("/policy" in failing_paths))
    with runtab.run("bot", budget_usd="0.5") as run:
        traceparent = run.traceparent
    tracker.routes = recovered_routes
    wait_until(lambda: contexts)
    with runtab.run("remote", traceparent=traceparent) as continued_run:
        assert continued_run.remaining.usd == 0.5


@pytest.mark.parametrize(
    ("can_batch", "recorded", "expected_priority"),
    [
        (True, {"input_tokens": 10, "output_tokens": 5}, "high"),
        (True, {"cost_usd": "0.01"}, "high"),
        (True, {"input_tokens": 11, "output_tokens": 5}, "urgent"),
        (True, {"cost_usd": "0.02"}, "urgent"),
        (False, {"input_tokens": 10, "output_tokens": 5}, "urgent"),
    ],
)
def test_step_is_batched_only_if_its_hold_covers_it(unattached_fake_tracker, can_batch, recorded, expected_priority):
    response = {"status": "granted", "cost_usd": "0.01", "tokens": 15, "can_batch": can_batch}
    attach_with_policy(unattached_fake_tracker, make_budget(), holds=lambda _: (200, response))
    with runtab.run("bot"), runtab.model_call("gpt-4o", input_tokens=10, max_output_tokens=5) as call:
        call.record(**recorded)
    assert call.step.export_priority == expected_priority


def test_sibling_of_a_batched_call_is_sent_at_once(unattached_fake_tracker, monkeypatch):
    monkeypatch.setattr(exporter, "ENCODE_INTERVAL_S", 3600)
    response = {"status": "granted", "cost_usd": "0.01", "tokens": 15, "can_batch": True}
    attach_with_policy(unattached_fake_tracker, make_budget(), holds=lambda _: (200, response))
    with runtab.run("bot"), runtab.model_call("gpt-4o", input_tokens=10, max_output_tokens=5) as call:
        call.record_sibling_call("advisor", {"input_tokens": 1000})
        assert wait_until(lambda: unattached_fake_tracker.received)[0]["name"] == "advisor"
