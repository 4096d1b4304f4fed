"""Records a tool call as a step: admits it under the budgets, then captures its arguments and its result."""

from collections.abc import Callable
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from runtab import hashing
from runtab.client import get_client
from runtab.core.estimation import UsageEstimate
from runtab.core.redaction import serialize_value
from runtab.internal_errors import suppress_internal_errors
from runtab.tools.execution_context import ContextParameter, ExecutionContext
from runtab.tools.idempotency import reserve_key
from runtab.tools.result import find_failure, may_report_failure
from runtab.tools.tool_step import (
    DECORATOR_REPORTER,
    ELLIPSIS_BYTE,
    TRUNCATION_MARKER,
    DispatchCancelled,
    DispatchState,
    ObservedToolStep,
    ToolStep,
    allocate_step_index,
    create_tool_step,
    current_dispatch,
    find_same_call,
)
from runtab.tracing.signature import FunctionSignature
from runtab.tracing.step import current_step
from runtab.tracing.wrappers import YieldedItems

# The keyword argument in which `ToolRecorder` passes the `ExecutionContext` to the wrapper. No parameter has this name.
CONTEXT_KEYWORD = "<context>"


_client = get_client()


class ToolRecorder:
    """The options of one `@tool` function. Starts a step for each call."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str,
        description: str,
        cost_usd: str | None,
        timeout_s: float | None,
    ) -> None:
        self.function = function
        self.wrapper = function  # replaced by `@tool` once it has built the wrapper
        self.name = name
        self.description = description
        self.cost_usd = cost_usd
        self.timeout_s = timeout_s
        self.signature = FunctionSignature(function)
        context_name = self.signature.find_parameter(ExecutionContext)
        self.context_parameter = ContextParameter(context_name, self.signature) if context_name else None

    def begin_step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ToolStep:
        """Start the step of a call, or raise `BudgetExceeded`. A priced call may wait for its hold."""
        step = self._create_step(args, kwargs)
        if self.cost_usd:
            step.admit(UsageEstimate({"cost_usd": self.cost_usd}))
        elif error := _client.budgets.check_free_step(step.scope):
            step.reject(error)
        elif step.dispatch is None:
            _client.on_step_started(step)
            return step
        return self._start_admitted_step(step)

    async def begin_step_async(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ToolStep:
        """Like `begin_step`, without blocking the event loop."""
        if not self.cost_usd:
            await _client.budgets.refresh_policy_async()
            return self.begin_step(args, kwargs)
        step = self._create_step(args, kwargs)
        await step.admit_async(UsageEstimate({"cost_usd": self.cost_usd}))
        return self._start_admitted_step(step)

    def _create_step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ToolStep:
        """Create the step, and add the `ExecutionContext` to `kwargs` if the tool takes one."""
        context_parameter = self.context_parameter
        if context_parameter is not None:
            args = context_parameter.align_args(args)
        arguments = self.signature.name_arguments(args, kwargs)
        observed_step = self._adopt_observed_step(arguments) if type(current_step.get()) is ObservedToolStep else None
        step = observed_step or create_tool_step(self.name, arguments)
        checkpointed_call = None
        if step.scope.checkpoint is not None:
            from runtab.tools.checkpointing import begin_decorated_call

            checkpointed_call = begin_decorated_call(step, arguments)
        dispatch = current_dispatch.get()
        if dispatch is not None and dispatch.is_waiting_for(self):
            dispatch.pause_timeout()
            step.dispatch = dispatch
        step_index = observed_step.step_index if observed_step else allocate_step_index(step)
        if context_parameter is not None:
            kwargs[CONTEXT_KEYWORD] = _build_context(step, step_index, arguments, dispatch)
            if checkpointed_call:
                kwargs[CONTEXT_KEYWORD].idempotency_key = checkpointed_call.idempotency_key
        return step

    def _adopt_observed_step(self, arguments: dict[str, Any]) -> ObservedToolStep | None:
        """Return the current step, if a framework began it for this same call."""
        step = find_same_call(DECORATOR_REPORTER, (self.name, getattr(self.function, "__name__", "")), arguments)
        if not isinstance(step, ObservedToolStep):
            return None
        if (limits := step.scope.limits) and limits.step_limits:
            with _client.budgets.local_lock:
                limits.uncount_step()  # it is admitted again, with this tool's price
        return step

    def _start_admitted_step(self, step: ToolStep) -> ToolStep:
        if self.cost_usd:
            step.call = {"cost_usd": self.cost_usd}
        step.begin()
        if step.dispatch is not None and not step.dispatch.attach_step(step):
            # The call was cancelled during admission. The function never runs, so it is not charged.
            step.call = None
            error = DispatchCancelled()
            step.end(error)
            raise error
        return step


def end_tool_step(step: ToolStep, result: Any, error: BaseException | None) -> None:
    """End `step` with the value that the tool returned or the exception that it raised."""
    if step.dispatch is not None and step.dispatch.take_step() is None:
        return  # a timeout or a cancellation has already ended it
    checkpointed_call = step.scope.checkpoint and step.scope.checkpoint.find_decorated_call(step)
    if error is None and may_report_failure(result):
        if type(result) in (GeneratorType, AsyncGeneratorType):
            # Its items are unknown. Recording no output keeps the loop guard from treating such calls as identical.
            step.end()
            if checkpointed_call:
                checkpointed_call.end(result, has_failed=False)
            return
        with suppress_internal_errors:
            if failure := find_failure(result):
                step.fail(failure.error_type, failure.message)
    is_output_incomplete = False
    if _client.is_sending_content and (error is None or result):  # a generator that raised has the items it yielded
        step.output = json = serialize_value(result)
        is_output_incomplete = type(result) is bytes or (ELLIPSIS_BYTE in json and TRUNCATION_MARKER in json)
    # The tracker compares calls to detect loops. If their content is missing or incomplete, it needs a fingerprint.
    if error is not None or step.status == "error":
        _set_failure_fingerprint(step)
    elif step.input_digest or is_output_incomplete:
        full_output = hashing.serialize_untruncated(result)
        step.fields.setdefault("fingerprint", hashing.compute_fingerprint(step.input_digest or step.input, full_output))
    step.end(error)
    if checkpointed_call:
        checkpointed_call.end(result, has_failed=error is not None or step.status == "error")


def end_generator_step(step: ToolStep, items: YieldedItems, error: BaseException | None) -> None:
    """End a generator's step. Its output has at most the first items, so it gets a fingerprint of all of them."""
    step.fields["fingerprint"] = hashing.compute_fingerprint(step.input_digest or step.input, items.digest)
    end_tool_step(step, items, error)


def end_failed_step(step: ToolStep, error_type: str, message: str) -> None:
    """End `step` with a failure that dispatch detected: an invalid call or a timeout."""
    step.fail(error_type, message)
    _set_failure_fingerprint(step)
    step.end()


def _set_failure_fingerprint(step: ToolStep) -> None:
    """Identify a failed call by its input only, because errors contain request ids and timestamps."""
    if step.input_digest:
        step.fields.setdefault("fingerprint", step.input_digest.decode())


def _build_context(
    step: ToolStep, step_index: int, arguments: dict[str, Any], enclosing_dispatch: DispatchState | None
) -> ExecutionContext:
    """Build the context of a call. `enclosing_dispatch` belongs to this call or to a dispatched tool that made it."""
    scope = step.scope
    call_id = step.call_id if isinstance(step, ObservedToolStep) else ""
    if step.dispatch:
        call_id = step.dispatch.call_id or call_id

    def is_cancelled() -> bool:
        is_dispatch_cancelled = enclosing_dispatch is not None and enclosing_dispatch.is_cancelled
        return step.status == "cancelled" or is_dispatch_cancelled or _client.budgets.is_stopped(scope)

    return ExecutionContext(
        agent=scope.agent,
        run_id=scope.trace_id,
        user=scope.user,
        step_index=step_index,
        call_id=call_id,
        idempotency_key=_compute_idempotency_key(step, call_id, arguments, enclosing_dispatch),
        is_tracked=bool(_client.config.url),
        is_cancelled=is_cancelled,
    )


def _compute_idempotency_key(
    step: ToolStep, call_id: str, arguments: dict[str, Any], enclosing_dispatch: DispatchState | None
) -> str:
    """Return the key of a call. Without a `call_id`, equal calls are numbered within their run or dispatched call."""
    if step.dispatch and step.dispatch.call_id:
        return step.dispatch.idempotency_key
    if call_id and isinstance(step, ObservedToolStep):  # `arguments` can hold the framework's context objects
        return hashing.compute_stable_key(step.scope.user, call_id, step.name, step.requested_arguments)
    if step.dispatch:
        shared_key = step.dispatch.idempotency_key
    else:
        origin = enclosing_dispatch.idempotency_key if enclosing_dispatch else step.scope.trace_id
        shared_key = hashing.compute_stable_key(origin, step.name, arguments)
    root_scope = step.scope.root
    with _client.budgets.local_lock:
        if enclosing_dispatch and enclosing_dispatch.call_id:
            reservations = enclosing_dispatch.key_reservations
        else:
            reservations = root_scope.key_reservations = root_scope.key_reservations or {}
        step.key_reservation = reserve_key(reservations, shared_key)
    return step.key_reservation.key
