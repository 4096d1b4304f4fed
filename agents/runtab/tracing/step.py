"""A step's lifecycle, and the context variable that holds the current step."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import time_ns
from typing import Any, NoReturn

from runtab.budgets.admission import Admission
from runtab.budgets.run_spend import record_spend
from runtab.client import get_client
from runtab.core import redaction
from runtab.core.estimation import UsageEstimate
from runtab.errors import BudgetExceeded, find_budget_exceeded
from runtab.internal_errors import is_from_signal_handler, suppress_internal_errors
from runtab.step_data import Scope, StepData
from runtab.tracing.propagation import mark_limited_id

MAX_ERROR_MESSAGE_LENGTH = 1000

current_step: ContextVar[Step | None] = ContextVar("runtab_step", default=None)
# In a thread, the step that was current when the thread was started.
thread_parent_step: ContextVar[Step | None] = ContextVar("runtab_thread_parent_step", default=None)

_client = get_client()


class Step(StepData):
    """One span of a run, created as a child of the current step.

    Call `check_limits` for a free step or `admit` for a paid one, then `begin`, then `end`.
    """

    __slots__ = ("admission",)

    parent: Step | None

    def __init__(self, kind: str, name: str) -> None:
        parent = current_step.get()
        if parent is not None and parent.end_us:
            parent = get_parent_step()
        try:
            self.id = _client.unused_step_ids.pop()
        except IndexError:
            self.id = _client.generate_step_ids()
        self.kind = kind
        self.name = name
        self.status = "running"
        self.parent = parent
        self.scope = parent.scope if parent else create_default_scope(generate_trace_id())
        if self.scope.limits is not None:
            self.id = mark_limited_id(self.id)
        self.start_us = time_ns() // 1000
        self.end_us = 0
        self.input = self.output = b""
        self.call = None
        self.fields = {}
        self.is_admitted = False
        self.export_priority = "normal"
        self.on_ack = None
        self.admission: Admission | None = None

    def check_limits(self) -> None:
        """End this free step as stopped and raise BudgetExceeded, if its run is stopped or out of steps."""
        if error := _client.budgets.check_free_step(self.scope):
            self.reject(error)

    def reject(self, error: BudgetExceeded) -> NoReturn:
        """End this step as stopped, and raise `error`."""
        self.end(error)
        raise error

    def try_admit_without_hold(self) -> bool:
        """Admit this step if nothing can limit it. After an internal error, full admission decides."""
        try:
            if _client.budgets.needs_admission(self.scope):
                return False
        except Exception as error:
            suppress_internal_errors.log_or_raise(error)
            return False
        self.is_admitted = True
        self.start_us = time_ns() // 1000
        return True

    def admit(self, estimate: UsageEstimate) -> None:
        """Wait for this paid step's holds, then restart its clock. If they are rejected, end it and raise."""
        if not self.try_admit_without_hold():
            with self._admitting(estimate) as admission:
                _client.budgets.io_driver.run_generator(admission.acquire(is_async=False))

    async def admit_async(self, estimate: UsageEstimate) -> None:
        if not self.try_admit_without_hold():
            with self._admitting(estimate) as admission:
                await _client.budgets.io_driver.run_generator_async(admission.acquire(is_async=True))

    def cancel_admission(self) -> None:
        """Release this step's holds, and charge it nothing."""
        self.is_admitted = False
        if admission := self.admission:
            self.admission = None
            admission.cancel()

    def begin(self) -> None:
        """Report the step as running, if it lasts long enough."""
        _client.on_step_started(self)

    def fail(self, error_type: str, message: object, status: str = "error") -> None:
        """Set the status and the error, without ending the step."""
        self.status = status
        self.fields["error_type"] = error_type
        with suppress_internal_errors:
            self.fields["error_message"] = redaction.mask_and_truncate(
                redaction.convert_to_text(message), MAX_ERROR_MESSAGE_LENGTH
            )

    def end(self, error: BaseException | None = None) -> None:
        """Settle the step's holds, and queue it for export. Later calls do nothing."""
        if self.end_us:
            return
        self.end_us = time_ns() // 1000
        if error is not None:
            self._record_exception(error)
        if self.status == "running":
            self.status = "ok"
        if admission := self.admission:
            self.admission = None  # breaks the reference cycle
            with suppress_internal_errors:
                admission.settle()
        elif self.kind == "agent" and _client.budgets.stream_holds:
            with suppress_internal_errors:
                _client.budgets.stream_holds.expire_streams(self.scope)
        if self.scope.checkpoint is not None:
            self.scope.checkpoint.on_step_ended(self)
        if self.call:
            try:
                record_spend(_client.budgets, self)
            except Exception as internal_error:
                suppress_internal_errors.log_or_raise(internal_error)
        _client.on_step_ended(self)

    @contextmanager
    def _admitting(self, estimate: UsageEstimate) -> Iterator[Admission]:
        admission = Admission(_client.budgets, self, estimate)
        self.admission = admission
        try:
            try:
                yield admission
            except Exception as error:
                _client.budgets.fail_closed(error, self.scope)
            if self.scope.checkpoint is not None and admission.held_call:
                self.scope.checkpoint.on_step_admitted(self, admission.held_call)
        except BaseException as error:
            self.admission = None
            admission.abort()
            self.call = None
            if not isinstance(error, BudgetExceeded):
                self.kind = "other"  # the caller stopped waiting, and a model or tool step would count as a call
            self.end(error)
            raise

    def _record_exception(self, error: BaseException) -> None:
        if budget_error := find_budget_exceeded(error):
            self.fail(type(budget_error).__name__, budget_error, "stopped")
        elif isinstance(error, SystemExit) and error.code in (0, None):
            if is_from_signal_handler(error):  # a graceful shutdown, which has still interrupted this step
                self.fail("SystemExit", "A signal handler ended the process.", "cancelled")
        else:
            is_failure = isinstance(error, Exception | SystemExit)
            self.fail(type(error).__name__, error, "error" if is_failure else "cancelled")


def create_default_scope(trace_id: str) -> Scope:
    """Return the scope of a step that is outside any run."""
    config = _client.config
    return Scope(config.default_agent, trace_id, tags=config.tags)


def generate_trace_id() -> str:
    return _client.id_generator.randbytes(16).hex()


def serialize_content(value: Any) -> bytes:
    """Return `value` as JSON for a step's `input` or `output`, or b"" if content is not sent."""
    return redaction.serialize_value(value) if _client.is_sending_content else b""


def get_parent_step() -> Step | None:
    """Return the step that a new step would be a child of.

    A task, or work submitted to a pool, keeps its step even after that has ended. A thread can outlive any run, so it
    belongs to the step that started it only while that step, or an ancestor, is running.
    """
    step = current_step.get()
    if step is thread_parent_step.get():
        while step is not None and step.end_us:
            step = step.parent
    return step


def has_checkpoint() -> bool:
    """Return whether the calling code is inside a run that has a checkpoint."""
    step = current_step.get()
    return step is not None and step.scope.checkpoint is not None


def restore_current_step(step: Step, previous_step: Step | None) -> None:
    """Make `previous_step` current again, if `step` or a descendant is current.

    It is not when a suspended generator or task is closed from unrelated code, whose current step must not change.
    """
    candidate = current_step.get()
    while candidate is not None and candidate is not step:
        candidate = candidate.parent
    if candidate is step:
        current_step.set(previous_step)
