"""Limits in code whose run continues in other processes. A hold request states each limit, and the tracker counts."""

from collections import defaultdict
from collections.abc import Iterable

import orjson

from runtab.core import budget_errors
from runtab.core.budget import BudgetBalance, HoldAmount
from runtab.core.protocol import HoldRequest, RunContext, SharedLimit
from runtab.errors import BudgetExceeded
from tracker.accounts.project_lock import LockedProject, ProjectState
from tracker.budgets.models import Hold, PublishedContext, SharedLimitCounter
from tracker.db import bulk
from tracker.db.transactions import write_transaction
from tracker.runs.totals import Totals

_KEY_COLUMNS = ("project_id", "trace_id", "limit_id")
_AMOUNT_COLUMNS = ("cost_nanos", "tokens", "steps")


def query_balances(project: ProjectState, request: HoldRequest) -> list[tuple[SharedLimit, BudgetBalance]]:
    """Return the balance of each of the request's `limits` that is in dollars or tokens.

    Raises BudgetExceeded if a limit on steps is exhausted.
    """
    if not request["limits"]:
        return []
    trace_id = request["trace_id"]
    keys = {(project.id, trace_id, limit["id"]) for limit in request["limits"]}
    rows = bulk.select_by_keys(SharedLimitCounter, ("limit_id", *_AMOUNT_COLUMNS), _KEY_COLUMNS, keys)
    spent_by_id = {limit_id: (HoldAmount(cost_nanos, tokens), steps) for limit_id, cost_nanos, tokens, steps in rows}
    run_holds = list(Hold.objects.filter(project_id=project.id, trace_id=trace_id).defer("step_json"))
    committed_ids = {*request["ancestors"], *request["open_streams"]}

    balances = []
    for limit in request["limits"]:
        unit = limit["unit"]
        holds = [hold for hold in run_holds if limit["id"] in hold.limit_ids.split()]
        settled_amount, settled_steps = spent_by_id.get(limit["id"], (HoldAmount(), 0))
        if unit == "steps":
            balance = BudgetBalance(unit, limit["amount"], limit["spent"] + settled_steps + len(holds), held=0)
            if balance.spent >= balance.limit:
                raise _make_step_limit_error(limit, balance)
            continue
        spent = limit["spent"] + settled_amount.get_in_unit(unit)
        held = 0
        for hold in holds:
            amount = HoldAmount(hold.cost_nanos, hold.tokens).get_in_unit(unit)
            if hold.span_id in committed_ids or (request["ancestors"] and hold.kind == Hold.Kind.TOOL):
                spent += amount
            else:
                held += amount
        balances.append((limit, BudgetBalance(unit, limit["amount"], spent, held)))
    return balances


def add_spend(project: LockedProject, settled_calls: Iterable[tuple[str, str, Totals]]) -> None:
    """Count settled calls, each given as its trace id, the `limit_ids` of its hold, and its totals."""
    totals_by_key: defaultdict[tuple[int, str, str], list[Totals]] = defaultdict(list)
    for trace_id, limit_ids, totals in settled_calls:
        for limit_id in limit_ids.split():
            totals_by_key[project.id, trace_id, limit_id].append(totals)
    rows = [
        (*key, sum(totals.cost_nanos for totals in calls), sum(totals.tokens for totals in calls), len(calls))
        for key, calls in totals_by_key.items()
    ]
    bulk.increment_rows(SharedLimitCounter, _KEY_COLUMNS, _AMOUNT_COLUMNS, rows)


def publish_context(project_id: int, trace_id: str, span_id: str, context: RunContext) -> None:
    """Store what a process that continues the run from this step must enforce. The first version is kept."""
    with write_transaction(is_urgent=True):
        row = (project_id, trace_id, span_id, orjson.dumps(context).decode())
        bulk.insert_missing_rows(PublishedContext, ("project_id", "trace_id", "span_id", "context_json"), [row])


def find_context(project_id: int, trace_id: str, span_id: str) -> RunContext:
    """Return the context that was published for the step, or an empty one."""
    stored = PublishedContext.objects.filter(project_id=project_id, trace_id=trace_id, span_id=span_id).first()
    context: RunContext = orjson.loads(stored.context_json) if stored else {"agents": [], "limits": []}
    return context


def _make_step_limit_error(limit: SharedLimit, balance: BudgetBalance) -> BudgetExceeded:
    description = budget_errors.describe_local_limit(limit["agent"], "steps", limit["amount"])
    return budget_errors.make_limit_error(description, balance, needed=1)
