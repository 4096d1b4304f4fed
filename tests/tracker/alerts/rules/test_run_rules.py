from standardwebhooks import Webhook

from tests.support.alerts import deliver_alerts, evaluate_alerts
from tests.support.steps import (
    as_running,
    make_agent_step,
    make_model_step,
    make_step,
    make_step_with_cost,
    make_tool_step,
)
from tracker.alerts import evaluation
from tracker.alerts.models import Alert
from tracker.budgets.models import Approval
from tracker.common.timestamps import DAY_US, HOUR_US, MINUTE_US, now_us
from tracker.runs.models import Run, RunChange


def create_run_budget(api, **fields):
    return api.post("/budgets", {"agent": "bot", "period": "run", "limit_usd": "1", "thresholds": [], **fields})


def get_overrun_trace_ids():
    return set(Run.objects.filter(overrun=True).values_list("trace_id", flat=True))


def test_overrun_of_running_run_is_delivered_to_signed_webhook(api, receiver, settings):
    budget = create_run_budget(api)
    channel = api.post("/channels", {"kind": "webhook", "url": receiver.url})
    root = make_agent_step()
    api.send(
        as_running(root),
        make_step_with_cost("0.7", root),
        make_step_with_cost("0.5", root),
        make_step_with_cost("0.1", root, model="o3"),
    )
    evaluate_alerts()
    deliver_alerts()

    [request] = receiver.requests
    [alert] = Webhook(channel["secret"]).verify(request.body, request.headers)["data"]["alerts"]
    assert alert["title"] == "A run of bot has used $1.30, over its limit of $1.00"
    assert alert["detail"] == "It is still running. Costliest: gpt-4o in bot, $1.20 over 2 calls."
    assert alert["url"] == f"{settings.PUBLIC_URL}/p/{api.project.id}/runs/{root['trace_id']}"
    assert alert["facts"] == {
        "run_id": root["trace_id"],
        "budget_id": budget["id"],
        "unit": "usd",
        "spent": "1.3",
        "limit": "1",
    }
    assert get_overrun_trace_ids() == {root["trace_id"]}
    assert [listed["id"] for listed in api.get("/alerts")["results"]] == [alert["id"]]


def test_overrun_alerts_once_and_only_above_limit(api):
    create_run_budget(api)
    create_run_budget(api, agent="*", limit_usd="2")
    root = make_agent_step()
    api.send(
        as_running(root),
        make_step_with_cost("1", root),
        make_step_with_cost("5", agent="other", user="someone") | {"status": "running"},
    )
    assert evaluate_alerts() == []
    api.send(make_step_with_cost("0.01", root))
    assert [alert.kind for alert in evaluate_alerts()] == ["overrun"]
    api.send(make_step_with_cost("9", root), root)
    assert evaluate_alerts() == []
    assert not RunChange.objects.exists()


def test_token_overrun_names_model_with_most_tokens(api):
    api.post("/budgets", {"period": "run", "limit_tokens": 5000})
    root = make_agent_step()
    api.send(root, make_model_step(root, 5000, 0, "gpt-4o-mini"), make_model_step(root, 900, 100))
    [alert] = evaluate_alerts()
    assert alert.title == "A run of bot has used 6,000 tokens, over its limit of 5,000 tokens"
    assert alert.detail == "Costliest: gpt-4o-mini in bot, 5,000 tokens over 1 call."


def test_exceeding_limit_set_in_code_is_overrun(api):
    root = make_agent_step(limit_usd="0.5")
    api.send(root, make_step_with_cost("0.6", root))
    [alert] = evaluate_alerts()
    assert alert.facts["limit"] == "0.5"
    assert alert.facts["budget_id"] is None
    assert get_overrun_trace_ids() == {root["trace_id"]}


def test_overrun_flag_of_running_run_follows_limit_changes_without_repeat_alerts(api):
    path = f"/budgets/{create_run_budget(api)['id']}"
    root = make_agent_step()
    api.send(as_running(root), make_step_with_cost("0.8", root))
    assert evaluate_alerts() == []
    assert get_overrun_trace_ids() == set()

    api.patch(path, {"limit_usd": "0.5"})
    assert [alert.facts["run_id"] for alert in evaluate_alerts()] == [root["trace_id"]]
    assert get_overrun_trace_ids() == {root["trace_id"]}
    api.patch(path, {"limit_usd": "2"})
    assert evaluate_alerts() == []
    assert get_overrun_trace_ids() == set()
    api.patch(path, {"limit_usd": "0.1"})
    assert evaluate_alerts() == []
    assert get_overrun_trace_ids() == {root["trace_id"]}
    api.delete(path)
    assert evaluate_alerts() == []
    assert get_overrun_trace_ids() == set()


def test_grant_raises_run_limit(api):
    budget = create_run_budget(api, action="pause")
    root = make_agent_step()
    create_approval(api, budget, trace_id=root["trace_id"], status="granted", granted=10**9)
    api.send(root, make_step_with_cost("1.5", root))
    assert evaluate_alerts() == []
    assert get_overrun_trace_ids() == set()
    api.send(make_step_with_cost("1", root))
    assert [alert.facts["limit"] for alert in evaluate_alerts()] == ["2"]


def test_old_runs_are_flagged_without_alerts(api):
    create_run_budget(api)
    root = make_agent_step(start_us=now_us() - 3 * DAY_US)
    repeated_calls = [make_tool_step(root, fingerprint="same") for _ in range(6)]
    api.send(
        root,
        make_step_with_cost("5", root),
        make_model_step(root, model="made-up"),
        *repeated_calls,
        make_tool_step(root, status="stopped"),
    )
    assert evaluate_alerts() == []
    assert get_overrun_trace_ids() == {root["trace_id"]}


def test_new_budget_applies_to_finished_run_only_after_new_activity(api):
    root = make_agent_step(start_us=now_us() - 3 * HOUR_US)
    api.send(root, make_step_with_cost("2", root))
    evaluate_alerts()
    create_run_budget(api)
    assert evaluate_alerts() == []
    assert get_overrun_trace_ids() == set()
    api.send(make_step_with_cost("1", root))  # arrives late, with a timestamp as old as the run
    assert evaluate_alerts() == []
    for expected in (["53"], []):
        api.send(make_step_with_cost("50", root, start_us=now_us()))
        assert [alert.facts["spent"] for alert in evaluate_alerts()] == expected


def test_stopped_alert_links_to_rejected_call_with_reason(api):
    root = make_agent_step(seconds=5, status="stopped")
    rejected_call = make_step(
        "model", "gpt-4o", root, status="stopped", error_message="The budget of $1.00 per day is used up."
    )
    api.send(root, make_step_with_cost("0.9", root), rejected_call)
    [alert] = evaluate_alerts()
    assert alert.title == "A run of bot was stopped after spending $0.90"
    assert alert.detail == "The budget of $1.00 per day is used up. Costliest: gpt-4o in bot, $0.90 over 1 call."
    assert alert.link.endswith(f"/runs/{root['trace_id']}?step={rejected_call['id']}")
    api.send(make_tool_step(root, status="stopped"))
    assert evaluate_alerts() == []


def test_looping_run_alerts_once_with_tool_name(api):
    root = make_agent_step()
    api.send(
        as_running(root), make_tool_step(root, "plan"), *(make_tool_step(root, fingerprint="same") for _ in range(6))
    )
    [alert] = evaluate_alerts()
    assert alert.kind == "looping"
    assert alert.facts["tool"] == "search"
    api.send(make_tool_step(root, fingerprint="same"))
    assert evaluate_alerts() == []


def create_approval(api, budget, **fields):
    now = now_us()
    return Approval.objects.create(
        project=api.project,
        budget_id=budget["id"],
        start_us=0,
        call_agent="bot",
        call_trace_id=fields["trace_id"],
        call_name="gpt-4o",
        limit=10**9,
        spent=9 * 10**8,
        needed=2 * 10**8,
        created_us=now,
        expires_us=now + MINUTE_US,
        **fields,
    )


def test_pending_approval_alerts_once(api):
    root = make_agent_step()
    api.send(as_running(root), make_step_with_cost("0.9", root))
    budget = create_run_budget(api, action="pause")
    evaluate_alerts()
    approval = create_approval(api, budget, trace_id=root["trace_id"])
    [alert] = evaluate_alerts()
    assert alert.title == "bot is paused at $0.90 of a $1.00 per-run budget, and needs a decision"
    assert alert.detail.endswith("Costliest: gpt-4o in bot, $0.90 over 1 call.")
    assert alert.link == f"/p/{api.project.id}/approvals/{approval.id}"
    assert evaluation.find_projects_to_evaluate() == []


def test_unpriced_model_alerts_once_ignoring_calls_without_usage(api):
    api.send(make_model_step(model="made-up", agent="bot"), make_model_step(agent="bot", call={"usage": {}}))
    assert [alert.title for alert in evaluate_alerts()] == ["bot is calling made-up, which has no price"]
    api.send(make_model_step(model="made-up", agent="other"))
    evaluate_alerts()
    assert Alert.objects.count() == 1
