"""Records each ended call in the meters of its run and of the enclosing runs, and reads a run's total."""

from runtab.budgets.enforcer import BudgetEnforcer
from runtab.spend_meter import SpendMeter, Spent
from runtab.step_data import Scope, StepData


def record_spend(enforcer: BudgetEnforcer, step: StepData) -> None:
    """Count the call of an ended step, if it has usage or a cost."""
    call = step.call
    if not call or not ("usage" in call or "cost_usd" in call):
        return
    prices = enforcer.policy_poller.policy.prices
    root_meter = step.scope.root.spend_meter
    if root_meter and root_meter.is_full:
        prices.load()
    scope: Scope | None = step.scope
    with enforcer.local_lock:
        while scope:
            scope.spend_meter = scope.spend_meter or SpendMeter()
            scope.spend_meter.add_call(call, step.start_us, prices.loaded)
            scope = scope.parent


def get_spent(enforcer: BudgetEnforcer, scope: Scope) -> Spent:
    """Return the total of `scope`, at the project's prices if a tracker is attached, else at the catalog's."""
    meter = scope.spend_meter or SpendMeter()
    prices = enforcer.policy_poller.get_cached_policy().prices
    while True:
        with enforcer.local_lock:
            if prices.loaded or not meter.needs_prices:
                return meter.compute_spent(prices.loaded)
        prices.load()  # outside the lock, because it takes about a second
