"""The policy: what a client needs to enforce stops and to know which calls need a hold. Cached per policy version."""

from functools import lru_cache
from typing import NamedTuple, cast

import orjson
from django.db.models import Q

from runtab.core.protocol import Policy, PolicyBudget, PolicyDiscount, PolicyPrice, StopReason
from tracker.accounts.key_binding import KeyBinding
from tracker.accounts.project_lock import ProjectState
from tracker.budgets.models import Budget, StoppedRun
from tracker.prices.price_list_cache import load_price_rules
from tracker.runs.models import Agent

# Only the latest stops are published. A run that outlives this many later stops has made no call since its own.
MAX_STOPPED_RUNS = 2000


class Stops(NamedTuple):
    stopped_runs: dict[str, StopReason]  # by trace id
    suspended_agents: frozenset[str]
    stop_loops_agents: frozenset[str]  # the agents whose looping runs are stopped


@lru_cache(maxsize=64)
def get_stops(project: ProjectState) -> Stops:
    stopped_runs = StoppedRun.objects.filter(project_id=project.id).order_by("-id").values_list("trace_id", "reason")
    agent_names = Agent.objects.filter(project_id=project.id).values_list("name", flat=True)
    return Stops(
        stopped_runs=cast(dict[str, StopReason], dict(stopped_runs[:MAX_STOPPED_RUNS])),
        suspended_agents=frozenset(agent_names.filter(suspended=True)),
        stop_loops_agents=frozenset(agent_names.filter(stop_loops=True)),
    )


@lru_cache(maxsize=64)
def get_policy_json(project: ProjectState, binding: KeyBinding) -> bytes:
    """Return the project's `Policy` for a key with `binding`, encoded."""
    policy = _build_policy(project)
    if any(binding):
        policy = {**policy, "bound_agent": binding.agent, "bound_user": binding.user, "bound_tags": binding.list_tags()}
    return orjson.dumps(policy)


@lru_cache(maxsize=64)
def _build_policy(project: ProjectState) -> Policy:
    stops = get_stops(project)
    price_rules = load_price_rules(project.id)
    return {
        "version": project.policy_version,
        "budgets": _list_policy_budgets(project),
        "prices": [
            PolicyPrice(model=rule.model, since_us=rule.since_us, rates=rule.rates, alias_of=rule.alias_of)
            for rule in price_rules
            if not rule.discount_percent
        ],
        "discounts": [
            PolicyDiscount(
                provider=rule.provider, model=rule.model, since_us=rule.since_us, discount_percent=rule.discount_percent
            )
            for rule in price_rules
            if rule.discount_percent
        ],
        "suspended_agents": sorted(stops.suspended_agents),
        "stopped_runs": stops.stopped_runs,
    }


def _list_policy_budgets(project: ProjectState) -> list[PolicyBudget]:
    """Return the blocking budgets, and the exceptions to them that only alert, which no outage may enforce."""
    blocking_actions = (Budget.Action.STOP, Budget.Action.PAUSE)
    is_published = Q(action__in=blocking_actions) | Q(overrides__action__in=blocking_actions)
    budgets = Budget.objects.filter(is_published, project_id=project.id).order_by("id")
    rows = list(budgets.values("action", *PolicyBudget.__annotations__))
    for row in rows:
        if row.pop("action") == Budget.Action.ALERT:
            row["on_outage"] = Budget.OnOutage.CONTINUE
    return cast(list[PolicyBudget], rows)
