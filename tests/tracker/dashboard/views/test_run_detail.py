import pytest

from tests.support.pages import get_page_url, sign_in_as
from tests.support.savings import make_conversation_steps
from tests.support.steps import as_running, make_agent_step
from tracker.common.timestamps import HOUR_US, now_us


def get_state(api, root):
    run = api.get(f"/runs/{root['trace_id']}")
    return run["status"], run["awaiting_worker"]


def test_handed_off_run_can_be_stopped_until_its_worker_has_ended(api, project):
    root = make_agent_step(has_handoff=True)
    worker = make_agent_step("worker", root, is_continuation=True)
    client = sign_in_as(project)
    url = get_page_url("run", project, root["trace_id"])

    api.send(root, make_agent_step("local sub-agent", root))
    assert get_state(api, root) == ("ok", True)
    assert all(text in client.get(url).text for text in (">Handed off<", ">Stop<"))
    assert ">Handed off<" in client.get(get_page_url("runs", project)).text
    api.send(as_running(worker))
    assert get_state(api, root) == ("running", False)
    api.send(worker)
    assert get_state(api, root) == ("ok", False)
    assert ">Stop<" not in client.get(url).text


@pytest.mark.parametrize(
    ("age_us", "status", "has_worker"), [(2 * HOUR_US, "ok", False), (0, "error", False), (0, "ok", True)]
)
def test_old_failed_or_already_continued_run_awaits_no_worker(api, age_us, status, has_worker):
    root = make_agent_step(has_handoff=True, start_us=now_us() - age_us, status=status)
    if has_worker:
        api.send(make_agent_step("worker", root, is_continuation=True))
    api.send(root)
    assert get_state(api, root) == (status, False)


def test_loop_that_failed_its_run_stays_folded_and_is_reported_once(api, project):
    steps = make_conversation_steps([1000] * 8, is_loop=True, status="error")
    api.send(*steps)
    client = sign_in_as(project)
    response = client.get(get_page_url("run", project, steps[0]["trace_id"]))
    assert response.context["step"].span_id == steps[-1]["id"]
    assert "data-unfold" not in response.text
    assert response.text.count("with <strong>NotFound</strong>") == 1
    assert "failed <strong>8 times</strong>" in response.text
    assert "data-unfold" in client.get(get_page_url("run", project, steps[0]["trace_id"], step=steps[-1]["id"])).text
