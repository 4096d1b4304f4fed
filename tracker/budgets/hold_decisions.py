"""Decides a hold request against the exact balances of its budgets. Nothing here writes to the database."""

from typing import Literal, NamedTuple

from runtab.core.budget import (
    BudgetBalance,
    HoldAmount,
    HoldDecision,
    compute_hold_amount,
    evaluate_hold,
    has_ample_room,
)
from runtab.core.output_cap import compute_output_cost, evaluate_capped_hold
from runtab.core.protocol import Call, HoldRequest, SharedLimit
from runtab.errors import BudgetExceeded
from tracker.accounts.project_lock import ProjectState
from tracker.budgets import shared_limits
from tracker.budgets.hold_queries import HoldContext, query_balance
from tracker.budgets.hold_scopes import HoldScope
from tracker.budgets.models import Budget
from tracker.budgets.partitions import BudgetPartition, query_limits
from tracker.common.timestamps import now_us
from tracker.prices.price_list_cache import get_price_list


class NewHold(NamedTuple):
    """A request that has no hold yet, with what is needed to decide it."""

    request: HoldRequest
    max_amount: HoldAmount
    context: HoldContext
    scope: HoldScope


class Grant(NamedTuple):
    """The hold fits every budget."""

    hold: NewHold
    amount: HoldAmount
    output_tokens: int | None = None  # those in `amount`, if they were chosen to fit
    shortfall: Shortfall | SharedLimitShortfall | None = None  # what the maximum output did not fit


class Shortfall(NamedTuple):
    """The hold does not fit one partition of `budget`. `needed` is in the budget's unit."""

    status: Literal["wait", "refused"]
    budget: Budget
    partition: BudgetPartition
    balance: BudgetBalance
    needed: int


class SharedLimitShortfall(NamedTuple):
    """The hold does not fit a limit in code. `needed` is in the limit's unit."""

    status: Literal["wait", "refused"]
    limit: SharedLimit
    balance: BudgetBalance
    needed: int


def build_min_call(request: HoldRequest) -> Call:
    """Return the requested call with its minimum usage."""
    if min_usage := request["least_usage"]:
        return {**request["call"], "usage": min_usage}
    return request["call"]


def decide_hold(project: ProjectState, hold: NewHold) -> Grant | Shortfall | SharedLimitShortfall | BudgetExceeded:
    """Decide `hold`. An error is returned if a limit on steps is exhausted."""
    balances = []
    for budget, partition in hold.scope.partitions:
        balance = query_balance(project, budget, partition, hold.request, hold.context)
        if not has_ample_room(balance, hold.max_amount):  # reading the amounts that were granted takes a statement
            [limit] = query_limits([(budget, partition)])
            balance = balance._replace(limit=limit)
        balances.append(balance)

    try:
        limit_balances = shared_limits.query_balances(project, hold.request)
    except BudgetExceeded as error:
        return error
    # Limits in code come first, so that no approval is requested for a call that they refuse.
    all_balances = [balance for _, balance in limit_balances] + balances
    status, amount, index, output_tokens = _evaluate_balances(project, hold, all_balances)
    shortfall: Shortfall | SharedLimitShortfall | None = None
    if index >= 0:
        shortfall_status: Literal["wait", "refused"] = "refused" if status == "refused" else "wait"
        balance = all_balances[index]
        needed = amount.get_in_unit(balance.unit)
        if (budget_index := index - len(limit_balances)) >= 0:
            shortfall = Shortfall(shortfall_status, *hold.scope.partitions[budget_index], balance, needed)
        else:
            shortfall = SharedLimitShortfall(shortfall_status, limit_balances[index][0], balance, needed)
    if shortfall and status != "granted":
        return shortfall
    return Grant(hold, amount, output_tokens, shortfall)


def _evaluate_balances(project: ProjectState, hold: NewHold, balances: list[BudgetBalance]) -> HoldDecision:
    request = hold.request
    prices = get_price_list(project)
    if output_cap := request["output_cap"]:
        output_cost = compute_output_cost(request["call"], hold.max_amount, prices, now_us())
        return evaluate_capped_hold(output_cost, output_cap, balances)
    min_amount = compute_hold_amount(build_min_call(request), prices, now_us()).amount
    return evaluate_hold(hold.max_amount, min_amount, balances)
