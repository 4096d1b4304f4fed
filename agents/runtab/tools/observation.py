"""Records a tool call that a framework or an MCP client makes."""

from collections.abc import Awaitable, Callable
from typing import Any, Self

from runtab.client import get_client
from runtab.internal_errors import suppress_internal_errors
from runtab.tools.recorder import end_tool_step
from runtab.tools.result import find_failure
from runtab.tools.tool_step import ObservedToolStep, ToolStep, create_observed_step, find_same_call
from runtab.tracing.step import current_step, has_checkpoint, restore_current_step


class ToolObservation:
    """One library's report of one tool call. Use it as a context manager, or call `begin` and `end`.

    If the current step is another reporter's record of the same call, this adds only its failure to that step. Set
    `result` before the end. `reporter` is the name of the integration, and `call_id` is the provider's id for the call.
    """

    def __init__(self, reporter: str, name: str, arguments: Any, call_id: str | None = None) -> None:
        self.result: Any = None
        self._previous_step = current_step.get()
        self._own_step: ObservedToolStep | None = None
        step = find_same_call(reporter, (name,), arguments)
        if step is None:
            step = self._own_step = create_observed_step(reporter, name, arguments, call_id or "")
        self.step: ToolStep = step
        if step.scope.checkpoint is not None:
            from runtab.tools.checkpointing import bind_observed_step

            bind_observed_step(step)

    def begin(self) -> None:
        """Make the step current. Raise BudgetExceeded if the run is stopped or out of steps."""
        if step := self._own_step:
            step.check_limits()
            step.is_end_deferred = True
            step.begin()
            current_step.set(step)

    def fail(self, error_type: str, message: object) -> None:
        """Record a failure that the library returns as a result, unless the step has a more direct one."""
        if self.step.status == "running":
            self.step.fail(error_type, message)

    def end(self, error: BaseException | None = None) -> None:
        with suppress_internal_errors:
            if self._own_step is None:
                if error is None and (failure := find_failure(self.result)):
                    self.fail(failure.error_type, failure.message)
                return
            step = self._release_step(self._own_step)
            if step.has_decorator_result:
                step.end(error)
            else:
                end_tool_step(step, self.result, error)

    def end_paused(self) -> None:
        """End a call that waits for an approval or an input. It is made again on resumption, so this is no call."""
        if self._own_step:
            step = self._release_step(self._own_step)
            step.status = "ok"
            step.fields.pop("error_type", None)
            step.fields.pop("error_message", None)
            if step.call is None:
                step.kind = "other"
            step.end()

    def __enter__(self) -> Self:
        self.begin()
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if not self.step.end_us:
            self.end(error)

    async def __aenter__(self) -> Self:
        await get_client().budgets.refresh_policy_async()  # so that `begin` does not block the event loop
        return self.__enter__()

    async def __aexit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(error_type, error, traceback)

    def _release_step(self, step: ObservedToolStep) -> ObservedToolStep:
        restore_current_step(step, self._previous_step)
        step.is_end_deferred = False
        step.dispatch = step.requested_arguments = None
        return step


def replay_or_run_tool(name: str, arguments: Any, run_tool: Callable[[], Any]) -> Any:
    """Return the result that a checkpoint has for this call, or else that of `run_tool`, which observes the call."""
    if not has_checkpoint():
        return run_tool()
    from runtab.tools.checkpointing import call_framework_tool

    return call_framework_tool(name, arguments, run_tool)


async def replay_or_run_tool_async(name: str, arguments: Any, run_tool: Callable[[], Awaitable[Any]]) -> Any:
    if not has_checkpoint():
        return await run_tool()
    from runtab.tools.checkpointing import call_framework_tool_async

    return await call_framework_tool_async(name, arguments, run_tool)
