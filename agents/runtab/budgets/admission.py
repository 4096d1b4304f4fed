"""Admits one paid step: checks for a stop, then acquires its local and remote holds, retrying while it must wait."""

from collections.abc import Callable, Hashable
from copy import copy
from functools import partial
from time import monotonic, time_ns
from typing import TYPE_CHECKING

from runtab.budgets import run_context
from runtab.budgets.denial import Delay, DelayCause, OutputLimit
from runtab.budgets.enforcer import BudgetEnforcer
from runtab.budgets.io_driver import OperationGenerator, get_running_loop
from runtab.budgets.local_holds import LocalHold
from runtab.budgets.policy import Policy
from runtab.budgets.remote_holds import RemoteHold
from runtab.core import budget_errors
from runtab.core.estimation import UsageBounds, UsageEstimate
from runtab.core.model_limits import UNKNOWN_MODEL_LIMITS, find_model_limits
from runtab.core.output_cap import limit_output
from runtab.errors import BudgetExceeded
from runtab.internal_errors import suppress_internal_errors
from runtab.local_limits import LocalLimits
from runtab.pending_context import PendingContext
from runtab.step_data import StepData

if TYPE_CHECKING:
    from runtab.core.protocol import Call

# For other calls' holds, since a queued call was last admitted: enough for a slow call to end, or a hold to expire.
MAX_WAIT_S = 300
MAX_BLOCKING_WAIT_S = 5  # while the wait blocks the event loop on which those calls run
MAX_OUTAGE_S = 60
COLLECT_GARBAGE_AFTER_S = 2
MAX_STREAM_IDLE_S = 2  # after which the other threads of its run no longer wait for a stream
MIN_RETRY_DELAY_S = 0.04
MAX_RETRY_DELAY_S = {"wait": 0.3, "outage": 0.5, "paused": 1}
QUEUED_CHECK_INTERVAL_S = 1  # a call behind others checks only for a stop and for its timeout


class Admission:
    """After `acquire`, `held_call` is the usage that was held, if any, and `output_limit` the cap to send, if any."""

    def __init__(self, enforcer: BudgetEnforcer, step: StepData, estimate: UsageEstimate) -> None:
        self.held_call: Call | None = None
        self.output_limit: OutputLimit | None = None
        self.requires_default_tier = False  # the hold would not cover a premium service tier
        self.read_at = 0.0  # when the caller last read from the call's stream
        self.reader_thread_id = 0  # of that read
        self._is_being_read: Callable[[], bool] | None = None  # set once the response has arrived
        self._enforcer = enforcer
        self._step = step
        self._estimate = estimate
        self._model = estimate.call.get("model")
        self._limits: LocalLimits | None = None
        self._is_step_counted = False
        self._local_hold: LocalHold | None = None
        self._remote_hold: RemoteHold | None = None
        self._waiter = enforcer.wait_queues.create_waiter()
        self._queue_keys: list[Hashable] = []  # of every limit that the call is under
        self._is_queueable = True
        self._retry_count = 0
        self._created_at = monotonic()
        self._delayed_since: dict[DelayCause, float] = {}

    def acquire(self, is_async: bool) -> OperationGenerator[None]:
        """Return when the step may begin, or raise BudgetExceeded. Run this generator with `IODriver`."""
        step = self._step
        if step.scope.pending_context:
            yield from self._wait_for_context(step.scope.pending_context, is_async)
        self._limits = step.scope.limits
        if self._limits and self._limits.spend_limits:
            self._local_hold = LocalHold(self._enforcer, step, self._limits)
        self._count_step()
        step.is_admitted = True
        while delay := (yield from self._try_smallest_bounds(is_async)):
            yield from self._sleep(delay, is_async)
        if self._estimate.input_counter:  # which refers to the request's connection
            self._estimate = self._estimate._replace(input_counter=None)
        if self._waiter.queue:
            self._enforcer.wait_queues.remove_waiter(self._waiter, is_admitted=True)
        if self._remote_hold and self._remote_hold.may_exist:
            self._remote_hold.renew_until_acknowledged(self._queue_keys)
        if self.held_call:
            if is_async:
                self._enforcer.thread_state.awaited_steps.add(step)
            if self._estimate.is_stream:
                self._register_stream()
        step.start_us = time_ns() // 1000

    def register_unread_response(self, is_being_read: Callable[[], bool]) -> None:
        """Treat a response whose body is unread as a stream, since it too ends only when its caller reads it."""
        self.read_at = monotonic()
        self._is_being_read = is_being_read
        if self.held_call and not self._estimate.is_stream:
            self._register_stream()

    def settle(self) -> None:
        """Charge the ended step to the limits in code. The tracker settles the remote hold."""
        if not self.held_call:
            return
        self._enforcer.stream_holds.remove_stream(self._step)
        call = self._step.call
        with suppress_internal_errors:
            if call and self._model and not call.get("estimated") and "usage" in call:
                output_tokens = call["usage"].get("output_tokens", 0) // self._estimate.choice_count
                self._enforcer.estimator.record_output(self._step.scope.agent, self._model, output_tokens)
        if self._local_hold:
            self._local_hold.settle()
            self._enforcer.wait_queues.wake_first_waiters(self._queue_keys)
        if self._remote_hold:
            self._remote_hold.batch_step_if_covered()

    def abort(self) -> None:
        """Undo an `acquire` that was rejected or interrupted."""
        self._release_local_reservations()
        if self._remote_hold:
            self._remote_hold.cancel_after_acknowledgment()

    def cancel(self) -> None:
        """Undo a completed `acquire`, for a step that is not a call of its own after all."""
        self._release_local_reservations()
        if self._remote_hold:
            self._remote_hold.cancel()

    def charge_sibling(self, sibling: StepData) -> None:
        """Count a call that this one caused, so that its spend is known by the time that these holds end."""
        if self._local_hold:
            self._local_hold.charge_sibling(sibling)
        sibling.export_priority = self._step.export_priority

    def _wait_for_context(self, pending: PendingContext, is_async: bool) -> OperationGenerator[None]:
        """Import the context of the run that this one continues. If it may have limits in code, wait for it."""
        try_import = partial(run_context.try_import_context, self._enforcer, self._step.scope)
        while not (yield try_import) and pending.is_required:
            yield from self._sleep(Delay("outage", budget_errors.make_unknown_limits_error()), is_async)

    def _count_step(self) -> None:
        if self._limits and self._limits.step_limits:
            with self._enforcer.local_lock:
                error = self._limits.count_step()
            if error:
                raise error
            self._is_step_counted = True

    def _try_smallest_bounds(self, is_async: bool) -> OperationGenerator[Delay | None]:
        """Try to acquire the holds. If they do not fit and the estimate can be lowered, lower it and try again."""
        while True:
            estimate = self._enforcer.estimator.apply_account_tier(self._estimate)
            self._estimate = estimate
            try:
                delay = yield from self._try_acquire_holds(is_async)
            except BudgetExceeded as error:
                if error.reason != "limit" or not (estimate.input_counter or estimate.is_tier_unknown):
                    raise
            else:
                if not (delay and delay.cause == "wait" and estimate.has_loose_input_bound):
                    return delay
            if self._local_hold:
                self._local_hold.cancel()
            if estimate.input_counter is None:
                self._estimate = estimate._replace(is_tier_unknown=False)
                self.requires_default_tier = estimate.can_set_tier
            elif (input_tokens := (yield estimate.input_counter)) is None:
                self._estimate = estimate._replace(input_counter=None)
            else:
                self._estimate = estimate._replace(
                    input_counter=None, input_tokens=input_tokens, has_hidden_input=False
                )

    def _try_acquire_holds(self, is_async: bool) -> OperationGenerator[Delay | None]:
        enforcer = self._enforcer
        scope = self._step.scope
        if enforcer.policy_poller.is_stale:
            yield enforcer.policy_poller.get_fresh_policy
        policy = enforcer.policy_poller.get_cached_policy()
        if policy.has_stops and (error := policy.find_stop_error(scope)):
            raise error
        if delay := enforcer.check_policy_known():
            return delay
        budgets = policy.find_budgets(scope, uses_tokens=self._model is not None)
        has_shared_limits = bool(enforcer.transport and self._limits and self._limits.list_published())
        if not (budgets or has_shared_limits or self._local_hold):
            return None

        queue_keys_by_id = {budget.id: budget.get_queue_key(scope) for budget in budgets}
        self._queue_keys = [*queue_keys_by_id.values(), *(self._limits.spend_limits if self._limits else ())]
        if has_shared_limits:
            self._queue_keys.append(scope.trace_id)
        stream_ids = enforcer.stream_holds.list_own_stream_ids(scope)
        # The first in a queue may be waiting for a hold that cannot end until this call has.
        self._is_queueable = not (stream_ids or self._is_inside_paid_step() or (not is_async and get_running_loop()))
        if delay := self._find_earlier_delay():
            return delay

        bounds = yield from self._compute_bounds(policy, has_open_stream=bool(stream_ids))
        if self._local_hold:
            if delay := (yield from self._local_hold.acquire(policy.prices, self._estimate, bounds, stream_ids)):
                return delay
            bounds = _reduce_output(bounds, self._local_hold.output_limit)
        if enforcer.transport and (budgets or has_shared_limits):
            self._remote_hold = self._remote_hold or RemoteHold(enforcer, self._step, self._find_earlier_delay)
            self._remote_hold.waiting_since = self._created_at if self._is_queueable else None
            is_required = any(budget.on_outage == "stop" for budget in budgets)
            is_required |= has_shared_limits and enforcer.config.on_outage == "stop"
            delay = yield from self._remote_hold.acquire(
                enforcer.transport, self._estimate, bounds, stream_ids, is_required
            )
            if delay and delay.queue_key is None:
                return delay._replace(
                    queue_key=queue_keys_by_id.get(delay.timeout_error.budget_id or 0, scope.trace_id)
                )
        if not delay:
            self._record_grant(bounds)
        return delay

    def _find_earlier_delay(self) -> Delay | None:
        """Return the delay of an earlier call that this one must queue behind, if there is one."""
        return self._enforcer.wait_queues.find_earlier_delay(
            self._waiter, self._queue_keys if self._is_queueable else ()
        )

    def _compute_bounds(self, policy: Policy, has_open_stream: bool) -> OperationGenerator[UsageBounds]:
        estimate = self._estimate
        limits = find_model_limits(self._model or "")
        if limits is None and estimate.needs_model_limits:
            if policy.prices.loaded is None:
                yield policy.prices.load
            limits = policy.prices.find_model_limits(estimate.call)
        agent = self._step.scope.agent
        return self._enforcer.estimator.get_usage_bounds(
            estimate, agent, limits or UNKNOWN_MODEL_LIMITS, has_open_stream
        )

    def _record_grant(self, bounds: UsageBounds) -> None:
        """Set `held_call` and `output_limit` from the holds, and reduce the local one to what the tracker granted."""
        local_hold = self._local_hold
        remote_hold = self._remote_hold if self._remote_hold and self._remote_hold.may_exist else None
        remote_limit = remote_hold.output_limit if remote_hold else None
        if local_hold and remote_limit:
            local_hold.reduce_output(remote_limit.tokens)
        if local_hold or remote_hold:
            self.output_limit = remote_limit or (local_hold and local_hold.output_limit) or None
            self.held_call = _reduce_output(bounds, remote_limit).min_call

    def _sleep(self, delay: Delay, is_async: bool) -> OperationGenerator[None]:
        """Wait until the holds should be requested again, or raise the error of `delay` if it has lasted too long."""
        if self._local_hold:
            self._local_hold.cancel()  # so that it blocks no other call during the wait
        if delay.cause == "wait" and self._is_queueable:
            self._enforcer.wait_queues.add_waiter(self._waiter, delay)
        else:
            self._enforcer.wait_queues.remove_waiter(self._waiter)
        delayed_s = self._check_deadline(delay, is_async)
        if delay.cause == "wait" and self._find_earlier_delay():  # that call wakes this one when it leaves the queue
            self._retry_count = 0
            self._waiter.timeout_s = QUEUED_CHECK_INTERVAL_S
        else:
            if delay.cause == "wait" and delayed_s > COLLECT_GARBAGE_AFTER_S:
                yield self._enforcer.collect_dropped_streams
            retry_delay_s = min(MIN_RETRY_DELAY_S * 2 ** min(self._retry_count, 10), MAX_RETRY_DELAY_S[delay.cause])
            self._waiter.timeout_s = retry_delay_s * self._enforcer.jitter.uniform(0.5, 1)
            self._retry_count += 1
        yield self._waiter

    def _check_deadline(self, delay: Delay, is_async: bool) -> float:
        """Return how long the delay has lasted, or raise its error if that is too long."""
        if delay.cause == "paused":  # the tracker times a pause out
            self._delayed_since.clear()
            return 0
        timeout_s = MAX_OUTAGE_S
        delayed_since = self._delayed_since.setdefault(delay.cause, monotonic())
        if delay.cause == "wait":
            self._delayed_since.pop("outage", None)
            timeout_s = MAX_BLOCKING_WAIT_S if not is_async and self._blocks_other_calls() else MAX_WAIT_S
            if queue := self._waiter.queue:
                delayed_since = max(delayed_since, queue.advanced_at)
        delayed_s = monotonic() - delayed_since
        if delayed_s > timeout_s:
            raise copy(delay.timeout_error)  # the calls of a queue share one delay
        return delayed_s

    def _is_inside_paid_step(self) -> bool:
        return any(step.is_admitted and not step.end_us for step in self._step.iter_ancestors())

    def _blocks_other_calls(self) -> bool:
        """Return whether sleeping on this thread prevents an async call that has a hold from ending."""
        ancestors = set(self._step.iter_ancestors())
        return any(not step.end_us and step not in ancestors for step in self._enforcer.thread_state.awaited_steps)

    def _register_stream(self) -> None:
        self._enforcer.stream_holds.add_stream(self._step, self._expire_stream_holds, self._may_be_read_by)

    def _may_be_read_by(self, thread_id: int, is_same_run: bool) -> bool:
        """Return whether that thread read this call's stream last, or may have been handed it, since it is idle."""
        if self.reader_thread_id == thread_id:
            return True
        is_idle = self._is_being_read and not self._is_being_read() and monotonic() > self.read_at + MAX_STREAM_IDLE_S
        return is_same_run and bool(is_idle)

    def _expire_stream_holds(self) -> None:
        """Charge the holds of a stream that has outlived its run, as estimates that its real usage replaces."""
        if self._local_hold:
            self._local_hold.expire()
        if self._remote_hold and self._remote_hold.may_exist:
            self.read_at = monotonic()
            self._remote_hold.expire_when_unread(lambda: self.read_at)

    def _release_local_reservations(self) -> None:
        self._step.is_admitted = False
        self._enforcer.wait_queues.remove_waiter(self._waiter)
        self._enforcer.stream_holds.remove_stream(self._step)
        if self._local_hold:
            self._local_hold.cancel()
        if self._limits and self._is_step_counted:
            self._is_step_counted = False
            with self._enforcer.local_lock:
                self._limits.uncount_step()


def _reduce_output(bounds: UsageBounds, output_limit: OutputLimit | None) -> UsageBounds:
    if output_limit is None:
        return bounds
    call = limit_output(bounds.max_call, output_limit.tokens)
    return bounds._replace(max_call=call, min_call=call)
