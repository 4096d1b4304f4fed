"""The SDK's exceptions. A recorded call raises only BudgetExceeded."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from datetime import datetime
    from decimal import Decimal


class BudgetExceeded(Exception):
    """Raised in place of a call that would exceed a budget, or whose run was stopped.

    `reason` is `limit`, `denied`, `timeout`, `busy`, `unpriced`, `outage`, `stopped`, `suspended`, `loop` or
    `rejected`. Amounts are in `unit`: a Decimal for `usd`, an int for `tokens` and `steps`. An attribute that does not
    apply is None.
    """

    # Pickle passes only `message`, and restores the other attributes from `__dict__`, so they all need defaults.
    def __init__(
        self,
        message: str = "",
        *,
        reason: str = "limit",
        budget: str | None = None,
        budget_id: int | None = None,
        unit: str | None = None,
        limit: Decimal | int | None = None,
        spent: Decimal | int | None = None,
        needed: Decimal | int | None = None,
        resets_at: datetime | None = None,
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.budget = budget
        self.budget_id = budget_id
        self.unit = unit
        self.limit = limit
        self.spent = spent
        self.needed = needed
        self.resets_at = resets_at


class CheckpointError(Exception):
    """Raised when a run begins, if its checkpoint is in use, is damaged or cannot be opened."""


def find_budget_exceeded(error: BaseException | None) -> BudgetExceeded | None:
    """Return the BudgetExceeded that `error` is, was caused by, or contains as an exception group."""
    pending = [error]
    visited_ids = set()
    while pending:
        candidate = pending.pop()
        if candidate is None or id(candidate) in visited_ids:
            continue
        if isinstance(candidate, BudgetExceeded):
            return candidate
        visited_ids.add(id(candidate))
        pending.append(candidate.__cause__)
        if isinstance(candidate, BaseExceptionGroup):
            pending.extend(candidate.exceptions)
    return None
