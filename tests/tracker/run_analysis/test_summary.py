import gc
from decimal import Decimal

import pytest

from tests.support.looping_run import ERROR_MESSAGE, send_looping_run
from tests.support.steps import make_agent_step, make_model_step, make_step, make_step_with_cost, make_tool_step
from tracker.run_analysis.step_tree import StepNode, StepTree
from tracker.runs.models import Run


def get_summary(api, step):
    return api.get(f"/runs/{step['trace_id']}/summary")


def test_summary_explains_looping_run(api):
    steps = send_looping_run(api)
    summary = get_summary(api, steps[0])
    assert len(steps) == 662
    assert summary["repetition"]["cycle"] == ["gpt-4o", "get_stock"]
    assert summary["repetition"]["count"] == summary["repetition"]["failures"] == 330
    assert Decimal(summary["repetition"]["cost_usd"]) > Decimal("0.99") * Decimal(summary["cost_usd"])
    assert summary["frequent_failure"]["error_message"] == ERROR_MESSAGE
    assert summary["context"][0]["input_tokens"] == 1500
    assert summary["context"][-1]["input_tokens"] == 117_000
    assert len(summary["context"]) <= 120
    assert summary["baseline"]["runs"] == 3
    assert summary["baseline"]["model_calls"] == 3
    assert summary["baseline"]["cost_usd"] == api.get(f"/runs/{summary['baseline']['typical_run_id']}")["cost_usd"]


def test_sources_and_charges_each_sum_to_run_cost(api):
    root = make_agent_step()
    helper = make_agent_step("helper", root)
    usage = {"input_tokens": 10_000, "cache_read_tokens": 8000, "output_tokens": 100}
    api.send(
        root,
        helper,
        make_model_step(root, call={"usage": usage}),
        make_step_with_cost(2, helper),
        make_model_step(root, model="home-made"),
        make_tool_step(root, "geocode", call={"cost_usd": "0.5"}),
        make_tool_step(root, "free"),
    )
    summary = get_summary(api, root)
    assert [(source["name"], source["agent"], source["usage"]["cost_usd"]) for source in summary["sources"]] == [
        ("gpt-4o", "helper", "2"),
        ("geocode", "bot", "0.5"),
        ("gpt-4o", "bot", "0.016"),
        ("home-made", "bot", "0"),
    ]
    costs = {share["charge"]: share["cost_usd"] for share in summary["charges"]}
    assert costs == {"other": "2", "tools": "0.5", "cache_read": "0.01", "input": "0.005", "output": "0.001"}
    assert summary["baseline"] is None


@pytest.mark.parametrize(
    ("last_kind", "last_error_type", "expected_name"),
    [("model", None, "bot"), ("tool", "KeyError", "last"), ("tool", "Timeout", "bot"), ("model", "HTTP 500", "last")],
)
def test_final_error_is_step_where_it_originated(api, last_kind, last_error_type, expected_name):
    root = make_agent_step(seconds=10, status="error", error_type="KeyError")
    error_fields = {"status": "error", "error_type": last_error_type} if last_error_type else {}
    handled_failure = make_tool_step(root, "earlier", status="error", error_type="KeyError")
    api.send(root, handled_failure, make_step(last_kind, "last", root, seconds=5, **error_fields))
    assert get_summary(api, root)["final_error"]["name"] == expected_name


def test_steps_below_parent_cycle_are_counted_once(api):
    first = make_tool_step()
    second = make_tool_step(first, start_us=first["start_us"] + 2)
    call = make_step_with_cost(1, second, start_us=first["start_us"] - 1)
    api.send(first | {"parent_id": second["id"]}, second, call)
    rows = api.get(f"/runs/{first['trace_id']}/comparison/{first['trace_id']}")["rows"]
    assert [(row["depth"], row["left"]["cost_usd"]) for row in rows] == [(0, "1"), (1, "1"), (1, "0")]


def test_tree_is_freed_without_garbage_collection(api):
    send_looping_run(api)
    gc.collect()
    gc.disable()
    try:
        with StepTree(Run.objects.get(looping=True)) as tree:
            tree.fold_repetitions()
        del tree
        assert not any(type(value) is StepNode for value in gc.get_objects())
    finally:
        gc.enable()
