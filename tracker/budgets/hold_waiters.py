"""Orders waiting calls across processes: a partition records its oldest waiter, and much younger calls wait for it."""

import orjson

from runtab.core.protocol import HoldRequest
from tracker.accounts.project_lock import ProjectState
from tracker.budgets.models import Budget, OldestWaiter
from tracker.budgets.partitions import BudgetPartition
from tracker.common.timestamps import SECOND_US, now_us
from tracker.db import sql

# Calls whose waiting times differ by less than this are unordered. Strict order would waste room between polls.
ORDERING_TOLERANCE_S = 2
WAITER_TTL_US = 2 * SECOND_US  # a waiter that has stopped polling is forgotten after this


def build_precedence_query(
    budget: Budget, partition: BudgetPartition, waited_s: float | None, span_id: str
) -> sql.Fragment:
    """Return a scalar subquery and its parameters, which give 1 if another call must be admitted before `span_id`."""
    if waited_s is None:
        return "0", []
    current_us = now_us()
    return (
        "SELECT 1 FROM budgets_oldestwaiter "
        "WHERE budget_id = %s AND partition_key = %s AND expires_us > %s AND since_us < %s AND span_id <> %s",
        [
            budget.id,
            _encode_partition(partition),
            current_us,
            current_us - int((waited_s + ORDERING_TOLERANCE_S) * SECOND_US),
            span_id,
        ],
    )


def record_waiter(project: ProjectState, budget: Budget, partition: BudgetPartition, request: HoldRequest) -> None:
    """Remember a call that must wait, unless an older one is waiting for the same partition."""
    if not may_be_recorded(request):
        return
    current_us = now_us()
    since_us = current_us - int((request["waited_s"] or 0) * SECOND_US)
    sql.run_query(
        "INSERT INTO budgets_oldestwaiter AS stored (budget_id, partition_key, span_id, since_us, expires_us) "
        "VALUES (%s, %s, %s, %s, %s) ON CONFLICT (budget_id, partition_key) DO UPDATE SET "
        "span_id = excluded.span_id, since_us = excluded.since_us, expires_us = excluded.expires_us "
        "WHERE stored.span_id = excluded.span_id OR stored.since_us > excluded.since_us OR stored.expires_us <= %s",
        [budget.id, _encode_partition(partition), request["id"], since_us, current_us + WAITER_TTL_US, current_us],
    )


def delete_waiter(project: ProjectState, request: HoldRequest) -> None:
    """Forget a call that no longer waits, and every waiter of the project that has expired."""
    if may_be_recorded(request):
        waiters = OldestWaiter.objects.filter(budget__project_id=project.id)
        (waiters.filter(span_id=request["id"]) | waiters.filter(expires_us__lte=now_us())).delete()


def may_be_recorded(request: HoldRequest) -> bool:
    """Return whether the call has waited long enough to be the oldest waiter of a partition."""
    return (request["waited_s"] or 0) > ORDERING_TOLERANCE_S / 2


def _encode_partition(partition: BudgetPartition) -> str:
    return orjson.dumps(tuple(partition)).decode()
