"""A run that is continued by its `traceparent` while the tracker is unavailable."""

import pytest

import runtab
from runtab.budgets import admission
from runtab.client import get_client
from tests.support.services import wait_until

EMPTY_CONTEXT = {"agents": [], "limits": []}


class ContextStore:
    """Serves /contexts, and fails the methods in `failing_methods`."""

    def __init__(self):
        self.failing_methods = set()
        self.context = EMPTY_CONTEXT

    def __call__(self, request):
        if request.method in self.failing_methods:
            return 503, {}
        if request.method == "POST" and self.context is EMPTY_CONTEXT:
            self.context = request.json()
        return 200, self.context


@pytest.fixture
def store(fake_tracker, monkeypatch):
    monkeypatch.setattr(admission, "MAX_OUTAGE_S", -1)
    store = ContextStore()
    fake_tracker.routes |= {"/contexts": store, "/holds": lambda _: (200, {"status": "granted"})}
    get_client().budgets.policy_poller.get_fresh_policy()
    return store


def spend(cost_usd):
    with runtab.model_call("any", max_cost_usd=cost_usd):
        pass


def get_refusal_reason(cost_usd):
    with pytest.raises(runtab.BudgetExceeded) as raised:
        spend(cost_usd)
    return raised.value.reason


@pytest.mark.parametrize("failing_method", ["GET", "POST"])
@pytest.mark.parametrize("read_traceparent", [lambda read: read(), lambda read: runtab.tool(read)()])
def test_paid_calls_wait_for_the_limits_of_the_parent(store, failing_method, read_traceparent):
    store.failing_methods = {failing_method}
    with runtab.run("boss", budget_usd=1):
        traceparent = read_traceparent(lambda: runtab.current_run().traceparent)
    with runtab.run("remote", traceparent=traceparent):
        with runtab.run("helper", budget_usd=5):
            assert runtab.tool(lambda: "free")() == "free"
            assert get_refusal_reason("0.1") == "outage"
            store.failing_methods = set()
            wait_until(lambda: store.context["limits"])
            spend("0.6")
        assert get_refusal_reason("0.6") == "limit"


def test_run_that_waits_for_limits_passes_them_on(store):
    with runtab.run("boss", budget_usd=1) as boss:
        traceparent = boss.traceparent
    assert traceparent.endswith("-01")
    store.failing_methods = {"GET"}
    store.context = EMPTY_CONTEXT
    with runtab.run("remote", traceparent=traceparent) as remote:
        traceparent = remote.traceparent
    assert store.context is EMPTY_CONTEXT
    with runtab.run("last", traceparent=traceparent):
        assert get_refusal_reason("0.1") == "outage"


def test_run_with_no_limits_continues_during_an_outage(store, fake_tracker):
    store.failing_methods = {"GET"}
    with runtab.run("remote", traceparent=f"00-{'a' * 32}-{'b' * 16}-01"):
        spend("0.1")
    assert fake_tracker.get_step("model")["status"] == "ok"


def test_process_that_only_records_does_not_wait_for_limits(store, fake_tracker):
    fake_tracker.init(on_outage="continue")
    store.failing_methods = {"GET"}
    with runtab.run("boss", budget_usd=1) as boss:
        traceparent = boss.traceparent
    with runtab.run("remote", traceparent=traceparent):
        spend(2)
    assert fake_tracker.get_step("model")["status"] == "ok"
