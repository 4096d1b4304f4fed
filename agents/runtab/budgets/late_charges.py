"""Charges the limits in code for spend that becomes known with no hold: job results, and unrequested responses."""

from collections import OrderedDict
from collections.abc import Iterable
from time import time_ns
from typing import TYPE_CHECKING, NamedTuple

from runtab.budgets.enforcer import BudgetEnforcer
from runtab.core.budget import HoldAmount, compute_hold_amount
from runtab.local_limits import LocalLimits

if TYPE_CHECKING:
    from runtab.core.protocol import Call

MAX_PENDING_JOBS = 10_000


class _PendingJob(NamedTuple):
    limits: LocalLimits | None
    estimated_call: Call


class PendingJobs:
    """The jobs that this process has started, and whose results it has not seen."""

    def __init__(self, enforcer: BudgetEnforcer) -> None:
        self._enforcer = enforcer
        self._jobs: OrderedDict[str, _PendingJob] = OrderedDict()

    def __contains__(self, job_id: str) -> bool:
        return job_id in self._jobs

    def add_job(self, job_id: str, limits: LocalLimits | None, estimated_call: Call) -> None:
        self._jobs[job_id] = _PendingJob(limits, estimated_call)
        if len(self._jobs) > MAX_PENDING_JOBS:
            self._jobs.popitem(last=False)

    def rename_job(self, job_id: str, new_job_id: str) -> None:
        if job := self._jobs.pop(job_id, None):
            self._jobs[new_job_id] = job

    def settle_job(self, job_id: str, calls: Iterable[Call]) -> None:
        """Replace the job's estimate by `calls` on the limits that it was started under."""
        if job := self._jobs.pop(job_id, None):
            charge_limits(self._enforcer, job.limits, calls, refunded_call=job.estimated_call)


def charge_limits(
    enforcer: BudgetEnforcer, limits: LocalLimits | None, calls: Iterable[Call], refunded_call: Call | None = None
) -> None:
    """Add the amount of `calls` to `limits`, less that of `refunded_call`. No cost is refunded if one is unpriced."""
    if limits is None or not limits.spend_limits:
        return
    prices = enforcer.policy_poller.get_cached_policy().prices
    if any(limit.unit == "usd" for limit in limits.spend_limits):
        prices.load()
    now_us = time_ns() // 1000
    amounts = [compute_hold_amount(call, prices.loaded, now_us) for call in calls]
    refund = compute_hold_amount(refunded_call, prices.loaded, now_us).amount if refunded_call else HoldAmount()
    cost_nanos = sum(priced.amount.cost_nanos for priced in amounts) - refund.cost_nanos
    if not all(priced.is_priced for priced in amounts):
        cost_nanos = max(cost_nanos, 0)
    tokens = sum(priced.amount.tokens for priced in amounts) - refund.tokens
    with enforcer.local_lock:
        limits.settle_hold("", HoldAmount(cost_nanos, tokens))
