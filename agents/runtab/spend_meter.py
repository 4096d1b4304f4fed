"""Sums the cost and tokens of a run's ended calls, for `run.spent`."""

from collections.abc import Callable
from decimal import Decimal
from typing import TYPE_CHECKING, NamedTuple

from runtab.core.budget import compute_hold_amount
from runtab.core.money import to_usd

if TYPE_CHECKING:
    from runtab.core.pricing.price_list import PriceList
    from runtab.core.protocol import Call

# Calls are priced when the total is read, because loading the catalog is slow. Past this many, each is priced at once.
MAX_PENDING_CALLS = 10_000


class Spent(NamedTuple):
    """What a run's ended calls have used, including those of its sub-agents."""

    usd: Decimal
    tokens: int  # input plus output
    input_tokens: int
    output_tokens: int
    unpriced_calls: int  # their cost is missing from `usd`
    estimated_calls: int  # their usage was not reported in full


class SpendMeter:
    """The calls of one scope. The caller must serialize access to it."""

    def __init__(self) -> None:
        self._pending_calls: list[tuple[Call, int]] = []
        self._cost_nanos = 0
        self._input_tokens = 0
        self._output_tokens = 0
        self._unpriced_count = 0
        self._estimated_count = 0

    def __reduce__(self) -> tuple[Callable[[], SpendMeter], tuple[()]]:
        """Pickle as an empty meter: a process that receives a run counts only its own calls."""
        return SpendMeter, ()

    @property
    def needs_prices(self) -> bool:
        return any("cost_usd" not in call for call, _ in reversed(self._pending_calls))

    @property
    def is_full(self) -> bool:
        return len(self._pending_calls) >= MAX_PENDING_CALLS

    def add_call(self, call: Call, at_us: int, prices: PriceList | None) -> None:
        """Count a call that was billed at `at_us`. With `prices`, a full meter prices it instead of storing it."""
        if prices and self.is_full:
            self._price_call(call, at_us, prices)
        else:
            self._pending_calls.append((call, at_us))

    def compute_spent(self, prices: PriceList | None) -> Spent:
        """Return the total. Without `prices`, a call that has no stated cost counts as unpriced."""
        while self._pending_calls:
            self._price_call(*self._pending_calls.pop(), prices)
        return Spent(
            usd=Decimal(to_usd(self._cost_nanos)),
            tokens=self._input_tokens + self._output_tokens,
            input_tokens=self._input_tokens,
            output_tokens=self._output_tokens,
            unpriced_calls=self._unpriced_count,
            estimated_calls=self._estimated_count,
        )

    def _price_call(self, call: Call, at_us: int, prices: PriceList | None) -> None:
        amount, is_priced = compute_hold_amount(call, prices, at_us)
        usage = call.get("usage", {})
        self._cost_nanos += amount.cost_nanos
        self._input_tokens += usage.get("input_tokens", 0)
        self._output_tokens += usage.get("output_tokens", 0)
        self._unpriced_count += not is_priced
        self._estimated_count += call.get("estimated", False)
