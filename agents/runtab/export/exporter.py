"""Queues the steps of one process, and encodes them into batches for one tracker.

The host's threads only append to a queue and, for a paid step, to the journal. They take no lock, because a step can
end inside a finalizer or a signal handler. The encoder thread moves the queue into the buffer, and the sender thread
posts the buffer. So a tracker that hangs blocks neither the host nor the spool.
"""

import sys
import threading
import time
from collections import deque
from contextlib import suppress
from contextvars import Context
from time import monotonic
from weakref import WeakSet

from runtab.config import Config
from runtab.export.buffer import MAX_BATCH_BYTES, MAX_BATCH_STEPS, BatchBuffer, Callback, EncodedBatch
from runtab.export.custom_masking import CustomMasker
from runtab.export.drop_counter import DropCounter
from runtab.export.encoding import encode_step
from runtab.export.journal import Journal
from runtab.export.sender import BatchSender, encode_heartbeat
from runtab.export.sibling_spools import SiblingSpools
from runtab.export.spool import Spool, SpoolOwner
from runtab.export.wakeup import WakeupEvent
from runtab.internal_errors import logger, suppress_internal_errors
from runtab.step_data import StepData
from runtab.transport import Transport

ENCODE_INTERVAL_S = 0.2
# The next call's hold is often requested as soon as a held call ends. Sending that call's step at the same time would
# delay the hold, in this process and in the tracker.
HIGH_PRIORITY_DELAY_S = 0.005
FLUSH_POLL_INTERVAL_S = 0.02
BUFFER_LOCK_TIMEOUT_S = 5
BASE_STEP_BYTES = 512  # the approximate memory of a queued step, without its content
# As the queue grows, content is dropped first, then free steps, and paid steps last.
MAX_CONTENT_BYTES = 32 * 2**20
MAX_FREE_STEP_BYTES = 96 * 2**20
MAX_PAID_STEP_BYTES = 128 * 2**20
# Above either of these, the encoder does not wait for its interval.
WAKEUP_CONTENT_BYTES = MAX_CONTENT_BYTES // 8
WAKEUP_STEP_BYTES = MAX_FREE_STEP_BYTES // 8


class Exporter:
    def __init__(self, config: Config, transport: Transport) -> None:
        self._capture_content = config.capture_content
        self._drop_counter = DropCounter(config.default_agent)
        has_custom_masking = config.mask is not None or config.mask_personal_data
        self._masker = CustomMasker(config, self._drop_counter) if has_custom_masking else None
        spool = Spool(config.project_directory, self._drop_counter, SpoolOwner.from_config(config))
        self._journal = Journal(spool, self._is_running_step)
        self.buffer = BatchBuffer(spool, self._journal)
        sibling_spools = SiblingSpools(spool, transport, self._drop_counter)
        self._sender = BatchSender(
            transport, self.buffer, sibling_spools, self._drop_counter, self.get_running_trace_ids
        )
        self._queue: deque[StepData | Callback] = deque()  # a callback runs once the steps before it are sent
        self._high_priority_queue: deque[StepData] = deque()
        self._queued_content_bytes = 0
        self._queued_step_bytes = 0
        # An ordered set. Each step that is still in it at the next encode interval is reported as running.
        self.unreported_running_steps: dict[StepData, None] = {}
        self._reported_running_steps: WeakSet[StepData] = WeakSet()
        self._wakeup = WakeupEvent()

    def start(self) -> None:
        for name, target in (("runtab-encode", self._run_encoder), ("runtab-send", self._sender.run)):
            with suppress(RuntimeError):  # the interpreter is exiting; `flush` then writes to the spool
                Context().run(threading.Thread(target=target, name=name, daemon=True).start)

    def stop(self) -> None:
        self._sender.is_stopped = True
        self._sender.wakeup.set()
        self._wakeup.set()

    def add_ended_step(self, step: StepData) -> None:
        self.unreported_running_steps.pop(step, None)
        if step.call is not None:
            try:
                self._journal.append_step(step)
            except Exception as error:
                suppress_internal_errors.log_or_raise(error)
        if step.export_priority != "normal":  # needs no size limit: there is at most one for each hold
            self._high_priority_queue.append(step)
            if step.export_priority == "urgent":
                self._wakeup.set()
            return
        content_bytes = len(step.input) + len(step.output)
        self._queued_content_bytes += content_bytes
        self._queued_step_bytes += _estimate_step_bytes(step) if step.fields or step.call else BASE_STEP_BYTES
        if self._queued_content_bytes > WAKEUP_CONTENT_BYTES or self._queued_step_bytes > WAKEUP_STEP_BYTES:
            self._wakeup.set()
            if not self._apply_queue_limits(step, content_bytes):
                return
        self._queue.append(step)

    def flush(self, timeout_s: float, idle_timeout_s: float | None) -> int:
        """Send the queued steps for up to `timeout_s`, spool the rest, and return the number of unsent steps.

        If `idle_timeout_s` is set, stop at the first failed request, or after that many seconds without a response.
        """
        sender = self._sender
        started_at = monotonic()
        sent = WakeupEvent()

        def wait_for_spool() -> None:
            self.buffer.add_spool_callback(sent.set)

        self._queue.append(wait_for_spool)
        sender.retry_now()
        self._wakeup.set()
        while not sys.is_finalizing() and (remaining_s := started_at + timeout_s - monotonic()) > 0:
            if sent.wait(min(FLUSH_POLL_INTERVAL_S, remaining_s)):
                self._drop_counter.log_counts()
                return 0
            if sender.last_rejection_at >= started_at:
                break
            idle_s = monotonic() - max(started_at, sender.last_success_at)
            if idle_timeout_s is not None and (sender.last_failure_at >= started_at or idle_s > idle_timeout_s):
                break
        unsent_count = self._spool_unsent_steps()
        # During a long outage, the callbacks of repeated flushes would accumulate.
        self.buffer.remove_spool_callback(wait_for_spool)
        self.buffer.remove_spool_callback(sent.set)
        return unsent_count

    def drain(self, timeout_s: float, idle_timeout_s: float) -> bool:
        """Flush for the last time, spooling even a batch that is in flight. Return whether every step was sent."""
        unsent_count = self.flush(timeout_s, idle_timeout_s)
        if unsent_count:
            unsent_count = self._spool_unsent_steps(include_in_flight=True)
        self._journal.close()
        if unsent_count:
            self._log_unsent_steps(unsent_count)
        self._drop_counter.log_counts(is_final=True)
        return not unsent_count

    def get_running_trace_ids(self) -> list[str]:
        with self.buffer.lock:
            return list({step.scope.trace_id for step in self._reported_running_steps if not step.end_us})

    def get_running_steps(self) -> list[StepData]:
        with self.buffer.lock:
            steps = [*self._reported_running_steps, *self.unreported_running_steps]
        return [step for step in steps if not step.end_us]

    def _is_running_step(self, step: StepData) -> bool:
        return step in self.unreported_running_steps or step in self._reported_running_steps

    def _apply_queue_limits(self, step: StepData, content_bytes: int) -> bool:
        """Drop `step` or its content if the queue is full. Return whether the step is kept."""
        if self._queued_step_bytes > (MAX_PAID_STEP_BYTES if step.call else MAX_FREE_STEP_BYTES):
            self._queued_step_bytes -= _estimate_step_bytes(step)
            self._queued_content_bytes -= content_bytes
            self._drop_counter.increment("paid_steps" if step.call else "steps", "no_room")
            self._journal.release_steps([step.id])
            return False
        if content_bytes and self._queued_content_bytes > MAX_CONTENT_BYTES:
            step.input = step.output = b""
            self._queued_content_bytes -= content_bytes
            self._drop_counter.increment("content", "no_room")
        return True

    def _spool_unsent_steps(self, include_in_flight: bool = False) -> int:
        """Write the unsent steps and drop counts to the spool. Return the number of steps that are unsent."""
        buffer = self.buffer
        if not buffer.lock.acquire(timeout=0 if sys.is_finalizing() else BUFFER_LOCK_TIMEOUT_S):
            return len(self._queue) + len(self._high_priority_queue)
        try:
            self._encode_queues()
            buffer.flush_to_spool(include_in_flight)
            if drop_report := self._drop_counter.get_unreported_counts():
                with suppress(OSError):
                    buffer.spool.write_drop_report(self._drop_counter.process_id, encode_heartbeat([], drop_report))
            self._drop_counter.log_counts()
            return self._count_steps_in_memory() + sum(file.step_count for file in buffer.spool.list_files())
        finally:
            buffer.lock.release()

    def _log_unsent_steps(self, unsent_count: int) -> None:
        if lost_count := self._count_steps_in_memory():
            logger.warning("runtab has lost %s step(s), which it could neither send nor spool.", f"{lost_count:,}")
        elif not self._sender.last_failure_at:  # a failure has its own log message
            logger.warning(
                "runtab left %s step(s) unsent in %s. The next process of this project will send them.",
                f"{unsent_count:,}",
                self.buffer.spool.directory,
            )

    def _count_steps_in_memory(self) -> int:
        queued_count = sum(isinstance(item, StepData) for item in self._queue.copy())
        return queued_count + len(self._high_priority_queue) + self.buffer.count_unsent_steps()

    def _run_encoder(self) -> None:
        reported_at = monotonic()
        while not self._sender.is_stopped:
            self._wakeup.wait(reported_at + ENCODE_INTERVAL_S - monotonic())
            if self._high_priority_queue:
                time.sleep(HIGH_PRIORITY_DELAY_S)
            with suppress_internal_errors:
                if monotonic() - reported_at >= ENCODE_INTERVAL_S:
                    reported_at = monotonic()
                    self._encode_running_steps()
                self._encode_queues()
                self.buffer.flush_to_spool_if_overdue()
                self._journal.delete_idle_files()
                if error := self._journal.pop_error():
                    self.buffer.log_spool_error(error)
                self._drop_counter.log_counts()

    def _encode_running_steps(self) -> None:
        with self.buffer.lock:
            batch = EncodedBatch()
            for step in list(self.unreported_running_steps):
                self.unreported_running_steps.pop(step, None)
                self._reported_running_steps.add(step)
                if not step.end_us and not self.buffer.is_full:
                    self._encode_into(batch, step, is_ended=False)
                if batch.is_full:
                    self._submit_batch(batch)
                    batch = EncodedBatch()
            self._submit_batch(batch)

    def _encode_queues(self) -> None:
        """Encode the steps that are queued now, but not later ones, so that it returns while the host keeps adding."""
        remaining_count = len(self._queue) + 1
        while remaining_count > 0 and (self._queue or self._high_priority_queue):
            with self.buffer.lock:
                self._encode_high_priority_queue()
                self.buffer.flush_to_spool_if_overdue()
                if self.buffer.is_full:  # the spool cannot be written
                    return
                batch = self._encode_next_batch()
                remaining_count -= len(batch.steps) or 1
                self._submit_batch(batch)
            if self._queue:
                time.sleep(0)  # locks are not fair, so yield to the sender

    def _encode_high_priority_queue(self) -> None:
        if not self._high_priority_queue:
            return
        batches = [EncodedBatch()]
        while self._high_priority_queue:
            if batches[-1].is_full:
                batches.append(EncodedBatch())
            self._encode_into(batches[-1], self._high_priority_queue.popleft(), is_ended=True)
        for batch in reversed(batches):  # each goes to the front of the buffer
            self._submit_batch(batch, is_high_priority=True)

    def _encode_next_batch(self) -> EncodedBatch:
        batch = EncodedBatch()
        queue = self._queue
        while queue and len(batch.steps) < MAX_BATCH_STEPS and batch.size_bytes < MAX_BATCH_BYTES:
            item = queue.popleft()
            if callable(item):
                # A flush also covers the high-priority and running steps that were added before it.
                self._encode_high_priority_queue()
                self._encode_running_steps()
                batch.ack_callbacks.append(item)
                continue
            self._queued_content_bytes -= len(item.input) + len(item.output)
            self._queued_step_bytes -= _estimate_step_bytes(item) if item.fields or item.call else BASE_STEP_BYTES
            self._encode_into(batch, item, is_ended=True)
        if not queue:  # the counters are updated without a lock, so they can drift
            self._queued_content_bytes = self._queued_step_bytes = 0
        return batch

    def _encode_into(self, batch: EncodedBatch, step: StepData, is_ended: bool) -> None:
        if is_ended and step.on_ack:
            batch.ack_callbacks.append(step.on_ack)
        if is_ended and step.call is not None:
            batch.journaled_step_ids.append(step.id)
        try:
            encoded_step = encode_step(step, is_ended, self._capture_content, self._masker)
        except Exception as error:
            suppress_internal_errors.log_or_raise(error)
            if is_ended:
                self._drop_counter.increment("paid_steps" if step.call else "steps", "unreadable")
        else:
            batch.steps.append(encoded_step)
            batch.size_bytes += len(encoded_step.json) + 1

    def _submit_batch(self, batch: EncodedBatch, is_high_priority: bool = False) -> None:
        if batch.steps or batch.ack_callbacks or batch.journaled_step_ids:
            self.buffer.add_batch(batch, is_high_priority)
            self._sender.wakeup.set()


def _estimate_step_bytes(step: StepData) -> int:
    return BASE_STEP_BYTES * (2 if step.call else 1) + len(step.fields.get("error_message") or "")
