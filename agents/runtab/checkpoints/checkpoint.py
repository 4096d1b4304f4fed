"""One attempt's view of a checkpoint: the results that it can replay, and the calls that it adds."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from hashlib import sha256
from time import time_ns
from typing import TYPE_CHECKING, Any, Protocol

from runtab import hashing
from runtab.checkpoints import store
from runtab.checkpoints.branches import Branch, Branches
from runtab.checkpoints.log_file import DamagedLogError, Record
from runtab.checkpoints.occurrences import Occurrences
from runtab.checkpoints.prefix_hasher import PrefixHasher
from runtab.checkpoints.spend import EarlierSpend, list_own_spend_limits, read_shared_totals
from runtab.checkpoints.values import ValueCodec
from runtab.client import get_client
from runtab.core.budget import HoldAmount
from runtab.errors import CheckpointError
from runtab.internal_errors import logger, suppress_internal_errors
from runtab.step_data import StepData

if TYPE_CHECKING:
    from runtab.core.protocol import Call

_previous_call_id: ContextVar[str] = ContextVar("runtab_previous_call_id", default="")


class ReplayReporter(Protocol):
    def __call__(self, *, start_us: int, call_count: int, saved: HoldAmount) -> None:
        """Report the calls that have been replayed since `start_us`."""


@dataclass(slots=True, eq=False)
class CheckpointCall:
    """One occurrence of a model call or a tool call."""

    key: str  # equal for equal calls
    index: int
    is_tool: bool
    parent_step: StepData
    enclosing_call: CheckpointCall | None  # the tool that makes this call
    branch: Branch
    stored: Record | None = None  # its result in an earlier attempt
    has_rejected_call: bool = False  # a budget has refused a call inside this one
    step_ids: list[str] = field(default_factory=list)  # its own step, and those of the calls that it has made

    @property
    def id(self) -> str:
        return f"{self.key}.{self.index}"


class Checkpoint:
    """Opens the checkpoint `name` for an attempt, or raises CheckpointError. Then call `begin_attempt`."""

    def __init__(self, name: str, agent: str, user: str | None) -> None:
        self.name = name
        self.attempt_number = 1
        self.trace_id = ""  # of the previous attempt
        self.codec = ValueCodec()
        self.body_hasher = PrefixHasher()
        self.spend = EarlierSpend()
        self.tool_states: dict[str, Any] = {}  # by step id; see `tools.checkpointing`
        self._id = hashing.generate_unique_key()
        self._process_id = os.getpid()
        self._lock = threading.RLock()
        self._occurrences: defaultdict[str, Occurrences] = defaultdict(Occurrences)
        self._branches = Branches()
        self._results: dict[str, Record] = {}  # by call id
        self._calls_by_step_id: dict[str, CheckpointCall] = {}  # those in progress
        self._failed_tool_calls: dict[str, CheckpointCall] = {}  # by call id
        self._unreported_replays: list[Record] = []
        self._first_replay_us = 0
        self._logged_warnings: set[str] = set()
        self._is_open = False
        self._has_rejected_call = False
        self._load_log(store.get_checkpoint_directory(name, agent, user))

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A run's scope is sent to child processes, where it has no checkpoint."""
        self.warn_once("child process", "does not keep the calls that child processes make")
        return type(None), ()

    @property
    def is_active(self) -> bool:
        """False once the attempt has ended, and in a forked child."""
        return self._is_open and self._process_id == os.getpid()

    def begin_attempt(self, run_step: StepData, report_replays: ReplayReporter) -> None:
        """Record the calls below `run_step`, until it ends."""
        self._run_step = run_step
        self.own_limits = list_own_spend_limits(run_step.scope)
        self._report_replays = report_replays
        self._is_open = True
        _previous_call_id.set("")
        self._append_record({"type": "attempt", "id": self._id, "trace_id": run_step.scope.trace_id}, commit=True)

    def reserve_call(self, parent_step: StepData, request: bytes, *, is_tool: bool) -> CheckpointCall:
        """Return the next occurrence of `request` below `parent_step`. Then call `replay_call` or `bind_step`."""
        scope = parent_step.scope
        enclosing_call = next(self._iter_tool_calls(parent_step), None)
        # A tool that is replayed makes none of its calls, so they are numbered apart from all others.
        digest = sha256(ascii((is_tool, scope.agent, scope.user, enclosing_call and enclosing_call.id)).encode())
        digest.update(request)
        key = digest.hexdigest()[:32]
        predecessor_id = _previous_call_id.get()
        branch = self._branches.get_current_branch()
        with self._lock:
            failed_call = self._failed_tool_calls.pop(predecessor_id, None)
            if failed_call and failed_call.key == key:  # an immediate retry, and not one that a model has requested
                self._occurrences[key].release_index(failed_call.index, branch, group_size=0)
            index, is_new = self._occurrences[key].reserve_index(predecessor_id, branch)
        call = CheckpointCall(key, index, is_tool, parent_step, enclosing_call, branch)
        call.stored = self._results.get(call.id)
        _previous_call_id.set(call.id)
        if is_new:
            self._append_record({"type": "call", "key": key, "index": index, "after": predecessor_id, "in": branch.id})
        return call

    def bind_task(self, step: StepData, task: object, target: object) -> None:
        """Make `task`, which the code below `step` has just created for the coroutine `target`, a branch of the run."""
        if self.is_active:
            self._branches.bind_task(task, self._create_branch(step, target))

    def bind_function(self, step: StepData, function: Callable[..., Any], target: object) -> Callable[..., Any]:
        """Return `function`, which runs `target` in another thread for the code below `step`, as a branch."""
        if not self.is_active:
            return function
        branch = self._create_branch(step, target)
        predecessor_id = _previous_call_id.get()

        def call_in_branch(*args: Any, **kwargs: Any) -> Any:
            with self._branches.bind_thread(branch), _previous_call_id.set(predecessor_id):
                return function(*args, **kwargs)

        return call_in_branch

    def read_result(self, record: Record) -> bytes:
        return self._log.read_body(record)

    def replay_call(self, call: CheckpointCall) -> None:
        """Count `call`, whose stored result the caller receives, as saved and against the limits in code."""
        assert call.stored
        step_ids = call.stored.fields["step_ids"]
        _add_step_ids(call.enclosing_call, step_ids)
        with self._lock:
            self._first_replay_us = self._first_replay_us or time_ns() // 1000
            self._unreported_replays.append(call.stored)
        if limits := call.parent_step.scope.limits:
            # The run's own limits have been charged with everything when the attempt began.
            run_limits = self._run_step.scope.limits.spend_limits if self._run_step.scope.limits else []
            self.spend.charge_limits([limit for limit in limits.spend_limits if limit not in run_limits], step_ids)
            with get_client().budgets.local_lock:
                for _ in step_ids:
                    limits.count_step()

    def bind_step(self, call: CheckpointCall, step: StepData) -> None:
        """Declare that `step` records `call`, which runs live."""
        self._flush_replays()
        if self._calls_by_step_id.setdefault(step.id, call) is call:  # a framework and its MCP client share a step
            _add_step_ids(call, [step.id])

    def find_decorated_call(self, step: StepData) -> Any:
        """Return the `CheckpointedToolCall` of a `@tool` function's `step`, unless a framework is making the call."""
        call = self.tool_states.get(step.id)
        return call if call and call.is_decorated else None

    def save_result(self, call: CheckpointCall, body: bytes, **fields: Any) -> None:
        """Store the result of `call`, and return once it is on disk."""
        self._append_record({"type": "result", "id": call.id, "step_ids": call.step_ids, **fields}, body, commit=True)

    def end_tool_call(self, call: CheckpointCall, has_failed: bool) -> None:
        """Make `call` the predecessor of the next one, in place of the last call that it made itself."""
        _previous_call_id.set(call.id)
        if has_failed:
            self._failed_tool_calls[call.id] = call

    def compute_idempotency_key(self, call: CheckpointCall) -> str:
        return hashing.compute_stable_key(self._id, call.id)

    def on_step_admitted(self, step: StepData, held_call: Call) -> None:
        self._append_record({"type": "spend", "step_id": step.id, "call": held_call, "start_us": step.start_us})

    def on_step_ended(self, step: StepData) -> None:
        """Record what `step` has spent. If it is the run's own step, end the attempt."""
        if not self.is_active:
            return
        with suppress_internal_errors:
            if step.status == "stopped":
                self._has_rejected_call = True
                for tool_call in self._iter_tool_calls(step):
                    tool_call.has_rejected_call = True
            call = self._calls_by_step_id.pop(step.id, None)
            self.tool_states.pop(step.id, None)
            if call and not call.is_tool and (step.status != "ok" or step.kind != "model"):
                group_size = self._branches.get_group_size(call.branch)
                with self._lock:
                    self._occurrences[call.key].release_index(call.index, call.branch, group_size)
            if step.call or step.kind == "other":  # the latter may have had a hold that it did not use
                self.on_step_admitted(step, step.call or {})
            if step is self._run_step:
                self._flush_replays()
                for unit, amount in read_shared_totals(self.own_limits).items():
                    self._append_record({"type": "total", "unit": unit, "amount": amount})
        if step is self._run_step:
            self._is_open = False
            with suppress_internal_errors:
                if step.status == "ok" and not self._has_rejected_call:
                    self._log.delete()
                else:
                    self._log.close()

    def warn_once(self, subject: str, problem: str) -> None:
        if subject not in self._logged_warnings:
            self._logged_warnings.add(subject)
            logger.warning("runtab's checkpoint %r %s. A resumed run makes such calls again.", self.name, problem)

    def _iter_tool_calls(self, step: StepData) -> Iterator[CheckpointCall]:
        """Yield the tool calls in progress that are `step` or enclose it, innermost first."""
        for member in (step, *step.iter_ancestors()):
            if (call := self._calls_by_step_id.get(member.id)) and call.is_tool:
                yield call

    def _create_branch(self, step: StepData, target: object) -> Branch:
        """A replayed call starts no branches, so those of each tool and of each `target` are numbered apart."""
        target_name = getattr(target, "__qualname__", type(target).__qualname__)
        enclosing_call = next(self._iter_tool_calls(step), None)
        enclosing_id = enclosing_call.id if enclosing_call else ""
        with self._lock:
            return self._branches.create_branch(target_name, enclosing_id, _previous_call_id.get())

    def _load_log(self, directory: str) -> None:
        try:
            self._log = store.open_log(directory)
            try:
                for record in self._log.read_records():
                    self._apply_record(record)
            except BaseException:
                self._log.close()
                raise
        except store.InUseError:
            raise CheckpointError(f"The checkpoint {self.name!r} is in use by another run or process.") from None
        except DamagedLogError as error:
            message = f"The checkpoint {self.name!r} is damaged: {error}. To start the run afresh, delete {directory}."
            raise CheckpointError(message) from None
        except OSError as error:
            message = f"The checkpoint {self.name!r} cannot be opened ({error}). Check RUNTAB_CHECKPOINT_DIR."
            raise CheckpointError(message) from error

    def _apply_record(self, record: Record) -> None:
        fields = record.fields
        match fields["type"]:
            case "attempt":
                self.attempt_number += 1
                self._id = fields["id"]
                self.trace_id = fields["trace_id"]
            case "call":
                self._occurrences[fields["key"]].add_earlier_occurrence(fields["index"], fields["after"], fields["in"])
            case "result":
                self._results[fields["id"]] = record
            case "spend":
                self.spend.set_call(fields["step_id"], fields["call"], fields["start_us"])
            case "total":
                self.spend.set_total(fields["unit"], int(fields["amount"]))

    def _append_record(self, fields: dict[str, Any], body: bytes = b"", *, commit: bool = False) -> None:
        """A failure only loses the record: the call has been paid for, so its caller must still get the result."""
        if not self.is_active:
            return
        try:
            self._log.append_record(fields, body)
            if commit:
                self._log.commit()
        except (OSError, TypeError, ValueError) as error:
            if self._is_open:  # otherwise another thread has just closed the log
                self.warn_once("write", f"cannot be written ({error})")

    def _flush_replays(self) -> None:
        with self._lock:
            records = self._unreported_replays
            start_us = self._first_replay_us
            self._unreported_replays = []
            self._first_replay_us = 0
        if records and get_client().config.url:
            step_ids = [step_id for record in records for step_id in record.fields["step_ids"]]
            saved = self.spend.compute_amount(step_ids, is_cost_needed=True)
            self._report_replays(start_us=start_us, call_count=len(step_ids), saved=saved)


def get_active_checkpoint(step: StepData | None) -> Checkpoint | None:
    """Return the checkpoint that keeps the calls below `step`, if there is one."""
    checkpoint = step and step.scope.checkpoint
    return checkpoint if isinstance(checkpoint, Checkpoint) and checkpoint.is_active else None


def _add_step_ids(call: CheckpointCall | None, step_ids: list[str]) -> None:
    while call:
        call.step_ids += step_ids
        call = call.enclosing_call
