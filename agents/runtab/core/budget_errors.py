"""Builds `BudgetExceeded` errors, and converts them to and from hold responses.

The tracker and in-process limits share these functions, so both report a rejection with the same message.
"""

from copy import copy
from datetime import datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Literal

from runtab.core.budget import BudgetBalance
from runtab.core.money import format_amount, format_usd, to_usd
from runtab.errors import BudgetExceeded

if TYPE_CHECKING:
    from runtab.core.protocol import HoldResponse, HoldStatus

type CapState = Literal["sent", "absent", "ineffective"]

_ADVICE_BY_CAP_STATE = {
    "sent": "Lower the cap, or",
    "absent": "Set a lower cap, or",
    "ineffective": "No cap limits this model's output. Raise the limit, or",
}
_PARAMETER_BY_UNIT = {"usd": "budget_usd", "tokens": "budget_tokens", "steps": "max_steps"}
_LIMIT_REASON_DETAILS = {
    "busy": "The call timed out waiting for other calls to release their holds.",
    "denied": "An admin denied the approval request.",
    "timeout": "The call was paused, and its approval request timed out.",
}
_CONTINUE_ADVICE = "To make paid calls regardless, set RUNTAB_ON_OUTAGE=continue."
_STOP_MESSAGES = {
    "stopped": "This run was stopped from the tracker.",
    "loop": "This run was stopped because it kept repeating the same tool calls with the same results.",
    "suspended": "The agent {agent} is suspended.",
}


def describe_local_limit(agent: str, unit: str, amount: int) -> str:
    return f"{format_amount(amount, unit)} ({_PARAMETER_BY_UNIT[unit]}) for {agent}"


def make_limit_error(
    budget: str, balance: BudgetBalance, needed: int, reason: str = "limit", resets_at: datetime | None = None
) -> BudgetExceeded:
    """Return the error for a call that needs more than `balance` allows. `budget` is the budget's description."""
    unit = balance.unit
    sentences = [
        f"The budget of {budget} cannot cover this call: {format_amount(balance.spent, unit)} of "
        f"{format_amount(balance.limit, unit)} is spent, and it needs {format_amount(needed, unit)}."
    ]
    if reason != "limit":
        sentences.append(_LIMIT_REASON_DETAILS[reason])
    if resets_at:
        sentences.append(f"It resets at {resets_at:%Y-%m-%d %H:%M %Z}.")
    return BudgetExceeded(
        " ".join(sentences),
        reason=reason,
        budget=budget,
        unit=unit,
        limit=_to_public_amount(balance.limit, unit),
        spent=_to_public_amount(balance.spent, unit),
        needed=_to_public_amount(needed, unit),
        resets_at=resets_at,
    )


def make_unpriced_error(budget: str, model: str) -> BudgetExceeded:
    """Return the error for a call to an unpriced `model`, or to an unreadable endpoint, under a dollar budget."""
    if model.startswith(("POST /", "WebSocket /")):
        message = (
            f"runtab cannot read the cost of {model}, so the budget of {budget} cannot count it. To price it, make "
            "the call inside runtab.model_call(name, max_cost_usd=...), or inside a tool that has a cost_usd."
        )
        return BudgetExceeded(message, reason="unpriced", budget=budget, unit="usd")
    message = (
        f"The model {model} has no price, so the budget of {budget} cannot count it. Give it a price or an alias "
        "on the tracker's Prices page, pass max_cost_usd to model_call, or set the limit in tokens."
    )
    return BudgetExceeded(message, reason="unpriced", budget=budget, unit="usd")


def make_stop_error(reason: str, agent: str = "") -> BudgetExceeded:
    """Return the error for `reason`: `stopped`, `loop`, or `suspended`, which names `agent`."""
    return BudgetExceeded(_STOP_MESSAGES[reason].format(agent=agent), reason=reason)


def make_outage_error(cause: str) -> BudgetExceeded:
    message = f"A budget covers this call, and the hold request to the tracker failed: {cause}"
    return BudgetExceeded(message, reason="outage")


def make_unknown_policy_error(cause: str) -> BudgetExceeded:
    message = f"runtab cannot tell which budgets cover this call, because {cause}. {_CONTINUE_ADVICE}"
    return BudgetExceeded(message, reason="outage")


def make_unknown_limits_error() -> BudgetExceeded:
    return make_unknown_policy_error(
        "the tracker has not returned the limits in code of the run that this one continues"
    )


def make_internal_error(error: Exception) -> BudgetExceeded:
    message = f"runtab could not check this call against its budgets, because of an internal {type(error).__name__}."
    return BudgetExceeded(f"{message} {_CONTINUE_ADVICE}", reason="outage")


def make_truncation_error(cause: BudgetExceeded, cap_tokens: int) -> BudgetExceeded:
    """Return the error for a reply that reached the cap that runtab set. `cause` describes the tightest budget."""
    budget = f"The budget of {cause.budget}" if cause.budget else "A budget"
    error = copy(cause)
    error.args = (
        f"{budget} left room for an output cap of only {cap_tokens:,} tokens, and the reply was truncated at that cap. "
        "The call is billed. Raise the limit, or set your own output cap.",
    )
    return error


def append_hidden_input_hint(error: BudgetExceeded, input_tokens: int) -> None:
    error.args = (
        f"{error} That includes the model's context window of {input_tokens:,} tokens, because the request has input "
        "of unknown size, such as a file or a stored conversation, and the provider did not count it.",
    )


def append_output_cost_hint(
    error: BudgetExceeded, output_tokens: int, cap_state: CapState, needed_for_output: int
) -> None:
    """Extend the message of `error` with the part of the needed amount that is for output, and how to reduce it."""
    output = f"{output_tokens:,} output tokens"
    if cap_state == "sent":
        output = f"its cap of {output}"
    if error.unit == "usd":
        output += f", which could cost {format_usd(needed_for_output)}"
    advice = _ADVICE_BY_CAP_STATE[cap_state]
    error.args = (f"{error} That includes {output}. {advice} pass hold_output_tokens to runtab.init, to hold less.",)


def to_hold_response(status: HoldStatus, error: BudgetExceeded) -> HoldResponse:
    """Serialize `error` as the response to a hold request that was not granted. None values are omitted."""
    response: HoldResponse = {"status": status, "message": str(error), "reason": error.reason}
    if error.budget is not None:
        response["budget"] = error.budget
    if error.budget_id is not None:
        response["budget_id"] = error.budget_id
    if error.unit is not None:
        response["unit"] = error.unit
    if error.limit is not None:
        response["limit"] = _serialize_amount(error.limit)
    if error.spent is not None:
        response["spent"] = _serialize_amount(error.spent)
    if error.needed is not None:
        response["needed"] = _serialize_amount(error.needed)
    if error.resets_at is not None:
        response["resets_at"] = error.resets_at.isoformat()
    return response


def from_hold_response(response: HoldResponse) -> BudgetExceeded:
    """Deserialize the error in a hold response that was not granted. The inverse of `to_hold_response`."""
    resets_at = response.get("resets_at")
    return BudgetExceeded(
        response["message"],
        reason=response.get("reason", "limit"),
        budget=response.get("budget"),
        budget_id=response.get("budget_id"),
        unit=response.get("unit"),
        limit=_parse_amount(response.get("limit")),
        spent=_parse_amount(response.get("spent")),
        needed=_parse_amount(response.get("needed")),
        resets_at=datetime.fromisoformat(resets_at) if resets_at else None,
    )


def _to_public_amount(amount: int, unit: str) -> Decimal | int:
    return Decimal(to_usd(amount)) if unit == "usd" else amount


def _serialize_amount(amount: Decimal | int) -> str | int:
    return f"{amount:f}" if isinstance(amount, Decimal) else amount


def _parse_amount(amount: str | int | None) -> Decimal | int | None:
    return Decimal(amount) if isinstance(amount, str) else amount
