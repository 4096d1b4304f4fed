import pytest

from tests.support.holds import create_blocking_budget
from tests.support.pages import get_page_url, sign_in_as
from tests.support.steps import make_step_with_cost
from tracker.accounts.project_lock import get_project_state
from tracker.ingest.pipeline import ingest_steps


@pytest.fixture(autouse=True)
def agents(api, project, clock):
    """`beta` and `crawler-1` use the SDK, `legacy` uses OTLP, and `crawler-1` is suspended."""
    api.send(make_step_with_cost(1, agent="beta", user="acme"), make_step_with_cost(1, agent="crawler-1"))
    otlp_step = make_step_with_cost(1, agent="legacy", input_tokens=7)
    assert not ingest_steps(get_project_state(project), [(otlp_step, "instrumentor")])
    api.post("/controls", {"agent": "crawler-1", "suspended": True})


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"agent": "beta"}, []),
        ({"agent": "bet*"}, []),
        ({"agent": "Beta"}, [("no_agent", "beta")]),
        ({"agent": "crawler_1"}, [("no_agent", "crawler-1")]),
        ({"agent": "Crawler-*"}, [("no_agent", "crawler-*")]),
        ({"agent": "unrelated"}, [("no_agent", None)]),
        ({"agent": "beta", "user": "acme", "period": "run"}, []),
        ({"agent": "beta", "user": "Acme"}, [("no_user", None)]),
        ({"agent": "legacy"}, [("not_enforced", None)]),
        ({"agent": "legacy", "period": "run"}, [("not_enforced", None)]),
        ({"agent": "legacy", "action": "alert"}, []),
        ({}, [("not_enforced", None)]),
        ({"agent": "crawler-*"}, [("suspended", None)]),
    ],
)
def test_api_lists_conditions(api, fields, expected):
    create_blocking_budget(api, 5, **fields)
    [budget] = api.get("/budgets")["results"]
    assert [(condition["code"], condition["suggested_agent"]) for condition in budget["conditions"]] == expected


def test_pages_show_conditions(api, project):
    admin = sign_in_as(project)
    for agent, text in (("Beta", "Did you mean beta?"), ("legacy", "Not enforced"), ("crawler-1", "Suspended")):
        budget_id = create_blocking_budget(api, 5, agent=agent)
        assert text in admin.get(get_page_url("budgets", project)).text
        assert text in admin.get(get_page_url("budget", project, budget_id)).text
