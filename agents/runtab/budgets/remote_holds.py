"""A paid step's hold on the tracker's budgets. The tracker settles it when it receives the ended step."""

from collections.abc import Callable, Hashable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, cast

import orjson

from runtab.budgets import hold_renewer
from runtab.budgets.denial import Delay, OutputLimit
from runtab.budgets.enforcer import BudgetEnforcer
from runtab.budgets.io_driver import OperationGenerator
from runtab.core import budget_errors
from runtab.core.budget import HoldAmount, compute_hold_amount
from runtab.core.estimation import UsageBounds, UsageEstimate, explain_rejection
from runtab.core.money import to_nanos
from runtab.core.names import normalize_name
from runtab.core.protocol_limits import MAX_ANCESTORS
from runtab.errors import BudgetExceeded
from runtab.step_data import StepData
from runtab.transport import Response, Transport, TransportError

if TYPE_CHECKING:
    from runtab.core.protocol import Call, HoldRequest, HoldResponse

REQUEST_TIMEOUT_S = 10
OPTIONAL_REQUEST_TIMEOUT_S = 2  # for a call that proceeds even if the request fails


class RemoteHold:
    def __init__(
        self, enforcer: BudgetEnforcer, step: StepData, find_earlier_delay: Callable[[], Delay | None]
    ) -> None:
        self.may_exist = False  # it was granted, or a request for it has had no response
        self.output_limit: OutputLimit | None = None
        self.waiting_since: float | None = None  # None for a call that must not queue behind others
        self._enforcer = enforcer
        self._step = step
        self._find_earlier_delay = find_earlier_delay
        self._id = hold_renewer.HoldId(step.scope.trace_id, step.id)
        self._approval_id: int | None = None
        self._batchable_amount: HoldAmount | None = None  # the held amount, if the tracker allows batching
        self._queue_keys: list[Hashable] = []

    def acquire(
        self,
        transport: Transport,
        estimate: UsageEstimate,
        bounds: UsageBounds,
        stream_ids: list[str],
        is_required: bool,
    ) -> OperationGenerator[Delay | None]:
        """Request the hold once, and raise BudgetExceeded if it is rejected.

        Unless `is_required`, the call proceeds without a hold when the tracker is unavailable.
        """
        if not is_required and self._enforcer.policy_poller.is_failing:
            return None
        request_body = orjson.dumps(self._build_request(estimate, bounds, stream_ids))
        timeout_s = REQUEST_TIMEOUT_S if is_required else OPTIONAL_REQUEST_TIMEOUT_S
        may_have_existed = self.may_exist
        self.may_exist = True
        try:
            result = yield partial(self._send_unless_preceded, transport, request_body, timeout_s)
        except TransportError as error:
            return Delay("outage", budget_errors.make_outage_error(str(error))) if is_required else None
        if isinstance(result, Delay):
            self.may_exist = may_have_existed
            return result

        http_status, body = result
        body = body if isinstance(body, dict) else {}
        if body.get("status") == "granted":
            self.output_limit = _parse_output_limit(cast("HoldResponse", body), bounds)
            if body.get("can_batch"):
                self._batchable_amount = HoldAmount(to_nanos(body["cost_usd"]), body["tokens"])
            return None
        self.may_exist = may_have_existed
        if http_status == 200 and "status" in body:
            return self._handle_denial(cast("HoldResponse", body), estimate, bounds)
        if not is_required:
            return None
        raise budget_errors.make_outage_error(f"HTTP {http_status}. {body.get('detail', '')}".strip())

    def renew_until_acknowledged(self, queue_keys: list[Hashable]) -> None:
        """Keep the hold of an admitted step alive, and send the step first when it ends, to settle the hold sooner.

        The calls that wait under `queue_keys` are woken once it is settled.
        """
        self._queue_keys = queue_keys
        self._find_earlier_delay = lambda: None  # breaks the reference cycle with the admission
        self._enforcer.hold_renewer.start_renewing(self._id)
        self._step.export_priority = "urgent"
        self._step.on_ack = self._on_step_acknowledged

    def batch_step_if_covered(self) -> None:
        """Let the ended step wait for the next batch, unless its tokens or its stated cost exceed its hold.

        Until the step is sent, such an excess counts in no balance.
        """
        if held := self._batchable_amount:
            used = compute_hold_amount(self._step.call or {}, prices=None, at_us=self._step.end_us).amount
            if used.cost_nanos <= held.cost_nanos and used.tokens <= held.tokens:
                self._step.export_priority = "high"

    def expire_when_unread(self, get_read_at: Callable[[], float]) -> None:
        self._enforcer.hold_renewer.expire_when_unread(self._id, get_read_at)

    def cancel(self) -> None:
        if self.may_exist:
            self.may_exist = False
            self._enforcer.hold_renewer.release_hold(self._id)

    def cancel_after_acknowledgment(self) -> None:
        """Release the hold once the tracker has the ended step, after which a delayed request cannot create it."""
        if self.may_exist:
            self._step.export_priority = "urgent"
            self._step.on_ack = self.cancel

    def _send_unless_preceded(self, transport: Transport, request_body: bytes, timeout_s: float) -> Response | Delay:
        """An async call can wait for a thread to send its request, and an earlier call can be queued meanwhile."""
        return self._find_earlier_delay() or transport.request("POST", "/holds", request_body, timeout_s)

    def _on_step_acknowledged(self) -> None:
        if self._step.call is None:  # the tracker settles a hold only for a step that reports a call
            self.cancel()
        self._enforcer.hold_renewer.stop_renewing(self._id)
        self._enforcer.wait_queues.wake_first_waiters(self._queue_keys)

    def _handle_denial(self, response: HoldResponse, estimate: UsageEstimate, bounds: UsageBounds) -> Delay:
        error = budget_errors.from_hold_response(response)
        self._approval_id = response.get("approval_id", self._approval_id)
        if response["status"] == "wait" or response["status"] == "paused":
            return Delay(response["status"], error)
        amount = response.get("needed_for_output", 0)
        needed_for_output = to_nanos(amount) if error.unit == "usd" else int(amount)
        raise explain_rejection(error, estimate, bounds, needed_for_output)

    def _build_request(self, estimate: UsageEstimate, bounds: UsageBounds, stream_ids: list[str]) -> HoldRequest:
        step = self._step
        scope = step.scope
        ancestors = list(step.iter_ancestors())
        # The steps that may have holds: running paid steps, and the remote step that the run was continued from.
        ancestor_ids = [ancestor.id for ancestor in ancestors if ancestor.is_admitted and not ancestor.end_us]
        ancestor_ids += [ancestor.fields["parent_id"] for ancestor in ancestors if "parent_id" in ancestor.fields]
        call = {
            key: normalize_name(value) if isinstance(value, str) else value for key, value in bounds.max_call.items()
        }
        return {
            "trace_id": scope.trace_id,
            "id": step.id,
            "parent_id": step.parent.id if step.parent else None,
            "kind": "tool" if step.kind == "tool" else "model",
            "name": normalize_name(step.name),
            "agent": normalize_name(scope.agent),
            "user": normalize_name(scope.user),
            "tags": list(scope.tag_list),
            "call": cast("Call", call),
            "least_usage": bounds.min_call.get("usage") if bounds.min_call != bounds.max_call else None,
            "output_cap": bounds.output_cap,
            "is_provisional": bool(estimate.input_counter or estimate.is_tier_unknown),
            "limits": scope.limits.list_published() if scope.limits else [],
            "open_streams": stream_ids[:MAX_ANCESTORS],
            "enclosing_agents": list(scope.enclosing_agents),
            "run_agent": normalize_name(scope.root.agent),
            "run_user": normalize_name(scope.root.user),
            "joined": scope.is_joined,
            "ancestors": ancestor_ids[:MAX_ANCESTORS],
            "waited_s": None if self.waiting_since is None else monotonic() - self.waiting_since,
            "approval_id": self._approval_id,
            "ttl_s": hold_renewer.TTL_S,
        }


def _parse_output_limit(response: HoldResponse, bounds: UsageBounds) -> OutputLimit | None:
    """Return the limit of a granted hold that covers less output than `bounds`."""
    max_tokens = bounds.max_call.get("usage", {}).get("output_tokens", 0)
    tokens = response.get("output_tokens", max_tokens)
    if tokens >= max_tokens:
        return None
    # The response to a repeated request does not describe the budget.
    return OutputLimit(
        tokens, budget_errors.from_hold_response(response) if "message" in response else BudgetExceeded()
    )
