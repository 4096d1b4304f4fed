"""Selects the budgets that match a search, for the budget list and the API."""

from collections.abc import Iterable

from runtab.core.budget import ALL, EACH, matches_agent
from tracker.budgets.models import Budget


def filter_budgets(budgets: Iterable[Budget], search_text: str) -> list[Budget]:
    """Return those whose name, description, tag or action has each word of `search_text`, in any letter case.

    A budget on a prefix also matches the names of its agents, and an exception the name of its default.
    """
    words = search_text.split()
    return [budget for budget in budgets if all(_matches_word(budget, word) for word in words)]


def _matches_word(budget: Budget, word: str) -> bool:
    has_agent = budget.agent not in (ALL, EACH) and matches_agent(budget, word)
    default_name = budget.overrides.name if budget.overrides else ""
    return has_agent or word.casefold() in f"{budget} {budget.tag} {budget.action} {default_name}".casefold()
