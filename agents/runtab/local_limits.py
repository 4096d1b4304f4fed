"""Limits in code: `budget_usd`, `budget_tokens` and `max_steps`, counted without a tracker.

These classes only do the accounting. Callers hold `BudgetEnforcer.local_lock`, and read and write a balance inside
one `LocalLimits.synchronize`, which does nothing until the limits are shared with a child process.
"""

import os
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from decimal import Decimal
from typing import TYPE_CHECKING, NamedTuple

from runtab import limit_file
from runtab.core import budget_errors
from runtab.core.budget import BudgetBalance, HoldAmount
from runtab.core.money import to_usd
from runtab.errors import BudgetExceeded
from runtab.internal_errors import logger

if TYPE_CHECKING:
    from runtab.core.protocol import SharedLimit

_NO_LOCK = nullcontext()


class Remaining(NamedTuple):
    """What the tightest limit in code has left, less the holds of calls in flight. None where there is no limit."""

    usd: Decimal | None = None
    tokens: int | None = None
    steps: int | None = None


class _HeldAmount(NamedTuple):
    amount: int
    is_tool: bool
    process_id: int


class LocalLimit:
    """One limit in one unit, which covers an agent's step and all of its descendants."""

    def __init__(self, agent: str, unit: str, amount: int) -> None:
        self.agent = agent
        self.unit = unit
        self.amount = amount
        self.spent = 0
        self.holds: dict[str, _HeldAmount] = {}  # by step id
        self.published: SharedLimit | None = None  # set once the tracker counts this limit too
        self.file_path = ""  # set once the limit is shared
        self._locking_process_id = 0  # set while this process has locked the file

    def __str__(self) -> str:
        return budget_errors.describe_local_limit(self.agent, self.unit, self.amount)

    def get_balance(self, ancestor_ids: Collection[str] = ()) -> BudgetBalance:
        """Return the balance for a call inside the steps `ancestor_ids`, whose holds it must not wait for."""
        if not self.holds:
            return BudgetBalance(self.unit, self.amount, self.spent, 0)
        self._charge_orphaned_holds()
        holds = self.holds.copy()  # the garbage collector can end a step during the iteration
        committed = sum(holds[step_id].amount for step_id in ancestor_ids if step_id in holds)
        if committed:  # a tool's price is never refunded, and that tool may be waiting for this call's ancestor
            committed += sum(
                hold.amount for step_id, hold in holds.items() if hold.is_tool and step_id not in ancestor_ids
            )
        held = sum(hold.amount for hold in holds.values())
        return BudgetBalance(self.unit, self.amount, spent=self.spent + committed, held=held - committed)

    def share(self) -> None:
        """Move the balance to a file, which every copy of this limit then uses. If that fails, exhaust the limit."""
        if self.file_path:
            return
        try:
            self.file_path = limit_file.create_limit_file(owner=self)
            with self.synchronize():
                pass
        except OSError as error:
            self.file_path = ""
            self.spent = max(self.spent, self.amount)
            logger.warning("runtab cannot share %s with a child process (%s), so it is exhausted.", self, error)

    @contextmanager
    def synchronize(self) -> Iterator[None]:
        """Lock and read the file of a shared limit, and write it when the block ends. It is reentrant."""
        if self._locking_process_id == os.getpid():
            yield
            return
        with limit_file.open_locked(self.file_path) as file:
            if state := limit_file.read_state(file):
                self.spent = int(state["spent"])
                self.holds = {step_id: _HeldAmount(*hold) for step_id, hold in state["holds"].items()}
            self._locking_process_id = os.getpid()
            try:
                yield
            finally:
                self._locking_process_id = 0
                # `spent` is text, because orjson supports only 64-bit integers.
                limit_file.write_state(file, {"spent": str(self.spent), "holds": self.holds})

    def _charge_orphaned_holds(self) -> None:
        """Charge the holds that will never be settled here: a dead process's, or an unshared limit's before a fork."""
        process_id = os.getpid()
        for step_id, hold in self.holds.copy().items():
            if hold.process_id != process_id and not (self.file_path and limit_file.is_process_alive(hold.process_id)):
                self.spent += hold.amount
                self.holds.pop(step_id, None)


class LocalLimits:
    """The limits of one scope, followed by those of each enclosing scope."""

    __slots__ = ("spend_limits", "step_limits")

    def __init__(self, agent: str, amount_by_unit: dict[str, int], enclosing: LocalLimits | None) -> None:
        limits = [LocalLimit(agent, unit, amount) for unit, amount in amount_by_unit.items()]
        if enclosing:
            limits += enclosing.spend_limits + enclosing.step_limits
        self.spend_limits: list[LocalLimit] = [limit for limit in limits if limit.unit != "steps"]
        self.step_limits: list[LocalLimit] = [limit for limit in limits if limit.unit == "steps"]

    def combine(self, enclosing: LocalLimits) -> LocalLimits:
        """Return these limits, followed by those of `enclosing`."""
        combined = LocalLimits("", {}, self)
        combined.spend_limits += enclosing.spend_limits
        combined.step_limits += enclosing.step_limits
        return combined

    def list_published(self) -> list[SharedLimit]:
        return [limit.published for limit in self.spend_limits + self.step_limits if limit.published]

    def share(self) -> None:
        for limit in self.spend_limits + self.step_limits:
            limit.share()

    def synchronize(self) -> AbstractContextManager[object]:
        """Return a context manager inside which no other process can change these limits."""
        shared_limits = [limit for limit in self.spend_limits + self.step_limits if limit.file_path]
        return _synchronize_limits(shared_limits) if shared_limits else _NO_LOCK

    def count_step(self) -> BudgetExceeded | None:
        """Count one step against every step limit. If one is exhausted, count nothing and return the error."""
        with self.synchronize():
            for limit in self.step_limits:
                if limit.spent >= limit.amount:
                    return budget_errors.make_limit_error(str(limit), limit.get_balance(), needed=1)
            for limit in self.step_limits:
                limit.spent += 1
            return None

    def uncount_step(self) -> None:
        with self.synchronize():
            for limit in self.step_limits:
                limit.spent -= 1

    def add_hold(self, step_id: str, amount: HoldAmount, is_tool: bool) -> None:
        for limit in self.spend_limits:
            limit.holds[step_id] = _HeldAmount(amount.get_in_unit(limit.unit), is_tool, os.getpid())

    def settle_hold(self, step_id: str, charged: HoldAmount) -> None:
        """Add `charged` to the spend, and remove the step's hold if it has one."""
        with self.synchronize():
            for limit in self.spend_limits:
                limit.spent += charged.get_in_unit(limit.unit)
                limit.holds.pop(step_id, None)

    def get_remaining(self) -> Remaining:
        remaining_by_unit: dict[str, int] = {}
        with self.synchronize():
            balances = [limit.get_balance() for limit in self.spend_limits + self.step_limits]
        for balance in balances:
            available = max(0, balance.limit - balance.spent - balance.held)
            remaining_by_unit[balance.unit] = min(available, remaining_by_unit.get(balance.unit, available))
        nanos = remaining_by_unit.get("usd")
        return Remaining(
            usd=None if nanos is None else Decimal(to_usd(nanos)),
            tokens=remaining_by_unit.get("tokens"),
            steps=remaining_by_unit.get("steps"),
        )


@contextmanager
def _synchronize_limits(limits: list[LocalLimit]) -> Iterator[None]:
    """Lock the files in the order of their paths, so that two processes cannot deadlock."""
    with ExitStack() as stack:
        for limit in sorted(limits, key=lambda limit: limit.file_path):
            stack.enter_context(limit.synchronize())
        yield
