"""Formats hold decisions as protocol responses."""

from runtab.core import budget_errors
from runtab.core.budget import HoldAmount
from runtab.core.money import to_usd
from runtab.core.output_cap import compute_needed_for_output
from runtab.core.protocol import HoldRequest, HoldResponse, HoldStatus
from tracker.accounts.project_lock import ProjectState
from tracker.budgets.hold_decisions import Grant, SharedLimitShortfall, Shortfall, build_min_call
from tracker.budgets.models import Approval
from tracker.budgets.partitions import get_reset_time_us
from tracker.common.amount_parser import serialize_amount
from tracker.common.timestamps import now_us, to_datetime
from tracker.prices.price_list_cache import get_price_list


def build_granted_response(request: HoldRequest, amount: HoldAmount, can_batch: bool = False) -> HoldResponse:
    response: HoldResponse = {"status": "granted", "cost_usd": to_usd(amount.cost_nanos), "tokens": amount.tokens}
    if request["output_cap"]:
        response["output_tokens"] = amount.tokens - request["call"].get("usage", {}).get("input_tokens", 0)
    if can_batch:
        response["can_batch"] = True
    return response


def build_new_hold_response(project: ProjectState, grant: Grant) -> HoldResponse:
    """Return the response for `grant`. If its output was reduced, the response also describes the tightest budget."""
    request = grant.hold.request
    response = build_granted_response(request, grant.amount)
    if grant.shortfall is None:
        return response
    if isinstance(grant.shortfall, SharedLimitShortfall):
        explanation = build_shared_limit_response(grant.shortfall)
    else:
        explanation = build_shortfall_response(project, request, grant.shortfall, approval=None)
    message = f"The budget of {explanation['budget']} has room for only {grant.output_tokens:,} output tokens."
    return {**explanation, **response, "reason": "limit", "message": message}


def build_shared_limit_response(shortfall: SharedLimitShortfall) -> HoldResponse:
    limit = shortfall.limit
    description = budget_errors.describe_local_limit(limit["agent"], limit["unit"], limit["amount"])
    reason = "busy" if shortfall.status == "wait" else "limit"
    error = budget_errors.make_limit_error(description, shortfall.balance, shortfall.needed, reason)
    return budget_errors.to_hold_response(shortfall.status, error)


def build_shortfall_response(
    project: ProjectState, request: HoldRequest, shortfall: Shortfall, approval: Approval | None
) -> HoldResponse:
    """Return the response for a hold that does not fit. `approval` is set if a `pause` budget is exhausted."""
    budget = shortfall.budget
    status, reason = _get_status_and_reason(shortfall, approval)
    resets_us = get_reset_time_us(budget, shortfall.partition, project.zone)
    resets_at = to_datetime(resets_us, project.zone) if resets_us else None
    error = budget_errors.make_limit_error(str(budget), shortfall.balance, shortfall.needed, reason, resets_at)
    error.budget_id = budget.id

    response = budget_errors.to_hold_response(status, error)
    if approval:
        response["approval_id"] = approval.id
    min_call = build_min_call(request)
    if status == "refused" and min_call.get("usage"):
        for_output = compute_needed_for_output(
            min_call, shortfall.needed, budget.unit, get_price_list(project), now_us()
        )
        response["needed_for_output"] = serialize_amount(for_output, budget.unit)
    return response


def _get_status_and_reason(shortfall: Shortfall, approval: Approval | None) -> tuple[HoldStatus, str]:
    if shortfall.status == "wait":
        return "wait", "busy"
    if approval is None:
        return "refused", "limit"
    if approval.status == Approval.Status.PENDING:
        return "paused", "limit"
    if approval.status == Approval.Status.DENIED:
        return "refused", "denied"
    return "refused", "timeout"
