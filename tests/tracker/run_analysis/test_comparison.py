from decimal import Decimal

from tests.support.looping_run import send_looping_run
from tests.support.pages import get_page_url, sign_in_as
from tests.support.steps import make_agent_step, make_model_step, make_tool_step
from tracker.run_analysis import comparison


def send_run(api, *names):
    root = make_agent_step()
    steps = [make_model_step(root, model=name) if "gpt" in name else make_tool_step(root, name) for name in names]
    api.send(root, *steps)
    return root["trace_id"]


def get_pairs(result, field):
    return [tuple(row[side] and row[side][field] for side in ("left", "right")) for row in result["rows"]]


def test_loop_aligns_with_short_run(api):
    trace_id = send_looping_run(api)[0]["trace_id"]
    summary = api.get(f"/runs/{trace_id}/summary")
    result = api.get(f"/runs/{trace_id}/comparison/{summary['baseline']['typical_run_id']}")
    assert get_pairs(result, "name") == [(name, name) for name in ("restocker", "gpt-4o", "get_stock", "gpt-4o")]
    assert get_pairs(result, "count") == [(1, 1), (330, 2), (330, 2), (1, 1)]
    root_change, *changes = (Decimal(row["change_usd"]) for row in result["rows"])
    assert root_change == sum(changes) == Decimal(summary["cost_usd"]) - Decimal(summary["baseline"]["cost_usd"])
    assert not result["is_truncated"]


def test_inserted_and_replaced_steps_keep_others_aligned(api, monkeypatch):
    left = send_run(api, "plan", "search", "gpt-4o", "send")
    right = send_run(api, "plan", "gpt-4o-mini", "send", "log")
    assert get_pairs(api.get(f"/runs/{left}/comparison/{right}"), "name")[1:] == [
        ("plan", "plan"),
        ("search", None),
        ("gpt-4o", "gpt-4o-mini"),
        ("send", "send"),
        (None, "log"),
    ]
    monkeypatch.setattr(comparison, "MAX_ROWS", 3)
    assert api.get(f"/runs/{left}/comparison/{right}")["is_truncated"]


def test_page_finds_other_run_or_explains_why_not(api, project):
    client = sign_in_as(project)
    left = send_run(api, "plan")
    assert "no other ended run" in client.get(get_page_url("run_comparison", project, left)).text
    right = send_run(api, "search")
    for query in ("", right.upper(), "bot"):
        response = client.get(get_page_url("run_comparison", project, left, **{"with": query}))
        assert response.context["other"].trace_id == right
    response = client.get(get_page_url("run_comparison", project, left, **{"with": "nothing"}))
    assert response.status_code == 404
    assert "No run has the id or name" in response.text
