"""A paid step's hold on the limits in code."""

from time import time_ns
from typing import TYPE_CHECKING

from runtab.budgets.denial import Delay, OutputLimit
from runtab.budgets.enforcer import BudgetEnforcer
from runtab.budgets.io_driver import OperationGenerator
from runtab.budgets.policy import LazyPriceList
from runtab.core import budget_errors
from runtab.core.budget import (
    BudgetBalance,
    HoldAmount,
    HoldDecision,
    PricedAmount,
    compute_hold_amount,
    evaluate_hold,
    has_ample_room,
)
from runtab.core.estimation import UsageBounds, UsageEstimate, explain_rejection
from runtab.core.output_cap import OutputCost, compute_needed_for_output, compute_output_cost, evaluate_capped_hold
from runtab.internal_errors import suppress_internal_errors
from runtab.local_limits import LocalLimits
from runtab.step_data import StepData

if TYPE_CHECKING:
    from runtab.core.pricing.price_list import PriceList
    from runtab.core.protocol import Call


class LocalHold:
    def __init__(self, enforcer: BudgetEnforcer, step: StepData, limits: LocalLimits) -> None:
        self.amount: HoldAmount | None = None  # None unless it is held
        self.output_limit: OutputLimit | None = None
        self._enforcer = enforcer
        self._step = step
        self._limits = limits
        self._price_list: PriceList | None = None
        self._capped_call: Call | None = None  # the maximum usage, if a hold for less output is acceptable
        self._is_expired = False  # whether `amount` has been charged in place of the hold

    def acquire(
        self, prices: LazyPriceList, estimate: UsageEstimate, bounds: UsageBounds, stream_ids: list[str]
    ) -> OperationGenerator[Delay | None]:
        """Hold the step's maximum usage on every limit or on none. Raise BudgetExceeded if it can never fit.

        `stream_ids` are the open streams of the caller, whose holds it must not wait for.
        """
        step = self._step
        limits = self._limits.spend_limits
        usd_limits = [limit for limit in limits if limit.unit == "usd"]
        if usd_limits and "model" in estimate.call:
            if prices.loaded is None:
                yield prices.load
            self._price_list = prices.loaded
        max_amount, is_priced = self._compute_amount(bounds.max_call)
        if usd_limits and not is_priced:
            raise budget_errors.make_unpriced_error(str(usd_limits[0]), step.name)
        if bounds.output_cap:
            self._capped_call = bounds.max_call
        committed_ids = {*stream_ids, *[ancestor.id for ancestor in step.iter_ancestors()]}

        with self._enforcer.local_lock, self._limits.synchronize():
            balances = [limit.get_balance(committed_ids) for limit in limits]
            decision = self._evaluate(bounds, max_amount, balances)
            if decision.status == "granted":
                self._limits.add_hold(step.id, decision.amount, is_tool=step.kind == "tool")
                self.amount = decision.amount
        self.output_limit = None
        if decision.blocking_index < 0:
            return None

        limit = limits[decision.blocking_index]
        balance = balances[decision.blocking_index]
        needed = decision.amount.get_in_unit(balance.unit)
        if decision.status == "wait":
            return Delay("wait", budget_errors.make_limit_error(str(limit), balance, needed, "busy"), queue_key=limit)
        error = budget_errors.make_limit_error(str(limit), balance, needed)
        if decision.status == "granted":
            self.output_limit = OutputLimit(decision.output_tokens or 0, error)
            return None
        now_us = time_ns() // 1000
        needed_for_output = compute_needed_for_output(bounds.min_call, needed, balance.unit, self._price_list, now_us)
        raise explain_rejection(error, estimate, bounds, needed_for_output)

    def reduce_output(self, output_tokens: int) -> None:
        """Shrink the hold, because the tracker has granted only `output_tokens`."""
        if call := self._capped_call:
            output_cost = self._compute_output_cost(call, self._compute_amount(call).amount)
            self.amount = output_cost.compute_amount(output_tokens)
            with self._enforcer.local_lock, self._limits.synchronize():
                self._limits.add_hold(self._step.id, self.amount, is_tool=False)

    def expire(self) -> None:
        """Charge the whole hold, so that no call waits for it. `settle` corrects the charge."""
        with self._enforcer.local_lock:
            if self.amount is not None and not self._is_expired:
                self._is_expired = True
                self._limits.settle_hold(self._step.id, self.amount)

    def settle(self) -> None:
        """Replace the hold by the ended step's cost. If that is unknown, the whole hold is charged."""
        if self.amount is None:
            return
        call = self._step.call
        charged = self.amount if call else HoldAmount()
        with suppress_internal_errors:
            if call and ("usage" in call or "cost_usd" in call):
                amount, is_priced = self._compute_amount(call)
                charged = amount if is_priced else HoldAmount(charged.cost_nanos, amount.tokens)
        self._release(charged)

    def cancel(self) -> None:
        if self.amount is not None:
            self._release(HoldAmount())

    def charge_sibling(self, sibling: StepData) -> None:
        """Count the spend of a step that had no hold of its own."""
        if self.amount is not None and sibling.call:
            amount = self._compute_amount(sibling.call).amount
            with self._enforcer.local_lock:
                self._limits.settle_hold(sibling.id, amount)

    def _evaluate(self, bounds: UsageBounds, max_amount: HoldAmount, balances: list[BudgetBalance]) -> HoldDecision:
        # A hold can take half of what is free, so with that much room no smaller hold needs to be priced.
        if all(has_ample_room(balance, max_amount) for balance in balances):
            return HoldDecision("granted", max_amount)
        if bounds.output_cap:
            output_cost = self._compute_output_cost(bounds.max_call, max_amount)
            return evaluate_capped_hold(output_cost, bounds.output_cap, balances)
        is_reducible = bounds.min_call is not bounds.max_call
        min_amount = self._compute_amount(bounds.min_call).amount if is_reducible else max_amount
        return evaluate_hold(max_amount, min_amount, balances)

    def _compute_output_cost(self, call: Call, max_amount: HoldAmount) -> OutputCost:
        return compute_output_cost(call, max_amount, self._price_list, time_ns() // 1000)

    def _release(self, charged: HoldAmount) -> None:
        with self._enforcer.local_lock:
            if self._is_expired and self.amount:
                charged = HoldAmount(charged.cost_nanos - self.amount.cost_nanos, charged.tokens - self.amount.tokens)
            self.amount = None
            self._limits.settle_hold(self._step.id, charged)

    def _compute_amount(self, call: Call) -> PricedAmount:
        return compute_hold_amount(call, self._price_list, time_ns() // 1000)
