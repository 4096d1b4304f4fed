"""Answers hold requests: a hold is created if it fits all of its call's blocking budgets."""

from collections.abc import Collection, Sequence

from runtab.core import budget_errors
from runtab.core.budget import HoldAmount, PricedAmount, compute_hold_amount
from runtab.core.protocol import HoldRequest, HoldResponse
from runtab.errors import BudgetExceeded
from tracker.accounts.api_keys import queue_key_check
from tracker.accounts.project_lock import LockedProject, ProjectState, build_state_query, lock_project
from tracker.budgets import approvals, hold_waiters
from tracker.budgets.balance_bounds import BalanceBounds
from tracker.budgets.conditional_holds import try_grant_hold
from tracker.budgets.hold_decisions import Grant, NewHold, SharedLimitShortfall, Shortfall, decide_hold
from tracker.budgets.hold_lock import lock_holds
from tracker.budgets.hold_queries import HoldContext, load_hold_contexts
from tracker.budgets.hold_responses import (
    build_granted_response,
    build_new_hold_response,
    build_shared_limit_response,
    build_shortfall_response,
)
from tracker.budgets.hold_rows import insert_holds
from tracker.budgets.hold_scopes import get_snapshot_budgets, resolve_scope
from tracker.budgets.holds import renew_holds
from tracker.common.timestamps import now_us
from tracker.db import sql
from tracker.db.group_commit import GroupCommit
from tracker.prices.price_list_cache import get_price_list
from tracker.runs.services import ensure_agents

MAX_GROUP_SIZE = 64  # on SQLite, ingest waits for a group's transaction


def request_hold(project: ProjectState, request: HoldRequest) -> HoldResponse:
    """Answer one request. Repeating a granted request only renews its hold."""
    return _request_groups.run(project, request) or _request_hold_under_project_lock(project.id, request)


def try_request_holds(
    project: ProjectState, requests: Sequence[HoldRequest], key_ids: Collection[int] = ()
) -> list[HoldResponse | None]:
    """Answer `requests` in one transaction that does not lock the project.

    The result is None for a request that needs that lock: a repeat, an agent's first, or one that may pause. It is
    None for all if `project` is outdated, or if one of `key_ids` has been revoked.
    """
    amounts = price_requests(project, requests)  # before taking the lock, to hold it for less time
    if len(requests) == 1 and try_grant_hold(project, requests[0], amounts[0], key_ids):
        return [build_granted_response(requests[0], amounts[0].amount, can_batch=True)]
    responses: list[HoldResponse | None] = [None] * len(requests)
    with lock_holds(project.id):
        get_current_project_rows = sql.queue_query(*build_state_query(project))
        are_keys_active = queue_key_check(key_ids)
        bounds = BalanceBounds(project)
        bounds.prefetch_balances(requests)
        contexts = load_hold_contexts(project, requests)  # on PostgreSQL, the first round trip
        if not (get_current_project_rows() and are_keys_active()):
            return responses
        ample_grants = []
        undecided_holds = {}
        seen_keys = set()
        for index, (request, amount, context) in enumerate(zip(requests, amounts, contexts, strict=True)):
            key = (request["trace_id"], request["id"])
            if key in seen_keys or context.hold_cost_nanos is not None or not context.agent_exists:
                continue
            seen_keys.add(key)
            hold = _resolve_hold(project, request, amount, context)
            if isinstance(hold, NewHold) and (reservation := bounds.try_reserve(hold)):
                ample_grants.append(Grant(hold, hold.max_amount))
                responses[index] = build_granted_response(request, hold.max_amount, reservation.can_batch)
            else:
                undecided_holds[index] = hold
        insert_holds(project, ample_grants)
        for index, hold in undecided_holds.items():
            responses[index] = _decide_and_record(project, requests[index], hold)
    return responses


_request_groups = GroupCommit(try_request_holds, MAX_GROUP_SIZE)


def _request_hold_under_project_lock(project_id: int, request: HoldRequest) -> HoldResponse:
    with lock_project(project_id) as project, lock_holds(project_id):
        [context] = load_hold_contexts(project, [request])
        if not context.agent_exists:
            ensure_agents(project, {request["agent"]})
        if context.hold_cost_nanos is not None:
            renew_holds(project_id, [request])
            return build_granted_response(request, HoldAmount(context.hold_cost_nanos, context.hold_tokens or 0))
        [amount] = price_requests(project, [request])
        response = _decide_and_record(project, request, _resolve_hold(project, request, amount, context))
        assert response
        return response


def price_requests(project: ProjectState, requests: Sequence[HoldRequest]) -> list[PricedAmount]:
    """Return the maximum amount of each request, at the current prices."""
    prices = get_price_list(project)
    at_us = now_us()
    return [compute_hold_amount(request["call"], prices, at_us) for request in requests]


def _resolve_hold(
    project: ProjectState, request: HoldRequest, max_amount: PricedAmount, context: HoldContext
) -> NewHold | BudgetExceeded:
    scope = resolve_scope(project, get_snapshot_budgets(project), request, context, max_amount.is_priced)
    return scope if isinstance(scope, BudgetExceeded) else NewHold(request, max_amount.amount, context, scope)


def _decide_and_record(
    project: ProjectState, request: HoldRequest, hold: NewHold | BudgetExceeded
) -> HoldResponse | None:
    """Decide from exact balances. Return None if that needs an approval, unless `project` is a `LockedProject`."""
    decision = decide_hold(project, hold) if isinstance(hold, NewHold) else hold
    if isinstance(decision, Shortfall) and decision.status == "wait":
        hold_waiters.record_waiter(project, decision.budget, decision.partition, request)
    else:
        hold_waiters.delete_waiter(project, request)
    match decision:
        case Grant() as grant:
            insert_holds(project, [grant])
            return build_new_hold_response(project, grant)
        case Shortfall() as shortfall:
            approval = None
            if shortfall.status == "refused" and shortfall.balance.can_pause and not request["is_provisional"]:
                if not isinstance(project, LockedProject):
                    return None
                approval = approvals.get_or_create_approval(project, request, shortfall)
            return build_shortfall_response(project, request, shortfall, approval)
        case SharedLimitShortfall() as limit_shortfall:
            return build_shared_limit_response(limit_shortfall)
        case error:
            return budget_errors.to_hold_response("refused", error)
