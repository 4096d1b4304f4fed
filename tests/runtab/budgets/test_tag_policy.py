"""Which calls the SDK requests a hold for, under budgets on tags and exceptions."""

import pytest

import runtab

BUDGET = {"id": 1, "agent": "", "user": "", "period": "day", "unit": "usd", "on_outage": "stop", "sub_agents": True}


@pytest.mark.parametrize(
    ("budget", "policy_fields", "run_options", "needs_hold"),
    [
        ({"tag": "team:core"}, {}, {"tags": {"team": "core"}}, True),
        ({"tag": "team:core"}, {}, {"tags": {"team": "web"}}, False),
        ({"tag": "team:*"}, {}, {"tags": {"team": "web"}}, True),
        ({"tag": "team:*"}, {}, {"tags": ["team"]}, False),
        ({"tag": "team:core"}, {"bound_tags": ["team:core"]}, {"tags": {"team": "web"}}, True),
        ({"tag": "team:core"}, {}, {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01"}, True),
        ({"user": "acme"}, {"bound_user": "acme"}, {"user": "other"}, True),
        ({"user": "*"}, {}, {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01"}, True),
        ({"user": "*"}, {}, {}, False),
        ({"agent": "worker", "period": "run"}, {}, {}, True),
        ({"agent": "worker", "period": "run", "sub_agents": False}, {}, {}, False),
    ],
)
def test_hold_is_requested_only_if_a_budget_may_match(
    unattached_fake_tracker, budget, policy_fields, run_options, needs_hold
):
    tracker = unattached_fake_tracker
    tracker.policy |= {"budgets": [BUDGET | budget], **policy_fields}
    tracker.routes["/holds"] = lambda request: (200, {"status": "granted", "cost_usd": "1", "tokens": 20})
    tracker.init()
    with (
        runtab.run("boss", **run_options),
        runtab.run("worker", tags={"env": "prod"}),
        runtab.model_call("gpt-4o", input_tokens=10, max_output_tokens=10) as call,
    ):
        call.record(input_tokens=10, output_tokens=10)
    holds = [request.json() for request in tracker.requests if request.path.endswith("/holds")]
    assert ["env:prod" in hold["tags"] for hold in holds] == [True] * needs_hold


@pytest.mark.parametrize(("field", "budget"), [("tags", {"tag": "team:core"}), ("user", {"user": "*"})])
def test_tags_and_end_user_follow_a_traceparent(unattached_fake_tracker, field, budget):
    tracker = unattached_fake_tracker
    contexts = []

    def serve_context(request):
        if request.body:
            contexts.append(request.json())
        return 200, contexts[-1]

    tracker.policy["budgets"] = [BUDGET | budget]
    tracker.routes["/contexts"] = serve_context
    tracker.routes["/holds"] = lambda request: (200, {"status": "refused", "message": str(request.json()[field])})
    tracker.init()
    with runtab.run("boss", user="core", tags={"team": "core"}) as run:
        traceparent = run.traceparent
    with pytest.raises(runtab.BudgetExceeded, match="core"), runtab.run("worker", traceparent=traceparent):
        runtab.model_call("gpt-4o", input_tokens=10, max_output_tokens=10).begin()
