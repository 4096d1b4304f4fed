import re
from datetime import UTC, datetime
from decimal import Decimal

import pytest
import time_machine
from django.db import connection
from django.test.utils import CaptureQueriesContext

from tests.support.api import Api
from tests.support.steps import as_running, make_agent_step, make_model_step, make_step_with_cost, make_tool_step
from tracker.accounts.models import Project
from tracker.common.timestamps import DAY_US, HOUR_US, now_us
from tracker.db import sql
from tracker.ledger.expiry import abandon_idle_runs
from tracker.runs import search
from tracker.runs.models import Run

TIMEOUT_FIELDS = {"status": "error", "error_type": "TimeoutError"}


def list_run_names(api, **query):
    return [run["name"] for run in api.get("/runs", **query)["results"]]


@pytest.fixture
def three_runs(api):
    with time_machine.travel(datetime(2026, 6, 10, 12, tzinfo=UTC), tick=False):
        ada = make_agent_step(
            "ada", start_us=now_us() - DAY_US, seconds=5, user="acme", conversation="c1", tags=["prod"]
        )
        bob = make_agent_step("bob", start_us=now_us() - 2 * HOUR_US, seconds=9, status="error", tags=["production"])
        cyd = make_agent_step("cyd", start_us=now_us() - HOUR_US, seconds=1, trace_id="abcdef12" * 4)
        sub_agent = make_agent_step("ada", bob)
        api.send(ada, make_step_with_cost("1500", ada), make_tool_step(ada, "search"))
        api.send(
            bob,
            sub_agent,
            make_step_with_cost("0.50", sub_agent, model="gpt-4o-mini"),
            make_tool_step(bob, "search", **TIMEOUT_FIELDS),
        )
        api.send(cyd, make_model_step(cyd, 9000, model="home-made"), make_model_step(cyd, call={"estimated": True}))
        api.send(*(make_tool_step(cyd, "Search", fingerprint="same") for _ in range(5)))
        Run.objects.filter(name="ada").update(overrun=True)
        yield


# Each query, and the names of the runs in `three_runs` that it matches.
FILTER_CASES = [
    ({}, "cyd bob ada"),
    ({"agent": "ada"}, "ada"),
    ({"involving": "ada"}, "bob ada"),
    ({"status": "error"}, "bob"),
    ({"overrun": "true"}, "ada"),
    ({"overrun": "false"}, "cyd bob"),
    ({"looping": "true"}, "cyd"),
    ({"unpriced": "true"}, "cyd"),
    ({"estimated": "true"}, "cyd"),
    ({"estimated": "false"}, "bob ada"),
    ({"model": "gpt-4o"}, "cyd ada"),
    ({"tool": "search"}, "bob ada"),
    ({"tool": "%"}, ""),
    ({"failed_tool": "search"}, "bob"),
    ({"failed_tool": "search", "error_type": "TimeoutError"}, "bob"),
    ({"failed_tool": "search", "error_type": "KeyError"}, ""),
    ({"user": " acme "}, "ada"),
    ({"conversation": "c1"}, "ada"),
    ({"tag": "prod"}, "ada"),
    ({"min_cost_usd": "$1,500"}, "ada"),
    ({"max_cost_usd": "0.5"}, "cyd bob"),
    ({"min_cost_usd": "0", "max_cost_usd": "0,50 $"}, "cyd bob"),
    ({"period": "yesterday"}, "ada"),
    ({"since": "2026-06-10T10:00"}, "cyd bob"),
    ({"since": "2026-06-10T10:00:05", "until": "2026-06-10T10:00:06"}, "bob"),
    ({"since": "2026-06-10T10:00:10"}, "cyd"),
    ({"until": "2026-06-10T12:00+02:00"}, "ada"),
    ({"q": "BO"}, "bob"),
    ({"q": "ABCDEF1"}, "cyd"),
    ({"q": "abcdef12-abcd-ef12-abcd-ef12abcdef12"}, "cyd"),
    ({"q": "\0"}, ""),
    ({"tool": "search", "status": "ok"}, "ada"),
]


@pytest.mark.parametrize("max_index_scan_rows", [2, search.MAX_INDEX_SCAN_ROWS])
def test_each_filter_matches_its_runs_under_every_sort(api, three_runs, monkeypatch, max_index_scan_rows):
    monkeypatch.setattr(search, "MAX_INDEX_SCAN_ROWS", max_index_scan_rows)
    orders = {"started": "cyd bob ada", "cost": "ada bob cyd", "tokens": "cyd bob ada", "duration": "bob ada cyd"}
    for query, expected in FILTER_CASES:
        for sort, order in orders.items():
            expected_names = [name for name in order.split() if name in expected]
            assert list_run_names(api, **query, sort=sort) == expected_names, (query, sort)


@pytest.mark.postgres
@pytest.mark.parametrize("query", [{}, {"failed_tool": "search"}, {"involving": "ada"}])
def test_search_plans_contain_no_join(api, three_runs, monkeypatch, query):
    monkeypatch.setattr(search, "MAX_INDEX_SCAN_ROWS", 2)
    with CaptureQueriesContext(connection) as statements:
        assert "bob" in list_run_names(api, **query, period="today", sort="cost")
    plans = [
        sql.run_query(f"EXPLAIN {statement['sql']}")
        for statement in statements
        if '"runs_run"' in str(statement["sql"])
    ]
    assert plans
    assert not re.search("Join|Nested Loop|hashed", str(plans))


@pytest.mark.parametrize("order", ["desc", "asc"])
@pytest.mark.parametrize("sort", ["started", "cost", "tokens", "duration"])
def test_pagination_returns_each_run_once_despite_ties_and_new_runs(api, monkeypatch, sort, order):
    def send_run(size, agent):
        """Send a run whose cost and duration exceed 32 bits, and return its id."""
        run = make_model_step(None, 10**7 * size, agent=agent, start_us=start_us + size, seconds=3000 * size)
        api.send(run)
        return run["trace_id"]

    monkeypatch.setattr(search, "MAX_INDEX_SCAN_ROWS", 6)
    start_us = now_us() - DAY_US
    size_by_run_id = {}
    for index in range(8):
        send_run(index % 5 + 1, "excluded")
        size_by_run_id |= {send_run(size, "included"): size for size in (index % 5 + 1, index % 3 + 1)}
    run_ids = []
    cursor = ""
    for _ in range(6):
        page = api.get("/runs", agent="included", sort=sort, order=order, limit=3, cursor=cursor)
        run_ids += [run["id"] for run in page["results"]]
        cursor = page["next"]
        send_run(9 if order == "desc" else 0, "included")
    assert cursor is None
    assert run_ids == sorted(size_by_run_id, key=size_by_run_id.get)[:: -1 if order == "desc" else 1]


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("cursor=nonsense", "`cursor`"),
        ("cursor=cost.1.1", "same sort"),
        ("since=2026-02-01&until=2026-01-01", "after `until`"),
        ("error_type=KeyError", "needs a `failed_tool`"),
        ("min_cost_usd=1,5,0", "min_cost_usd"),
        ("min_cost_usd=NaN", "min_cost_usd"),
        ("limit=501", "limit"),
    ],
)
def test_invalid_query_is_rejected_with_its_cause(api, query, cause):
    response = api.request("get", f"/runs?{query}")
    assert response.status_code == 422
    assert cause in response.text


def test_run_detail_includes_its_steps(api):
    root = make_agent_step(tags=["b", "a"], limit_usd="0.5")
    call = make_model_step(root, input=[{"role": "user", "content": "Hi"}], start_us=root["start_us"] + 1)
    api.send(call, root)
    run = api.get(f"/runs/{root['trace_id'].upper()}")
    expected = {"cost_usd": "0.0035", "limit_usd": "0.5", "tags": ["a", "b"], "models": ["gpt-4o"]}
    assert {key: run[key] for key in expected} == expected
    assert [step["id"] for step in run["steps"]] == [root["id"], call["id"]]
    assert [step["input"] for step in run["steps"]] == [None, call["input"]]
    assert api.get(f"/runs/{run['id']}", content=False)["steps"][1]["input"] is None


def test_step_detail_includes_its_cost_breakdown(api):
    call = make_model_step()
    api.send(call)
    cost_lines = api.get(f"/runs/{call['trace_id']}/steps/{call['id']}")["working"]
    assert [Decimal(line["cost_usd"]) for line in cost_lines] == [Decimal("0.0025"), Decimal("0.001")]


def test_status_filter_finds_an_abandoned_run(api):
    api.send(as_running(make_agent_step()))
    assert list_run_names(api, status="running") == ["bot"]
    with time_machine.travel((now_us() + DAY_US) / 1e6):
        abandon_idle_runs()
    assert list_run_names(api, status="abandoned") == ["bot"]


def test_runs_are_invisible_to_another_project(api):
    run = make_model_step()
    api.send(run)
    other_api = Api(Project.objects.create(name="other"))
    assert list_run_names(other_api) == list_run_names(other_api, sort="cost", status="ok") == []
    for path in (f"/runs/{run['trace_id']}", f"/runs/{run['trace_id']}/steps/{run['id']}"):
        assert other_api.request("get", path).status_code == 404
