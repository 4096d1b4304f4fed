"""What the earlier attempts of a run spent, which its limits in code must count and which replay saves."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import TYPE_CHECKING

from runtab.client import get_client
from runtab.core.budget import HoldAmount, compute_hold_amount
from runtab.local_limits import LocalLimit
from runtab.step_data import Scope

if TYPE_CHECKING:
    from runtab.core.protocol import Call


class EarlierSpend:
    def __init__(self) -> None:
        self._calls_by_step_id: dict[str, tuple[Call, int]] = {}  # with the time of each
        self._totals_by_unit: dict[str, tuple[int, int]] = {}  # with the number of steps that each includes

    def set_call(self, step_id: str, call: Call, start_us: int) -> None:
        """Store a step's hold, or the usage that replaces it. A step that died with its process keeps its hold."""
        self._calls_by_step_id[step_id] = call, start_us

    def set_total(self, unit: str, amount: int) -> None:
        """Store what a limit in `unit` had counted when an attempt ended, which includes child processes."""
        self._totals_by_unit[unit] = amount, len(self._calls_by_step_id)

    def compute_amount(self, step_ids: Iterable[str], is_cost_needed: bool) -> HoldAmount:
        """Return the total of `step_ids`. Unless `is_cost_needed`, the price list is not loaded."""
        calls = [self._calls_by_step_id[step_id] for step_id in step_ids if step_id in self._calls_by_step_id]
        prices = get_client().budgets.policy_poller.get_cached_policy().prices
        if is_cost_needed and any("model" in call for call, _ in calls):
            prices.load()
        amounts = [compute_hold_amount(call, prices.loaded, start_us).amount for call, start_us in calls]
        return HoldAmount(sum(amount.cost_nanos for amount in amounts), sum(amount.tokens for amount in amounts))

    def charge_limits(self, limits: list[LocalLimit], step_ids: list[str] | None = None) -> None:
        """Add the total of `step_ids`, by default that of the earlier attempts, to the spend limits `limits`."""
        for limit in limits:
            total, step_count = self._totals_by_unit.get(limit.unit, (0, 0)) if step_ids is None else (0, 0)
            charged_ids = list(self._calls_by_step_id)[step_count:] if step_ids is None else step_ids
            total += self.compute_amount(charged_ids, is_cost_needed=limit.unit == "usd").get_in_unit(limit.unit)
            with get_client().budgets.local_lock, limit.synchronize() if limit.file_path else nullcontext():
                limit.spent += total


def list_own_spend_limits(scope: Scope) -> list[LocalLimit]:
    """Omit the limits of an enclosing run, here or in another process. The earlier attempts were not under those."""
    enclosing_limits = scope.parent.limits.spend_limits if scope.parent and scope.parent.limits else []
    limits = scope.limits.spend_limits if scope.limits else []
    return [limit for limit in limits if not (limit in enclosing_limits or limit.published)]


def read_shared_totals(limits: list[LocalLimit]) -> dict[str, str]:
    """Return what is spent or held, by unit, under each of `limits` that child processes share."""
    totals = {}
    for limit in limits:
        if limit.file_path:
            with get_client().budgets.local_lock, limit.synchronize():
                balance = limit.get_balance()
            totals[limit.unit] = str(balance.spent + balance.held)  # orjson supports only 64-bit integers
    return totals
