"""Groups of hold requests: each gets the answer that it would get alone, or is left to the view."""

import orjson
import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from tests.support.api import Api
from tests.support.holds import build_hold_keys, build_hold_request, create_blocking_budget, get_balance, request_hold
from tests.support.steps import make_agent_step, make_step_with_cost
from tracker.accounts.api_keys import get_project_keys, revoke_key
from tracker.accounts.models import Project
from tracker.budgets import balance_bounds
from tracker.server.hold_fast_path import RawRequest, answer_group


def make_call(usd, parent=None, **fields):
    return make_step_with_cost(usd, parent, **{"agent": "bot", **fields})


def build_raw_request(api, step, **fields):
    return RawRequest(api.key, orjson.dumps(build_hold_request(step, **fields)))


def get_statuses(raw_requests):
    return [response and orjson.loads(response.content)["status"] for response in answer_group(raw_requests)]


def request_group(api, steps):
    return get_statuses([build_raw_request(api, step) for step in steps])


@pytest.fixture(autouse=True)
def register_agent(api, monkeypatch):
    monkeypatch.setattr(balance_bounds, "BOUND_TTL_S", 3600)
    request_hold(api, make_call(0))


@pytest.mark.parametrize("scope", [{}, {"user": "*"}, {"period": "run"}, {"tag": "team:*"}, {"agent": "*"}])
def test_groups_fill_a_budget_exactly(api, scope):
    create_blocking_budget(api, 1, **scope)
    run = make_agent_step()
    request_hold(api, make_call(0, run, user="ann"), tags=["team:core"])

    def request_holds(count):
        steps = [make_call("0.1", run, user="ann") for _ in range(count)]
        return get_statuses([build_raw_request(api, step, tags=["team:core"]) for step in steps])

    assert request_holds(3) + request_holds(3) == ["granted"] * 6
    assert request_holds(7) == ["granted"] * 4 + ["wait"] * 3


def test_group_counts_tokens_and_each_end_user_separately(api):
    create_blocking_budget(api, user="*", limit_tokens=3300)
    statuses = request_group(api, [make_call(1, user=user) for user in ("ann", "bob") * 4])
    assert statuses == ["granted"] * 6 + ["wait"] * 2


def test_cached_bound_counts_a_hold_that_replaces_the_newest_one(api):
    create_blocking_budget(api, 1)
    small_calls = [make_call("0.01"), make_call("0.01")]
    for call in small_calls:
        request_hold(api, call)
    api.post("/holds/release", build_hold_keys(*small_calls))
    # A call that has waited is decided without the bound, like a call that another process decides.
    assert request_hold(api, make_call("0.9"), waited_s=5)["status"] == "granted"
    assert request_group(api, [make_call("0.2")]) == ["wait"]


def test_settled_holds_in_a_cached_bound_delay_no_call(api):
    create_blocking_budget(api, 1)
    for _ in range(6):
        call = make_call("0.3")
        assert request_group(api, [call]) == ["granted"]
        api.send({**call, "call": {**call["call"], "cost_usd": "0.01"}})


def test_steps_can_be_batched_only_while_a_tenth_of_the_unspent_amount_is_held(api):
    create_blocking_budget(api, 20)
    api.send(make_call(10))
    responses = [request_hold(api, make_call("0.4")) for _ in range(4)]
    assert [response.get("can_batch") for response in responses] == [True, True, None, None]


def test_large_group_takes_as_many_statements_as_a_pair(api, django_assert_max_num_queries):
    create_blocking_budget(api, 100)
    request_group(api, [make_call(1), make_call(1)])
    with CaptureQueriesContext(connection) as pair_queries:
        request_group(api, [make_call(1), make_call(1)])
    with django_assert_max_num_queries(len(pair_queries)):
        assert request_group(api, [make_call(1) for _ in range(40)]) == ["granted"] * 40


def test_requests_that_need_an_error_or_the_project_lock_are_left_to_the_view(api):
    budget_id = create_blocking_budget(api, 10, action="pause")
    call = make_call(1)
    raw_requests = [
        build_raw_request(api, call),
        build_raw_request(api, call),
        build_raw_request(api, make_call(1, agent="new")),
        build_raw_request(api, make_call(11)),
        build_raw_request(Api(api.project, "read"), make_call(1)),
        RawRequest("rt_unknown", build_raw_request(api, make_call(1)).body),
        RawRequest(api.key, b"{"),
        RawRequest(api.key, b"{}"),
        build_raw_request(api, make_call(1)),
    ]
    assert get_statuses(raw_requests) == ["granted", *[None] * 7, "granted"]
    assert request_group(api, [call]) == [None]
    assert get_balance(api, budget_id) == {"spent": "0", "held": "2"}


def test_group_applies_the_budgets_of_each_project(api):
    other_api = Api(Project.objects.create(name="other"))
    request_hold(other_api, make_call(0))
    create_blocking_budget(other_api, 1)
    raw_requests = [build_raw_request(sender, make_call(2)) for sender in (other_api, api, other_api)]
    assert get_statuses(raw_requests) == ["refused", "granted", "refused"]


def test_changed_budget_and_revoked_key_apply_to_the_next_group(api):
    budget_id = create_blocking_budget(api, 100)
    assert request_group(api, [make_call(2)]) == ["granted"]
    api.patch(f"/budgets/{budget_id}", {"limit_usd": 1})
    assert request_group(api, [make_call(2)]) == [None]
    assert request_group(api, [make_call(2)]) == ["refused"]
    revoke_key(get_project_keys(api.project.id).get())
    assert request_group(api, [make_call(0)]) == [None]


def test_cached_caller_of_a_deleted_project_is_left_to_the_view(api):
    assert request_group(api, [make_call(1)]) == ["granted"]
    api.project.keys.all().delete()
    Project.objects.filter(id=api.project.id).delete()
    assert request_group(api, [make_call(1)]) == [None]
