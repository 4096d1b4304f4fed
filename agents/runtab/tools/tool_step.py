"""The step of a tool call, which a decorator, dispatch and an integration share when they see the same call."""

import math
import threading
from collections.abc import Callable
from contextvars import ContextVar
from time import monotonic
from typing import Any

from runtab import hashing
from runtab.client import get_client
from runtab.core.redaction import serialize_value
from runtab.core.tool_history import RecordedCall
from runtab.tools.idempotency import KeyReservation, KeyReservations
from runtab.tracing.step import Step, current_step

# Calls to unknown tools are all recorded under this name, which bounds the cardinality of tool names in the tracker.
UNKNOWN_TOOL_NAME = "(unknown)"
DECORATOR_REPORTER = "decorator"
MCP_REPORTER = "mcp"
TRUNCATION_MARKER = b"[cut: "
# Truncation also adds an ellipsis. Searching for one byte is several times faster, and nearly always fails.
ELLIPSIS_BYTE = "…".encode()[0]

_client = get_client()


class DispatchCancelled(BaseException):
    """Stops a dispatched call that has timed out or been cancelled."""


class ToolStep(Step):
    __slots__ = ("dispatch", "input_digest", "key_reservation", "reporters")

    dispatch: DispatchState | None  # None for a direct call, including one that a dispatched tool makes
    input_digest: bytes  # replaces `input` in the fingerprint when that is missing or truncated
    key_reservation: KeyReservation | None
    reporters: tuple[str, ...]  # the decorator and the integrations that have seen this call

    @property
    def input_hash(self) -> int:
        """Equal for calls with equal arguments, if a tracker is attached. Otherwise it is unique to this step."""
        return hash(self.input_digest or self.input or self.id)

    def fail(self, error_type: str, message: object, status: str = "error") -> None:
        super().fail(error_type, message, status)
        if reservation := self.key_reservation:
            self.key_reservation = None
            with _client.budgets.local_lock:
                reservation.release()


class ObservedToolStep(ToolStep):
    """The step of a `ToolObservation`. A `@tool` function that is the same call records itself on this step."""

    __slots__ = ("call_id", "is_end_deferred", "requested_arguments", "step_index")

    call_id: str
    is_end_deferred: bool  # the framework's call is in progress, and can still fail
    requested_arguments: Any  # as the model sent them; None once the call has ended
    step_index: int

    @property
    def has_decorator_result(self) -> bool:
        return DECORATOR_REPORTER in self.reporters

    def end(self, error: BaseException | None = None) -> None:
        if not self.is_end_deferred:
            super().end(error)
        elif error is not None:
            self._record_exception(error)


class DispatchState:
    """The state that the executor shares with a dispatched tool's step, across any decorators and threads.

    The tool and the timeout race to end the step. The one that gets it first, from `take_step` or `cancel`, ends it.
    """

    def __init__(self, *, recorder: object, call_id: str, idempotency_key: str, timeout_s: float | None) -> None:
        self.call_id = call_id
        self.idempotency_key = idempotency_key
        self.key_reservations: KeyReservations = {}  # of the direct calls that the tool makes
        self.last_step: ToolStep | None = None  # a retrying decorator starts several
        self.on_cancel: Callable[[], None] | None = None
        self._recorder: object = recorder
        self._parent = current_dispatch.get()
        self._lock = threading.Lock()
        self._running_step: ToolStep | None = None
        self._is_cancelled = False
        self._remaining_s = timeout_s or math.inf  # as of `_resumed_at`
        self._resumed_at: float | None = monotonic()  # None while the timeout is paused

    @property
    def remaining_s(self) -> float:
        """The time until the call times out."""
        with self._lock:
            if self._resumed_at is None:
                return self._remaining_s
            return self._remaining_s - (monotonic() - self._resumed_at)

    @property
    def is_cancelled(self) -> bool:
        """Whether this call, or a dispatched call that encloses it, has timed out or been cancelled."""
        return self._is_cancelled or (self._parent is not None and self._parent.is_cancelled)

    def is_waiting_for(self, recorder: object) -> bool:
        """Return whether a call to `recorder` is the dispatched call, and not a nested or recursive one."""
        return recorder is self._recorder and self._running_step is None

    def detach_recorder(self) -> None:
        """Mark the call as finished, so that calls from a task that outlives the tool are direct calls."""
        self._recorder = None

    def pause_timeout(self) -> None:
        """Pause the timeout for admission. A wait for a budget or an approval must not become a `ToolTimeout`."""
        remaining_s = self.remaining_s
        with self._lock:
            if self._is_cancelled:
                raise DispatchCancelled
            self._remaining_s = remaining_s
            self._resumed_at = None

    def attach_step(self, step: ToolStep) -> bool:
        """Resume the timeout and store the admitted `step`. Return False if the call has been cancelled."""
        with self._lock:
            self._resumed_at = monotonic()
            if self._is_cancelled:
                return False
            self._running_step = step
            self.last_step = step
            return True

    def take_step(self) -> ToolStep | None:
        """Remove and return the running step. Return None if `cancel` has already taken it."""
        with self._lock:
            step = self._running_step
            self._running_step = None
            return step

    def cancel(self) -> ToolStep | None:
        """Cancel the call. Return its running step, if any, which the caller must end."""
        with self._lock:
            self._is_cancelled = True
            step = self._running_step
            self._running_step = None
        if self.on_cancel:
            self.on_cancel()
        return step


current_dispatch: ContextVar[DispatchState | None] = ContextVar("runtab_dispatch", default=None)


def create_tool_step(name: str, arguments: Any, requested_name: str = "") -> ToolStep:
    """Create the step of a decorated or dispatched call. `requested_name` is the model's name for it, if not `name`."""
    step = ToolStep("tool", name)
    initialize_tool_step(step, arguments)
    if step.parent is None or _client.tool_history.is_watching:
        _add_to_history(step, requested_name or name, "")
    return step


def create_observed_step(reporter: str, name: str, arguments: Any, call_id: str) -> ObservedToolStep:
    step = ObservedToolStep("tool", name)
    initialize_tool_step(step, arguments)
    step.reporters = (reporter,)
    step.call_id = call_id
    step.requested_arguments = arguments
    step.is_end_deferred = False
    step.step_index = allocate_step_index(step)
    _add_to_history(step, name, call_id)
    return step


def find_same_call(reporter: str, names: tuple[str, ...], arguments: Any) -> ToolStep | None:
    """Return the current step if it records the call that `reporter` sees, and add `reporter` to its reporters.

    It does if it has one of `names` or the same arguments. Each reporter matches a step once, so a retry or a recursive
    call is a step of its own.
    """
    step = current_step.get()
    if not isinstance(step, ToolStep) or step.end_us or reporter in step.reporters:
        return None
    # Frameworks can put the server's name before the name of an MCP tool.
    is_same_call = step.name in names or (reporter == MCP_REPORTER and step.name.endswith(names))
    if not is_same_call and arguments:
        candidate = ToolStep("tool", step.name)
        initialize_tool_step(candidate, arguments)
        is_same_call = candidate.input_hash == step.input_hash
    if not is_same_call:
        return None
    step.reporters += (reporter,)
    return step


def initialize_tool_step(step: ToolStep, arguments: Any) -> None:
    """Make `arguments` the input of a new step, or only their digest if content capture is off."""
    step.dispatch = step.key_reservation = None
    step.reporters = (DECORATOR_REPORTER,)
    step.input_digest = b""
    if _client.is_sending_content:
        step.input = json = serialize_value(arguments)
        if ELLIPSIS_BYTE not in json or TRUNCATION_MARKER not in json:
            return
    if _client.config.url:
        step.input_digest = hashing.compute_fingerprint(hashing.serialize_untruncated(arguments)).encode()


def _add_to_history(step: ToolStep, name: str, call_id: str) -> None:
    """Note the call, so that no second step is derived for it from the messages."""
    call = RecordedCall(step.start_us, name, call_id, step.input_hash, step.parent is None)
    _client.tool_history.add_recorded_call(step.scope.trace_id, call)


def allocate_step_index(step: ToolStep) -> int:
    """Count a tool call, and return the number of earlier ones that its run made in this process.

    The counter is not in the `Scope`, because a run that is continued with `traceparent` gets a new scope. Above
    `client.MAX_COUNTED_RUNS`, the least recently used counter is evicted.
    """
    return 0 if step.parent is None else next(_client.get_tool_call_counter(step.scope.trace_id))
