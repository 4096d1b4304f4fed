from datetime import datetime
from zoneinfo import ZoneInfo

import orjson
import pytest

from tests.support.api import Api
from tests.support.holds import (
    advance_tracker_clock,
    build_hold_keys,
    create_blocking_budget,
    get_balance,
    request_hold,
)
from tests.support.steps import as_running, make_agent_step, make_model_step, make_step_with_cost, make_tool_step
from tracker.accounts.models import Project, new_version
from tracker.budgets.models import Counter, Hold
from tracker.runs.models import Agent

pytestmark = pytest.mark.usefixtures("clock")


def make_call(usd, parent=None, agent="bot", **fields):
    return make_step_with_cost(usd, parent, agent=agent, **fields)


def test_repeated_request_holds_only_once(api):
    budget_id = create_blocking_budget(api, 1)
    step = make_call("0.6")
    expected = {"status": "granted", "cost_usd": "0.6", "tokens": 1100}
    assert request_hold(api, step) == expected
    assert request_hold(api, step) == expected
    assert get_balance(api, budget_id) == {"spent": "0", "held": "0.6"}


def test_call_waits_while_other_holds_fill_the_budget(api):
    budget_id = create_blocking_budget(api, 1)
    request_hold(api, make_call("0.6"))
    assert request_hold(api, make_call("0.6"))["status"] == "wait"
    assert get_balance(api, budget_id) == {"spent": "0", "held": "0.6"}
    assert not Counter.objects.exists()  # so a hold cannot raise an alert


def test_call_is_refused_when_spend_leaves_too_little(api):
    budget_id = create_blocking_budget(api, 1)
    settled_step = make_call("0.6")
    request_hold(api, settled_step)
    api.send(settled_step)
    api.send(settled_step)
    assert get_balance(api, budget_id) == {"spent": "0.6", "held": "0"}
    assert request_hold(api, make_call("0.6")) == {
        "status": "refused",
        "reason": "limit",
        "message": "The budget of $1.00 per day for the project cannot cover this call: "
        "$0.60 of $1.00 is spent, and it needs $0.60. It resets at 2026-06-18 00:00 UTC.",
        "budget": "$1.00 per day for the project",
        "budget_id": budget_id,
        "unit": "usd",
        "limit": "1",
        "spent": "0.6",
        "needed": "0.6",
        "needed_for_output": "0",
        "resets_at": "2026-06-18T00:00:00+00:00",
    }
    assert request_hold(api, make_call("0.4"))["status"] == "granted"


def test_request_after_its_step_has_ended_holds_nothing(api):
    create_blocking_budget(api, 1)
    step = make_call("0.1")
    api.send(step)
    assert request_hold(api, step)["status"] == "refused"
    assert not Hold.objects.exists()


def test_hold_is_granted_on_all_budgets_or_none(api):
    usd_budget_id = create_blocking_budget(api, 10)
    token_budget_id = create_blocking_budget(api, limit_tokens=1000)
    expected = {"status": "refused", "budget_id": token_budget_id, "needed": 1100}
    assert request_hold(api, make_call(1)).items() >= expected.items()
    assert get_balance(api, usd_budget_id) == {"spent": "0", "held": "0"}
    assert request_hold(api, make_tool_step(call={"cost_usd": "1"}))["status"] == "granted"


def test_per_agent_budget_covers_an_unknown_agent(api):
    create_blocking_budget(api, "0.01", agent="*")
    assert [request_hold(api, make_call(1, agent="new"))["status"] for _ in range(8)] == ["refused"] * 8
    assert [agent.name for agent in Agent.objects.all()] == ["new"]


def test_per_agent_and_per_user_budgets_hold_each_partition_separately(api):
    create_blocking_budget(api, "0.01", agent="*")
    create_blocking_budget(api, "0.005", user="*")
    callers = [("a", "acme"), ("b", "acme"), ("b", "zeta"), ("b", None), ("b", None)]
    statuses = [request_hold(api, make_call("0.005", agent=agent, user=user))["status"] for agent, user in callers]
    assert statuses == ["granted", "wait", "granted", "granted", "wait"]


def test_long_prompt_is_held_at_its_higher_rate(api):
    create_blocking_budget(api, 6)
    steps = [make_model_step(None, 300_000, 0, "claude-sonnet-4-5") for _ in range(5)]
    assert [request_hold(api, step)["status"] for step in steps] == ["granted"] * 3 + ["wait"] * 2


def test_hold_larger_than_the_limit_waits_then_takes_the_unspent_amount(api):
    create_blocking_budget(api, limit_tokens=10_000)
    min_usage = {"input_tokens": 100, "output_tokens": 8192}
    small_step = make_model_step(None, 100, 100)
    large_step = make_model_step(None, 100, 30_000)
    request_hold(api, small_step)
    assert request_hold(api, large_step, least_usage=min_usage)["status"] == "wait"
    api.send(small_step)
    assert request_hold(api, large_step, least_usage=min_usage)["tokens"] == 9800


def test_call_never_waits_for_its_ancestors(api):
    create_blocking_budget(api, 1)
    tool = make_tool_step(call={"cost_usd": "0.7"})
    request_hold(api, tool)
    assert request_hold(api, make_call("0.5", tool), ancestors=[tool["id"]])["status"] == "refused"
    assert request_hold(api, make_call("0.3", tool), ancestors=[tool["id"]])["status"] == "granted"


def test_calls_inside_two_priced_tools_do_not_deadlock(api):
    create_blocking_budget(api, 1)
    tools = [make_tool_step(call={"cost_usd": "0.4"}) for _ in range(2)]
    for tool in tools:
        request_hold(api, tool)
    # The result must not depend on how the stored step is encoded.
    for hold in Hold.objects.all():
        hold.step_json = orjson.dumps(orjson.loads(hold.step_json), option=orjson.OPT_INDENT_2).decode()
        hold.save()

    def request_nested_holds(cost_usd):
        return [request_hold(api, make_call(cost_usd, tool), ancestors=[tool["id"]])["status"] for tool in tools]

    assert request_nested_holds("0.3") == ["refused", "refused"]
    assert request_nested_holds("0.2") == ["granted", "wait"]


def test_run_budget_is_matched_on_the_agent_that_started_the_run(api):
    create_blocking_budget(api, 1, agent="planner", period="run")
    create_blocking_budget(api, "0.01", agent="worker", period="run", sub_agents=False)
    run = make_agent_step("planner")
    api.send(as_running(run), make_call("0.8", run, "worker"))
    for fields in ({"run_agent": "planner"}, {}, {"run_agent": "worker", "joined": True}):
        assert request_hold(api, make_call("0.3", run, "worker"), **fields)["spent"] == "0.8"
    assert request_hold(api, make_call("0.3", None, "worker"), run_agent="planner")["status"] == "granted"


def test_unpriced_model_is_refused_only_under_a_dollar_budget(api):
    create_blocking_budget(api, limit_tokens="1M")
    usd_budget_id = create_blocking_budget(api, 5, agent="payer")
    assert request_hold(api, make_model_step(model="made-up"))["status"] == "granted"
    response = request_hold(api, make_model_step(model="made-up", agent="payer"))
    assert response.items() >= {"status": "refused", "reason": "unpriced", "budget_id": usd_budget_id}.items()
    assert "made-up has no price" in response["message"]


@pytest.mark.parametrize(("zone", "day"), [("Asia/Tokyo", (2026, 6, 17)), ("America/New_York", (2026, 3, 8))])
def test_step_that_crosses_local_midnight_is_billed_to_the_day_of_its_hold(api, clock, zone, day):
    Project.objects.update(time_zone=zone, policy_version=new_version())
    clock.move_to(datetime(*day, 23, 59, tzinfo=ZoneInfo(zone)).timestamp())
    budget_id = create_blocking_budget(api, 1)
    api.send(make_call("0.5"))
    crossing_step = make_call("0.5")
    request_hold(api, crossing_step)
    assert request_hold(api, make_call("0.6"))["status"] == "refused"
    clock.shift(120)
    assert request_hold(api, make_call(1))["status"] == "granted"
    api.send({**crossing_step, "start_us": crossing_step["start_us"] + 120 * 10**6})
    assert get_balance(api, budget_id) == {"spent": "0", "held": "1"}


def test_budgets_and_holds_are_isolated_between_projects(api):
    other_api = Api(Project.objects.create(name="other"))
    create_blocking_budget(api, 1)
    create_blocking_budget(other_api, 1)
    api.send(make_call(1))
    other_step = make_call(1)
    assert request_hold(other_api, other_step)["status"] == "granted"
    api.post("/holds/release", build_hold_keys(other_step))
    assert request_hold(api, make_call(1))["status"] == "refused"
    assert request_hold(other_api, make_call(1))["status"] == "wait"


def test_released_hold_costs_nothing(api):
    budget_id = create_blocking_budget(api, 1)
    step = make_call(1)
    request_hold(api, step)
    keys = build_hold_keys(step)
    api.post("/holds/release", keys)
    assert get_balance(api, budget_id) == {"spent": "0", "held": "0"}
    assert api.post("/holds/renew", keys) == {"missing": keys["holds"]}


def test_hold_takes_a_bounded_number_of_statements(api, settings, django_assert_max_num_queries):
    create_blocking_budget(api, 5)
    request_hold(api, make_call(1))
    # The API key; then in a savepoint the lock, three reads and a write. SQLite has no lock statement, and Django does
    # not see its write. test_postgres_backend.py counts the round trips.
    with django_assert_max_num_queries(8 if settings.ON_POSTGRES else 6):
        request_hold(api, make_call(1))


def request_uncapped_hold(api, step=None, **fields):
    """Request a hold for a gpt-4o call with $0.001 of input, and at most $0.16 of output."""
    cap = {
        "min_tokens": 16,
        "max_tokens": 16_000,
        "typical_tokens": 1000,
        "preferred_tokens": 4000,
        "leaves_room": False,
    }
    return request_hold(api, step or make_model_step(None, 400, 16_000), output_cap=cap, **fields)


def test_uncapped_calls_get_their_maximum_then_a_share_then_wait(api):
    create_blocking_budget(api, "0.4")
    responses = [request_uncapped_hold(api) for _ in range(5)]
    assert [response.get("output_tokens") for response in responses] == [16_000, 11_900, 5900, 4000, None]
    assert [response["status"] for response in responses] == ["granted"] * 4 + ["wait"]


def test_expired_capped_hold_is_charged_whole_until_its_step_arrives(api, clock):
    budget_id = create_blocking_budget(api, "0.031")
    step = make_model_step(None, 400, 16_000)
    assert [request_uncapped_hold(api, step)["output_tokens"] for _ in range(2)] == [3000, 3000]
    api.post("/holds/renew", {**build_hold_keys(step), "ttl_s": 1})
    advance_tracker_clock(api, clock, 8)
    assert get_balance(api, budget_id) == {"spent": "0.031", "held": "0"}
    step["call"]["usage"]["output_tokens"] = 100
    api.send(step)
    assert get_balance(api, budget_id) == {"spent": "0.002", "held": "0"}


def test_pause_budget_asks_for_approval_rather_than_truncate_a_typical_reply(api):
    create_blocking_budget(api, "0.005", action="pause")
    assert request_uncapped_hold(api, is_provisional=True)["status"] == "refused"
    assert api.get("/approvals")["results"] == []
    assert request_uncapped_hold(api).items() >= {"status": "paused", "needed": "0.011"}.items()


def test_free_call_passes_an_overspent_dollar_budget(api):
    api.post("/prices", {"model": "house-model", "free": True})
    api.send(make_call("1.2"))
    create_blocking_budget(api, 1)
    assert request_hold(api, make_model_step(model="house-model"))["status"] == "granted"
    assert request_uncapped_hold(api, make_model_step(None, 400, 16_000, "house-model"))["output_tokens"] == 16_000
    assert request_hold(api, make_model_step())["status"] == "refused"


def test_call_never_waits_for_an_open_stream_of_its_caller(api):
    create_blocking_budget(api, "0.051")
    stream = make_model_step(None, 400, 3000)
    request_hold(api, stream)
    assert request_uncapped_hold(api)["status"] == "wait"
    assert request_uncapped_hold(api, open_streams=[stream["id"]])["output_tokens"] == 1900


def test_shared_limits_count_held_and_settled_calls(api):
    run = make_agent_step("bot")
    limit = {"id": run["id"], "agent": "bot", "unit": "usd", "amount": 10**9, "spent": 10**8}
    limits = [limit, {**limit, "id": "f" * 16, "unit": "steps", "amount": 3, "spent": 1}]
    first, second = make_call("0.5", run), make_call("0.5", run)
    assert [request_hold(api, step, limits=limits)["status"] for step in (first, second)] == ["granted", "wait"]
    api.send(first)
    expected = {"status": "refused", "budget": "$1.00 (budget_usd) for bot", "spent": "0.6"}
    assert request_hold(api, second, limits=limits).items() >= expected.items()
    assert request_hold(api, make_call("0.1", run), limits=limits)["status"] == "granted"
    assert request_hold(api, make_call("0.1", run), limits=limits)["unit"] == "steps"


def test_much_younger_call_waits_for_the_oldest_waiter_of_another_process(api, clock):
    create_blocking_budget(api, 1)
    blocker, oldest, younger = make_call(1), make_call("0.5"), make_call("0.1")
    request_hold(api, blocker)
    assert request_hold(api, oldest, waited_s=10)["status"] == "wait"
    api.post("/holds/release", build_hold_keys(blocker))
    assert request_hold(api, younger, waited_s=3)["status"] == "wait"
    assert request_hold(api, make_call(0), waited_s=0)["status"] == "granted"
    assert request_hold(api, oldest, waited_s=10)["status"] == "granted"
    assert request_hold(api, younger, waited_s=3)["status"] == "granted"

    assert request_hold(api, make_call(1), waited_s=10)["status"] == "wait"
    clock.shift(3)
    assert request_hold(api, make_call("0.1"), waited_s=0)["status"] == "granted"
