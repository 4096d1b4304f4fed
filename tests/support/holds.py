"""Helpers for the native protocol's holds, for the steps that `tests.support.steps` builds."""

from tracker.budgets import server_heartbeat
from tracker.ledger import expiry

TICK_S = 4  # shorter than the gap that starts a new range of server heartbeats


def build_hold_request(step, **fields):
    """Return a request for exactly the usage that the finished `step` will report."""
    step_fields = {name: step[name] for name in ("trace_id", "id", "parent_id", "kind", "call", "user") if name in step}
    return {**step_fields, "agent": step.get("agent", "bot"), **fields}


def request_hold(api, step, **fields):
    return api.post("/holds", build_hold_request(step, **fields))


def build_hold_keys(*steps):
    return {"holds": [{"trace_id": step["trace_id"], "id": step["id"]} for step in steps]}


def advance_tracker_clock(api, clock, seconds, renewing=()):
    """Advance `clock` with the server heartbeat and the expiry job running, renewing the holds of `renewing`."""
    for _ in range(seconds // TICK_S):
        clock.shift(TICK_S)
        if renewing:
            api.post("/holds/renew", build_hold_keys(*renewing))
        server_heartbeat.record_heartbeat()
        expiry.expire_holds_and_approvals()


def create_blocking_budget(api, usd=None, **fields):
    """Create a budget, by default daily with the action `stop`, and return its id."""
    return api.post("/budgets", {"period": "day", "action": "stop", "limit_usd": usd, **fields})["id"]


def get_balance(api, budget_id):
    budget = api.get(f"/budgets/{budget_id}")
    return {"spent": budget["spent"], "held": budget["held"]}
