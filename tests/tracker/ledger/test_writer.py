from unittest.mock import Mock

from tests.support.steps import make_agent_step, make_model_step, make_tool_step
from tracker.ledger import writer
from tracker.runs.models import Run


def test_large_batch_is_written_in_several_transactions_with_each_runs_steps_in_order(api, monkeypatch):
    monkeypatch.setattr(writer, "MAX_STEPS_PER_TRANSACTION", 4)
    monkeypatch.setattr(writer, "prepare_batch", Mock(wraps=writer.prepare_batch))
    root = make_agent_step()
    repeated_calls = [make_tool_step(root, input={"id": 7}, output="none") for _ in range(5)]
    other_call = make_tool_step(root, input={"id": 8}, output="found")
    for index, step in enumerate([*repeated_calls, other_call]):
        step["start_us"] = root["start_us"] + index

    api.send(*repeated_calls[:2], other_call, *repeated_calls[2:], make_model_step(root), make_model_step(root), root)
    assert writer.prepare_batch.call_count == 3
    run = Run.objects.get()
    assert (run.step_count, run.model_calls, run.tool_calls, run.looping) == (9, 2, 6, True)
