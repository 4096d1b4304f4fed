"""One tool call that a model requested, from its raw arguments to its outcome."""

import asyncio
import inspect
import threading
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import aclosing, closing, suppress
from contextvars import copy_context
from typing import Any

from pydantic_core import from_json

from runtab import hashing
from runtab.errors import find_budget_exceeded
from runtab.tools.definition import Tool
from runtab.tools.formats.base import ToolRequest
from runtab.tools.recorder import end_failed_step, end_tool_step
from runtab.tools.result import (
    INVALID_ARGUMENTS,
    INVALID_JSON,
    TOOL_TIMEOUT,
    UNKNOWN_TOOL,
    InvalidToolCallError,
    Outcome,
    build_exception_outcome,
    build_invalid_arguments_outcome,
    build_result_outcome,
    build_timeout_outcome,
    build_unknown_tool_outcome,
    format_exception,
)
from runtab.tools.tool_step import (
    UNKNOWN_TOOL_NAME,
    DispatchCancelled,
    DispatchState,
    create_tool_step,
    current_dispatch,
)
from runtab.tracing.step import current_step

MAX_QUOTED_NAME_CHARS = 80


class Invocation:
    """One requested call. The executor calls `prepare_call`, then `run` or `run_async` in a copy of the context.

    `duplicate_index` is the number of earlier requests in the same reply that have the same name and id.
    """

    def __init__(
        self, request: ToolRequest, tools: Mapping[str, Tool], duplicate_index: int, default_timeout_s: float | None
    ) -> None:
        self._request = request
        self._tools = tools
        self._duplicate_index = duplicate_index
        self._arguments = request.arguments  # replaced by the parsed value, if it is valid JSON
        tool = tools.get(request.name)
        self.timeout_s = (tool and tool.recorder.timeout_s) or default_timeout_s
        self._is_async = tool is not None and (_is_async(tool.function) or _is_async(tool.recorder.wrapper))

    def prepare_call(self) -> Outcome | None:
        """Validate the request. If it is invalid, record it and return its outcome. Otherwise start the timeout."""
        name = self._request.name
        tool = self._tools.get(name)
        if tool is None:
            call_error = InvalidToolCallError(UNKNOWN_TOOL, f"There is no tool named {name[:MAX_QUOTED_NAME_CHARS]!r}.")
            _record_invalid_call(UNKNOWN_TOOL_NAME, {"name": name, "arguments": self._arguments}, call_error, name)
            return build_unknown_tool_outcome(call_error, self._tools)

        # Outside the `try`: type hints that have no JSON Schema are the application's error, not the model's.
        argument_schema = tool.argument_schema
        try:
            self._arguments = _parse_arguments(self._arguments)
            self._bound_arguments = argument_schema.bind_arguments(self._arguments)
        except Exception as error:
            _reraise_if_fatal(error)
            call_error = _convert_validation_error(error)
            _record_invalid_call(name, self._arguments, call_error, name)
            return build_invalid_arguments_outcome(call_error, name, argument_schema.json_schema)

        self._function = tool.function
        self.state = DispatchState(
            recorder=tool.recorder,
            call_id=self._request.id,
            idempotency_key=self._compute_idempotency_key(),
            timeout_s=self.timeout_s,
        )
        return None

    def run(self) -> Outcome:
        """Call the tool on this thread. An async tool runs on a new event loop."""
        current_dispatch.set(self.state)
        try:
            result = self._call_function()
            if inspect.isawaitable(result) or inspect.isasyncgen(result):
                result = asyncio.run(self._await_result(result))
        except Exception as error:
            return self._handle_exception(error)
        return self._handle_result(result)

    async def run_async(self) -> Outcome:
        """Call an async tool on this event loop, and any other tool on a new thread."""
        current_dispatch.set(self.state)
        try:
            result = self._call_function() if self._is_async else await self._call_in_thread()
            result = await self._await_result(result)
        except Exception as error:
            return self._handle_exception(error)
        return self._handle_result(result)

    def handle_timeout(self) -> Outcome:
        """Cancel the call, and record it as timed out."""
        message = f"{self._request.name} did not finish within {self.timeout_s:g} s."
        step = self.state.cancel() or create_tool_step(self._request.name, self._arguments)
        end_failed_step(step, TOOL_TIMEOUT, message)
        return build_timeout_outcome(message)

    def cancel(self, cause: BaseException) -> None:
        """Cancel the call, and end its step with `cause`."""
        if step := self.state.cancel():
            step.end(cause)

    def _call_function(self) -> Any:
        """Call the tool. A generator is consumed into a list."""
        result = self._function(*self._bound_arguments.args, **self._bound_arguments.kwargs)
        return self._consume_generator(result) if inspect.isgenerator(result) else result

    async def _call_in_thread(self) -> Any:
        def call_function() -> Any:
            try:
                return self._call_function()
            except StopIteration as error:  # an asyncio future rejects this exception type
                raise RuntimeError("the tool raised StopIteration") from error

        return await asyncio.wrap_future(run_in_thread(call_function))

    async def _await_result(self, result: Any) -> Any:
        """Await `result`, and consume an async generator into a list. Cancelling the call cancels the current task."""
        loop = asyncio.get_running_loop()
        task = asyncio.current_task()
        assert task

        def cancel_task() -> None:
            with suppress(RuntimeError):  # the call has ended, and its loop is closed
                loop.call_soon_threadsafe(task.cancel)

        self.state.on_cancel = cancel_task
        if inspect.isawaitable(result):
            result = await result
        return await _consume_async_generator(result) if isinstance(result, AsyncGenerator) else result

    def _consume_generator(self, generator: Generator[Any, Any, Any]) -> list[Any]:
        items = []
        with closing(generator):
            for item in generator:
                if self.state.is_cancelled:
                    raise DispatchCancelled
                items.append(item)
        return items

    def _handle_result(self, result: Any) -> Outcome:
        self.state.detach_recorder()
        return build_result_outcome(result)

    def _handle_exception(self, error: Exception) -> Outcome:
        self.state.detach_recorder()
        _reraise_if_fatal(error)
        # An exception from a decorator around the tool is not in any step yet.
        last_step = self.state.last_step
        if not self.state.is_cancelled and (last_step is None or last_step.status == "ok"):
            end_tool_step(create_tool_step(self._request.name, self._arguments), None, error)
        return build_exception_outcome(error)

    def _compute_idempotency_key(self) -> str:
        """Hash the call with the provider's call id, which is the same in any replay, or else with the run id."""
        parent = current_step.get()
        origin = self._request.id or (parent.scope.trace_id if parent else hashing.generate_unique_key())
        user = parent.scope.user if parent else None
        return hashing.compute_stable_key(user, origin, self._duplicate_index, self._request.name, self._arguments)


def build_invocations(
    requests: Iterable[ToolRequest], tools: Mapping[str, Tool], default_timeout_s: float | None
) -> list[Invocation]:
    """Create an invocation for each request of one reply."""
    invocations = []
    request_counts: Counter[tuple[str, str]] = Counter()
    for request in requests:
        invocations.append(Invocation(request, tools, request_counts[request.id, request.name], default_timeout_s))
        request_counts[request.id, request.name] += 1
    return invocations


def run_in_thread[T](function: Callable[[], T]) -> Future[T]:
    """Call `function` on a new daemon thread. In a pool, a hung tool would block later calls and the process's exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def resolve_future() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=copy_context().run, args=(resolve_future,), name="runtab-tool", daemon=True).start()
    return future


async def _consume_async_generator(generator: AsyncGenerator[Any, Any]) -> list[Any]:
    items = []
    async with aclosing(generator):
        async for item in generator:
            items.append(item)
            await asyncio.sleep(0)  # lets a timeout cancel a generator that never awaits
    return items


def _parse_arguments(arguments: Any) -> Any:
    """Parse `arguments` if it is JSON text. None and a blank string mean no arguments."""
    if not isinstance(arguments, str):
        return {} if arguments is None else arguments
    try:
        return from_json(arguments.encode(errors="replace").strip() or b"{}", allow_inf_nan=False)
    except ValueError as error:
        raise InvalidToolCallError(INVALID_JSON, f"The arguments are not valid JSON: {error}.") from None


def _convert_validation_error(error: Exception) -> InvalidToolCallError:
    """A custom pydantic validator can raise an exception of any type."""
    if isinstance(error, InvalidToolCallError):
        return error
    return InvalidToolCallError(INVALID_ARGUMENTS, f"The arguments could not be read: {format_exception(error)}")


def _record_invalid_call(tool_name: str, arguments: Any, error: InvalidToolCallError, requested_name: str) -> None:
    """Record a failed step. It counts toward `max_steps`, so a model that makes only invalid calls is stopped."""
    step = create_tool_step(tool_name, arguments, requested_name)
    step.check_limits()
    end_failed_step(step, error.error_type, str(error))


def _reraise_if_fatal(error: Exception) -> None:
    """Raise a cancellation, or a `BudgetExceeded` even if a client, a framework or a task group has wrapped it."""
    if budget_error := find_budget_exceeded(error):
        raise budget_error from None
    if isinstance(error, CancelledError):
        raise error


def _is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
