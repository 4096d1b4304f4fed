from typing import NamedTuple

import pytest

from runtab.core.budget import ALL, EACH, BudgetBalance, BudgetIndex, HoldAmount, HoldDecision, evaluate_hold


class Budget(NamedTuple):
    agent: str = ALL
    user: str = ALL
    period: str = "day"
    unit: str = "usd"
    sub_agents: bool = False
    matches_prefix: bool = False
    tag: str = ALL
    overrides_id: int | None = None


@pytest.mark.parametrize(
    ("budget", "user", "is_covered"),
    [
        (Budget(), "", True),
        (Budget(agent=EACH), "", True),
        (Budget(agent="bot"), "acme", True),
        (Budget(agent="other"), "acme", False),
        (Budget(user=EACH), "acme", True),
        (Budget(user=EACH), "", False),
        (Budget(user="acme"), "acme", True),
        (Budget(user="acme"), "zeta", False),
    ],
)
def test_budget_covers_only_its_scope(budget, user, is_covered):
    assert BudgetIndex([budget]).find_covering("bot", user, {}) == ([budget] if is_covered else [])


def test_agent_named_like_the_wildcard_is_counted_once():
    budget = Budget(agent=EACH)
    assert BudgetIndex([budget]).find_covering(EACH, "", {}) == [budget]


def test_run_budgets_are_matched_on_the_run_agent_or_all_if_it_is_unknown():
    worker_daily = Budget(agent="worker")
    worker_per_run = Budget(agent="worker", period="run")
    planner_per_run = Budget(agent="planner", period="run")
    index = BudgetIndex([Budget(agent="planner"), worker_daily, worker_per_run, planner_per_run])

    def find_budgets(run_agent):
        matches = index.find_for_call(
            "worker", "", {}, enclosing_agents=["planner"], run_agent=run_agent, run_user="", uses_tokens=True
        )
        return [budget for budget, _ in matches]

    assert find_budgets("planner") == [worker_daily, planner_per_run]
    assert find_budgets(None) == [worker_daily, worker_per_run, planner_per_run]


def test_token_budget_does_not_cover_a_call_without_tokens():
    index = BudgetIndex([Budget(unit="tokens"), Budget(unit="usd")])
    matches = index.find_for_call("bot", "", {}, enclosing_agents=(), run_agent="bot", run_user="", uses_tokens=False)
    assert matches == [(Budget(unit="usd"), "bot")]


@pytest.mark.parametrize(
    ("spent", "held", "expected"),
    [
        (0, 50, HoldDecision("granted", HoldAmount(50, 500))),
        (0, 51, HoldDecision("wait", HoldAmount(50, 500), blocking_index=1)),
        (80, 0, HoldDecision("granted", HoldAmount(20, 500))),
        (80, 1, HoldDecision("wait", HoldAmount(20, 500), blocking_index=1)),
        (81, 0, HoldDecision("refused", HoldAmount(20, 200), blocking_index=1)),
    ],
)
def test_hold_decision_follows_the_tightest_balance(spent, held, expected):
    balances = [BudgetBalance("tokens", limit=1000, spent=0, held=0), BudgetBalance("usd", 100, spent, held)]
    assert evaluate_hold(HoldAmount(50, 500), HoldAmount(20, 200), balances) == expected


def test_minimum_above_the_maximum_does_not_refuse_a_hold():
    balance = BudgetBalance("usd", limit=10, spent=0, held=0)
    assert evaluate_hold(HoldAmount(10), HoldAmount(11), [balance]) == HoldDecision("granted", HoldAmount(10))
