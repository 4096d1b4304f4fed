import pytest

from tests.support.steps import make_agent_step, make_tool_step
from tracker.runs import api as runs_api
from tracker.runs import step_pages


@pytest.fixture
def run_path(api):
    """The path of a run of 12 steps, whose start times have ties and differ from their order of arrival."""
    root = make_agent_step()
    for index in range(11):
        api.send(make_tool_step(root, start_us=root["start_us"] + 1 + index % 3, input=index))
    api.send(root)
    return f"/runs/{root['trace_id']}"


@pytest.mark.parametrize("key_batch_size", [5, 6])
def test_streamed_run_equals_buffered_run(api, run_path, monkeypatch, key_batch_size):
    expected = api.get(run_path)
    monkeypatch.setattr(runs_api, "STEP_BATCH_SIZE", 2)
    monkeypatch.setattr(step_pages, "STEP_BATCH_SIZE", 2)
    monkeypatch.setattr(step_pages, "KEY_BATCH_SIZE", key_batch_size)
    assert api.request("get", run_path).streaming
    assert api.get(run_path) == expected
    assert [step["input"] for step in expected["steps"]] == [None, 0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8]


def test_pages_of_steps_cover_run_once(api, run_path):
    steps = []
    cursor = ""
    while cursor is not None:
        page = api.get(f"{run_path}/steps", limit=4, cursor=cursor)
        assert len(page["results"]) == 4
        steps += page["results"]
        cursor = page["next"]
    assert steps == api.get(run_path)["steps"]
    assert {step["input"] for step in api.get(f"{run_path}/steps", content="false")["results"]} == {None}
    assert api.request("get", f"{run_path}/steps?cursor=x").status_code == 422
