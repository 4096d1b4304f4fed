"""The rules that a project's budgets must satisfy together: their number, unique names and valid exceptions."""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from typing import NamedTuple

from runtab.core.budget import EACH
from runtab.core.names import normalize_name
from runtab.core.tags import format_tags, parse_tags
from tracker.budgets.models import Budget
from tracker.budgets.overrides import find_scope_conflict

MAX_BUDGETS = 1000  # per project


class TooManyBudgetsError(ValueError):
    """The project would have more than MAX_BUDGETS budgets."""


class Problem(NamedTuple):
    budget: Budget
    field: str  # as the API names it
    message: str


class InvalidBudgetError(ValueError):
    def __init__(self, problems: Sequence[Problem]) -> None:
        super().__init__(" ".join(f"{problem.field}: {problem.message}" for problem in problems))
        self.problems = problems


def normalize_budget_tag(text: str) -> str:
    """Return `text` as ingest stores a `key:value` tag, or "" if it is blank. Raises ValueError for any other form."""
    if not normalize_name(text):
        return ""
    tags = parse_tags([text])
    if not all(tags.values()) or EACH in tags:
        raise ValueError(f"A tag must have the form team:core, or team:* for each value, got {text!r}.")
    return format_tags(tags)[0]


def find_default(budget: Budget, reference: str | int, budgets: Sequence[Budget]) -> Budget:
    """Return the one of `budgets` whose name or id is `reference`, which `budget` overrides."""
    for candidate in budgets:
        if reference == (candidate.id if isinstance(reference, int) else candidate.name):
            return candidate
    message = f"No budget has the {'id' if isinstance(reference, int) else 'name'} {reference!r}."
    names = [candidate.name for candidate in budgets if candidate is not budget]
    if suggestions := get_close_matches(str(reference), names, n=1):
        message += f" Did you mean {suggestions[0]!r}?"
    raise InvalidBudgetError([Problem(budget, "overrides", message)])


def validate_budgets(budgets: Sequence[Budget]) -> None:
    """Check all of a project's budgets, as they would be after a change. Each must have its `overrides` loaded."""
    if len(budgets) > MAX_BUDGETS:
        raise TooManyBudgetsError(
            f"A project may have {MAX_BUDGETS:,} budgets. One budget can cover each agent, user or tag value."
        )
    if problems := list(_find_problems(budgets)):
        raise InvalidBudgetError(problems)


def count_defaults(budget: Budget) -> int:
    """Return the length of the chain of defaults that `budget` overrides, which is above MAX_BUDGETS for a cycle."""
    count = 0
    default = budget.overrides
    while default and count <= MAX_BUDGETS:
        count += 1
        default = default.overrides
    return count


def _find_problems(budgets: Sequence[Budget]) -> Iterator[Problem]:
    names = set()
    for budget in budgets:
        if budget.name and budget.name in names:
            yield Problem(budget, "name", f"Another budget has the name {budget.name!r}.")
        names.add(budget.name)
        if count_defaults(budget) > MAX_BUDGETS:
            yield Problem(budget, "overrides", "A budget cannot override itself, directly or through other budgets.")
        elif budget.overrides and (conflict := find_scope_conflict(budget, budget.overrides)):
            yield Problem(budget, "overrides", conflict)
