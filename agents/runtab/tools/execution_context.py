"""`ExecutionContext`, and its injection into the arguments of a tool."""

import sys
from collections.abc import Callable
from typing import Any

from runtab.tracing.signature import FunctionSignature


class ExecutionContext:
    """Information about the current tool call.

    A tool receives one in the parameter that is annotated with this class. That parameter is hidden from models and
    from other frameworks. A test can construct an instance and pass it explicitly.
    """

    __slots__ = ("_is_cancelled", "agent", "call_id", "idempotency_key", "is_tracked", "run_id", "step_index", "user")

    def __init__(
        self,
        *,
        agent: str = "",
        run_id: str = "",
        user: str | None = None,
        step_index: int = 0,
        call_id: str = "",
        idempotency_key: str = "",
        is_tracked: bool = False,
        is_cancelled: Callable[[], bool] = lambda: False,
    ) -> None:
        self.agent = agent
        self.run_id = run_id
        self.user = user
        self.step_index = step_index  # the number of tool calls that the run started in this process before this one
        self.call_id = call_id  # the provider's id for the call, if it sent one
        self.idempotency_key = idempotency_key
        self.is_tracked = is_tracked
        self._is_cancelled = is_cancelled

    def is_cancelled(self) -> bool:
        """Return whether the call has timed out or been cancelled, or its run has been stopped."""
        return self._is_cancelled()

    def __repr__(self) -> str:
        return f"<ExecutionContext of step {self.step_index} of run {self.run_id} ({self.agent})>"


class ContextParameter:
    """The parameter of a tool that receives the `ExecutionContext`. Callers normally omit its argument."""

    def __init__(self, name: str, signature: FunctionSignature) -> None:
        self.name = name
        is_positional = name in signature.positional_names
        self._index = signature.positional_names.index(name) if is_positional else sys.maxsize

    def align_args(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return `args` aligned with the function's positional parameters, with None for an omitted context."""
        if len(args) <= self._index or self._has_context(args):
            return args
        return self._insert_value(args, None)

    def inject_context(
        self, context: ExecutionContext, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, ...]:
        """Add `context` to `args` or `kwargs`, unless the caller passed its own. Return the new `args`."""
        if self._has_context(args):
            return args
        context = kwargs.pop(self.name, context)
        if len(args) >= self._index:
            return self._insert_value(args, context)
        kwargs[self.name] = context
        return args

    def _has_context(self, args: tuple[Any, ...]) -> bool:
        return len(args) > self._index and isinstance(args[self._index], ExecutionContext)

    def _insert_value(self, args: tuple[Any, ...], value: Any) -> tuple[Any, ...]:
        return (*args[: self._index], value, *args[self._index :])
