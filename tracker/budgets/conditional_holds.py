"""Grants a typical hold in one statement, and so in one round trip on PostgreSQL.

The hold's scope is resolved as if nothing were stored about its call. An `INSERT ... WHERE` then checks that
assumption, and that every partition has ample room. If it inserts nothing, `hold_requests` decides the request.
"""

from collections.abc import Iterable

from runtab.core.budget import PricedAmount
from runtab.core.protocol import HoldRequest
from tracker.accounts.api_keys import ACTIVE_KEY_SQL
from tracker.accounts.project_lock import ProjectState, build_state_query
from tracker.budgets import hold_waiters
from tracker.budgets.balance_bounds import UNSPENT_PER_BATCHED_AMOUNT, find_held_bound
from tracker.budgets.counters import get_budget_index
from tracker.budgets.hold_decisions import Grant, NewHold
from tracker.budgets.hold_lock import lock_holds
from tracker.budgets.hold_queries import HoldContext, build_held_query, build_spent_query
from tracker.budgets.hold_rows import queue_conditional_insert
from tracker.budgets.hold_scopes import HoldScope, resolve_scope
from tracker.budgets.models import Budget
from tracker.budgets.partitions import BudgetPartition
from tracker.db.planner_hints import build_prefix_match
from tracker.db.sql import Fragment

MAX_PARTITIONS = 16  # each adds three subqueries, and SQLite limits the depth of an expression

_NEW_CALL_CONTEXT = HoldContext(agent_exists=True)


def try_grant_hold(project: ProjectState, request: HoldRequest, price: PricedAmount, key_ids: Iterable[int]) -> bool:
    """Store a hold for all of `price`, whose step may be batched. Return False if the request needs a decision."""
    if request["joined"] or request["limits"] or hold_waiters.may_be_recorded(request):
        return False
    # These budgets may be those of a later policy version, in which case the statement inserts nothing.
    scope = resolve_scope(project, get_budget_index(project), request, _NEW_CALL_CONTEXT, price.is_priced)
    if not isinstance(scope, HoldScope) or len(scope.partitions) > MAX_PARTITIONS:
        return False
    state_sql, state_params = build_state_query(project)
    conditions = [(f"EXISTS ({state_sql})", state_params), _build_new_call_condition(project, request, scope)]
    for key_id in key_ids:
        conditions.append((f"EXISTS ({ACTIVE_KEY_SQL})", [key_id]))
    for budget, partition in scope.partitions:
        if not (condition := _build_room_condition(project, budget, partition, price.amount.get_in_unit(budget.unit))):
            return False
        conditions.append(condition)
    grant = Grant(NewHold(request, price.amount, _NEW_CALL_CONTEXT, scope), price.amount)
    with lock_holds(project.id, has_one_statement=True):
        get_inserted_rows = queue_conditional_insert(project, grant, conditions)
    return bool(get_inserted_rows())


def _build_new_call_condition(project: ProjectState, request: HoldRequest, scope: HoldScope) -> Fragment:
    """The agent exists, the call has no hold and no ended step, and any stored run has the owner in `scope`."""
    trace_id = request["trace_id"]
    span_id = request["id"]
    return (
        "EXISTS (SELECT 1 FROM runs_agent WHERE project_id = %s AND name = %s) "
        "AND NOT EXISTS (SELECT 1 FROM budgets_hold WHERE project_id = %s AND trace_id = %s AND span_id = %s) "
        "AND NOT EXISTS (SELECT 1 FROM runs_run r WHERE project_id + 0 = %s AND trace_id = %s AND "
        "(agent NOT IN ('', %s) OR \"user\" NOT IN ('', %s) OR "
        f"(SELECT status FROM runs_step WHERE {build_prefix_match('run_id', 'r.id')} AND span_id = %s) <> 'running'))",
        [project.id, request["agent"], project.id, trace_id, span_id, project.id, trace_id, *scope.run_owner, span_id],
    )


def _build_room_condition(
    project: ProjectState, budget: Budget, partition: BudgetPartition, amount: int
) -> Fragment | None:
    """No call waits for the partition, and a step with `amount` may be batched. Return None if that is unlikely."""
    if partition.is_part_of_run or not (bound := find_held_bound(project, budget, partition)):
        return None
    room = budget.limit - UNSPENT_PER_BATCHED_AMOUNT * (bound.held + amount)
    if room < 0:
        return None
    waiter_sql, waiter_params = hold_waiters.build_precedence_query(budget, partition, waited_s=0, span_id="")
    spent_sql, spent_params = build_spent_query(project, budget, partition)
    held_sql, held_params = build_held_query(project, budget, partition, bound.last_hold_id)
    return (
        f"NOT EXISTS ({waiter_sql}) "
        f"AND COALESCE(({spent_sql}), 0) + {UNSPENT_PER_BATCHED_AMOUNT} * COALESCE(({held_sql}), 0) <= %s",
        [*waiter_params, *spent_params, *held_params, room],
    )
