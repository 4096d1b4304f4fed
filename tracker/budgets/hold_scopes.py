"""Matches a hold request to the project's stops and to the partitions of its blocking budgets."""

from functools import lru_cache
from typing import NamedTuple

from runtab.core import budget_errors
from runtab.core.budget import BudgetIndex
from runtab.core.protocol import HoldRequest
from runtab.core.tags import Tags, override_tags
from runtab.errors import BudgetExceeded
from tracker.accounts.project_lock import ProjectState
from tracker.budgets.hold_queries import HoldContext, query_ancestor_agents, query_ancestor_tags, query_ancestor_user
from tracker.budgets.models import Budget
from tracker.budgets.partitions import BudgetPartition, get_partition, parse_cached_tags
from tracker.budgets.policy import get_stops
from tracker.common.timestamps import now_us
from tracker.runs.models import Status


class _RunOwner(NamedTuple):
    """The agent and end user that `run` budgets are matched on."""

    agent: str
    user: str


class HoldScope(NamedTuple):
    """When and to whom a requested call is billed, and the partitions that it must fit."""

    billed_us: int
    run_owner: _RunOwner
    enclosing_agents: set[str]
    user: str
    tags: Tags
    partitions: list[tuple[Budget, BudgetPartition]]


def resolve_scope(
    project: ProjectState, budgets: BudgetIndex[Budget], request: HoldRequest, context: HoldContext, is_priced: bool
) -> HoldScope | BudgetExceeded:
    """Return the scope of a request that has no hold yet, or the error of a rejection that no balance could prevent."""
    if context.step_status not in (None, Status.RUNNING, Status.ABANDONED):
        return BudgetExceeded("This step has already ended.", reason="rejected")
    run_owner = _resolve_run_owner(request, context)
    if stop_error := _find_stop_error(project, request, run_owner):
        return stop_error
    enclosing_agents = _resolve_enclosing_agents(project, budgets, request)
    user = _resolve_user(project, budgets, request)
    tags = _resolve_tags(project, budgets, request)
    matches = _find_blocking_budgets(budgets, request, run_owner, enclosing_agents, user, tags)
    if not is_priced and (unpriced_error := _find_unpriced_error(request, [budget for budget, _ in matches])):
        return unpriced_error

    billed_us = now_us()
    if context.step_billed_us and context.step_status == Status.ABANDONED:
        # The real step will be billed at the time of the estimate that it replaces.
        billed_us = context.step_billed_us
    partitions = [
        (budget, get_partition(budget, billed_us, agent, user, tags, request["trace_id"], project.zone))
        for budget, agent in matches
    ]
    return HoldScope(billed_us, run_owner, enclosing_agents, user, tags, partitions)


@lru_cache(maxsize=64)
def get_snapshot_budgets(project: ProjectState) -> BudgetIndex[Budget]:
    """Return the budgets that match the counters in the caller's snapshot.

    `counters.get_budget_index` is also called outside transactions, where it can cache a later version's budgets.
    """
    return BudgetIndex(Budget.objects.filter(project_id=project.id))


def _resolve_run_owner(request: HoldRequest, context: HoldContext) -> _RunOwner:
    """Use the stored run's owner if the request has joined the run or names no `run_agent`, else the request's."""
    user = request["run_user"] or context.run_user or request["user"] or ""
    if context.run_agent and (request["joined"] or not request["run_agent"]):
        return _RunOwner(context.run_agent, context.run_user or user)
    return _RunOwner(request["run_agent"] or request["agent"], user)


def _resolve_enclosing_agents(project: ProjectState, budgets: BudgetIndex[Budget], request: HoldRequest) -> set[str]:
    """Return the agents that the request names, and for a joined run also those of its stored ancestors."""
    agents = {*request["enclosing_agents"], request["run_agent"] or request["agent"]}
    if request["joined"] and budgets.covers_sub_agents:
        agents.update(query_ancestor_agents(project, request))
    return agents - {request["agent"]}


def _resolve_user(project: ProjectState, budgets: BudgetIndex[Budget], request: HoldRequest) -> str:
    """Return the end user that the request names, or for a joined run the one that it inherits from stored steps."""
    if request["joined"] and not request["user"] and budgets.has_user_budgets:
        return query_ancestor_user(project, request)
    return request["user"] or ""


def _resolve_tags(project: ProjectState, budgets: BudgetIndex[Budget], request: HoldRequest) -> Tags:
    """Return the tags that the request names, and for a joined run also those that it inherits from stored steps."""
    tags: Tags = parse_cached_tags(tuple(request["tags"]))
    if request["joined"] and budgets.tag_keys:
        return override_tags(query_ancestor_tags(project, request), tags)
    return tags


def _find_stop_error(project: ProjectState, request: HoldRequest, run_owner: _RunOwner) -> BudgetExceeded | None:
    stops = get_stops(project)
    if reason := stops.stopped_runs.get(request["trace_id"]):
        return budget_errors.make_stop_error(reason)
    for agent in (request["agent"], run_owner.agent):
        if agent in stops.suspended_agents:
            return budget_errors.make_stop_error("suspended", agent)
    return None


def _find_blocking_budgets(
    budgets: BudgetIndex[Budget],
    request: HoldRequest,
    run_owner: _RunOwner,
    enclosing_agents: set[str],
    user: str,
    tags: Tags,
) -> list[tuple[Budget, str]]:
    """Return each with the agent that it charges.

    `stop` comes before `pause`, so that no approval is requested for a call that is refused anyway.
    """
    matches = budgets.find_for_call(
        request["agent"],
        user,
        tags,
        enclosing_agents=sorted(enclosing_agents),
        run_agent=run_owner.agent,
        run_user=run_owner.user,
        uses_tokens="usage" in request["call"],
    )
    blocking_matches = [(budget, agent) for budget, agent in matches if budget.is_blocking]
    return sorted(blocking_matches, key=lambda match: (match[0].action == Budget.Action.PAUSE, match[0].id))


def _find_unpriced_error(request: HoldRequest, budgets: list[Budget]) -> BudgetExceeded | None:
    """Return the error for an unpriced call if one of `budgets`, or a limit in code, is in dollars."""
    for budget in budgets:
        if budget.unit == Budget.Unit.USD:
            error = budget_errors.make_unpriced_error(str(budget), request["name"] or "")
            error.budget_id = budget.id
            return error
    for limit in request["limits"]:
        if limit["unit"] == "usd":
            description = budget_errors.describe_local_limit(limit["agent"], limit["unit"], limit["amount"])
            return budget_errors.make_unpriced_error(description, request["name"] or "")
    return None
