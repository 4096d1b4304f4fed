"""Default budgets and their exceptions. An exception replaces whole partitions of the default that it overrides."""

from collections.abc import Iterable, Mapping

from runtab.core.budget import ALL, EACH, BudgetIndex, matches_agent, split_tag
from tracker.budgets.models import Budget
from tracker.budgets.partitions import BudgetPartition
from tracker.budgets.run_partitions import RunScope, list_run_tags

_SCOPE_FIELDS = ("agent", "user", "tag")


def find_exception(
    budgets: BudgetIndex[Budget], default: Budget, partition: BudgetPartition, run: RunScope | None = None
) -> Budget | None:
    """Return the one of `budgets` that replaces `default` in `partition`, if any. A run's partition needs its `run`."""
    if not budgets.has_overrides:
        return None
    agent = partition.agent or (run.agent if run else "")
    user = run.user if run else partition.user
    tag_sets: Iterable[Mapping[str, str]] = [partition.tags]
    if run and not partition.tag:
        tag_sets = [{}, *list_run_tags(budgets, run)]
    covering = (budget for tags in tag_sets for budget in budgets.find_covering(agent, user, tags))
    return next((budget for budget in covering if budget.overrides_id == default.id), None)


def find_scope_conflict(exception: Budget, default: Budget) -> str | None:
    """Return why the scope of `exception` cannot replace a part of that of `default`, or None if it can."""
    label = default.name or default.description
    if not default.allows_exceptions:
        return (
            f"{label} is one shared limit. Only a budget per run, or for each agent, end user or tag, has exceptions."
        )

    default_key, default_value = split_tag(default.tag)
    key, value = split_tag(exception.tag)
    if default.tag and exception.tag and key != default_key:
        return f"{label} has the tag key {default_key}, and this budget has {key}."
    if default.period != Budget.Period.RUN:
        for noun, default_scope, is_narrower in (
            ("agents", default.agent, exception.agent not in (ALL, EACH)),
            ("end users", default.user, exception.user != ALL),
            ("tags", default.tag, exception.tag != ALL),
        ):
            if default_scope == ALL and is_narrower:
                return f"{label} counts all {noun} together, so its exception cannot be limited to some {noun}."

    is_whole_default = all(getattr(exception, name) in (ALL, getattr(default, name)) for name in _SCOPE_FIELDS)
    if is_whole_default:
        return f"This budget would replace all of {label}. Set the agent, end user or tag that is the exception."
    has_common_agent = _includes_agent(default, exception) or _includes_agent(exception, default)
    if not (has_common_agent and _overlaps(default.user, exception.user) and _overlaps(default_value, value)):
        return f"{label} does not cover {exception.scope_label}, so this budget would replace nothing."
    return None


def _includes_agent(outer: Budget, inner: Budget) -> bool:
    return matches_agent(outer, inner.agent.removesuffix(EACH) if inner.matches_prefix else inner.agent)


def _overlaps(first_scope: str, second_scope: str) -> bool:
    return first_scope == second_scope or not {first_scope, second_scope}.isdisjoint((ALL, EACH))
