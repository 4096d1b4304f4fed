"""Stores and replays the results of tool calls, in a run that has a checkpoint."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Literal

from runtab.checkpoints.checkpoint import Checkpoint, get_active_checkpoint
from runtab.core import redaction
from runtab.internal_errors import is_from_signal_handler, suppress_internal_errors
from runtab.step_data import StepData
from runtab.tools.result import find_failure
from runtab.tools.tool_step import ToolStep, allocate_step_index
from runtab.tracing.step import get_parent_step
from runtab.tracing.wrappers import ReplayedResult

# The call that a framework is making, until the framework's integration creates its step.
_unbound_call: ContextVar[CheckpointedToolCall | None] = ContextVar("runtab_unbound_tool_call", default=None)


class CheckpointedToolCall:
    """One call. Unless `is_replayed`, call `bind_step` before the tool runs, and `end` afterwards."""

    def __init__(
        self, checkpoint: Checkpoint, parent_step: StepData, name: str, arguments: Any, *, is_decorated: bool
    ) -> None:
        self.is_decorated = is_decorated  # otherwise a framework makes the call, and its result is the framework's
        self.is_replayed = False
        self.result: Any = None
        self.step: StepData | None = None
        self._checkpoint = checkpoint
        self._name = name
        self._is_storable = True
        self._delivery: Literal["returned", "awaited", "yielded"] = "returned"
        self._encoded_items: list[bytes] = []
        request = ascii(name).encode()
        with self._handle_unsupported_value("identify the arguments"):
            request += checkpoint.codec.encode_key(arguments)
        if not self._is_storable:  # the other arguments still decide the idempotency key
            with suppress(RecursionError):
                request += checkpoint.codec.encode_partial_key(arguments)
        self._call = checkpoint.reserve_call(parent_step, request, is_tool=True)
        if record := self._call.stored:
            with self._handle_unsupported_value("restore the result"):
                self.result = checkpoint.codec.decode_value(checkpoint.read_result(record))
                self.is_replayed = True
            self._is_storable = True
            if self.is_replayed:
                checkpoint.replay_call(self._call)
                if record.fields["delivery"] == "awaited":
                    self.result = _return_later(self.result)

    @property
    def idempotency_key(self) -> str:
        return self._checkpoint.compute_idempotency_key(self._call)

    def bind_step(self, step: StepData) -> None:
        self.step = step
        self._checkpoint.bind_step(self._call, step)
        self._checkpoint.tool_states.setdefault(step.id, self)

    def mark_awaited(self) -> None:
        """Declare that the tool, a plain function, has returned a coroutine, whose result is the one to store."""
        self._delivery = "awaited"

    def mark_generator(self) -> Callable[[Any], None]:
        """Declare that the tool is a generator. Return the function to call with each item, before it can change."""
        self._delivery = "yielded"
        return self._add_item

    def end(self, result: Any, has_failed: bool) -> None:
        """Store `result`, unless the call has failed, or has handled the rejection of a call that it made."""
        with suppress_internal_errors:
            self._checkpoint.end_tool_call(self._call, has_failed)
            if self._is_storable and not (has_failed or self._call.has_rejected_call):
                with self._handle_unsupported_value("store the result"):
                    if self._delivery == "yielded":
                        return_value = self._checkpoint.codec.encode_value(result.return_value)
                        body = b"[[%b],%b]" % (b",".join(self._encoded_items), return_value)
                    else:
                        body = self._checkpoint.codec.encode_value(result)
                    self._checkpoint.save_result(self._call, body, delivery=self._delivery)

    def _add_item(self, item: Any) -> None:
        if self._is_storable:
            with self._handle_unsupported_value("store the result"):
                self._encoded_items.append(self._checkpoint.codec.encode_value(item))

    @contextmanager
    def _handle_unsupported_value(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            self._is_storable = False
            cause = redaction.mask_and_truncate(str(error), 200)
            self._checkpoint.warn_once(f"tool {self._name}", f"cannot {action} of the tool {self._name} ({cause})")


def begin_decorated_call(step: ToolStep, arguments: dict[str, Any]) -> CheckpointedToolCall | None:
    """Return the live call that `step` records. Raise ReplayedResult if the function must not run."""
    checkpoint = get_active_checkpoint(step)
    if checkpoint is None or step.parent is None:
        return None
    call: CheckpointedToolCall | None = checkpoint.tool_states.get(step.id)  # a framework's, for this same call
    if call is None:
        call = CheckpointedToolCall(checkpoint, step.parent, step.name, arguments, is_decorated=True)
        if call.is_replayed:
            allocate_step_index(step)
            raise ReplayedResult(call.result)
        call.bind_step(step)
    return call


def bind_observed_step(step: ToolStep) -> None:
    """Bind `step` to the call of the enclosing `call_framework_tool`, if it is the first step of that call."""
    if (call := _unbound_call.get()) and call.step is None:
        call.bind_step(step)


def call_framework_tool(name: str, arguments: Any, run_tool: Callable[[], Any]) -> Any:
    """Return the stored result of the call, or else that of `run_tool`, which records it with a `ToolObservation`."""
    call = _begin_framework_call(name, arguments)
    if call is None or call.is_replayed:
        return call.result if call else run_tool()
    with _run_framework_call(call):
        call.result = run_tool()
    return call.result


async def call_framework_tool_async(name: str, arguments: Any, run_tool: Callable[[], Awaitable[Any]]) -> Any:
    call = _begin_framework_call(name, arguments)
    if call is None or call.is_replayed:
        return call.result if call else await run_tool()
    with _run_framework_call(call):
        call.result = await run_tool()
    return call.result


def _begin_framework_call(name: str, arguments: Any) -> CheckpointedToolCall | None:
    parent_step = get_parent_step()
    if parent_step and (checkpoint := get_active_checkpoint(parent_step)):
        with suppress_internal_errors:
            return CheckpointedToolCall(checkpoint, parent_step, name, arguments, is_decorated=False)
    return None


@contextmanager
def _run_framework_call(call: CheckpointedToolCall) -> Iterator[None]:
    has_failed = True
    try:
        with _unbound_call.set(call):
            yield
        # A framework can turn a failure into a result. A call that waits for an approval is no tool step.
        has_failed = call.step is None or call.step.status not in ("ok", "running") or call.step.kind != "tool"
        has_failed = has_failed or find_failure(call.result) is not None
    finally:
        call.end(call.result, has_failed)


async def _return_later(value: Any) -> Any:
    return value
