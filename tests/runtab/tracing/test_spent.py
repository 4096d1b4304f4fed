import pickle
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import runtab
from runtab import spend_meter
from runtab.spend_meter import Spent

CALL_USD = Decimal("0.0035")


def make_call(model="gpt-4o"):
    with runtab.model_call(model, input_tokens=1000, max_output_tokens=100) as call:
        call.record(input_tokens=1000, output_tokens=100)


@runtab.tool(cost_usd="0.01")
def search() -> str:
    """Search."""
    return str(runtab.current_run().spent.usd)


def test_spent_includes_sub_agents_and_priced_tools_without_a_tracker():
    with runtab.run("boss") as run:
        assert run.spent == Spent(Decimal(0), 0, 0, 0, 0, 0)
        make_call()
        with runtab.run("worker", budget_usd=1) as worker:
            make_call()
            assert search() == "0.0035"
        make_call("house-model")
    assert worker.spent == Spent(CALL_USD + Decimal("0.01"), 1100, 1000, 100, unpriced_calls=0, estimated_calls=0)
    assert run.spent == Spent(2 * CALL_USD + Decimal("0.01"), 3300, 3000, 300, unpriced_calls=1, estimated_calls=0)


def test_spent_uses_the_prices_of_the_project(unattached_fake_tracker):
    rule = {"model": "house-model", "since_us": 0, "rates": {"input_mtok": "1", "output_mtok": "10"}, "alias_of": ""}
    unattached_fake_tracker.policy["prices"] = [rule]
    unattached_fake_tracker.init()
    with runtab.run("bot") as run:
        make_call("house-model")
    assert (run.spent.usd, run.spent.unpriced_calls) == (Decimal("0.002"), 0)


def test_spent_counts_an_unreported_call_as_estimated():
    with runtab.run("bot") as run, runtab.model_call("gpt-4o", input_tokens=1000, max_output_tokens=100):
        pass
    assert (run.spent.usd, run.spent.estimated_calls) == (CALL_USD, 1)


def test_spent_is_exact_across_threads_and_stores_a_bounded_number_of_calls(monkeypatch):
    monkeypatch.setattr(spend_meter, "MAX_PENDING_CALLS", 5)
    with runtab.run("bot") as run, ThreadPoolExecutor(4) as pool:
        make_call()
        scope = run._get_step().scope
        for future in [pool.submit(make_call) for _ in range(99)]:
            future.result()
    assert len(scope.spend_meter._pending_calls) < 10
    assert pickle.loads(pickle.dumps(scope)).spend_meter.compute_spent(None).tokens == 0
    assert run.spent.usd == 100 * CALL_USD
