"""Holds batches of encoded steps in memory for the sender, and moves them to the spool when they wait too long."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from runtab.export.encoding import EncodedStep, count_ended_steps, get_total_bytes
from runtab.export.journal import Journal
from runtab.export.spool import Spool
from runtab.internal_errors import logger

MAX_BATCH_STEPS = 1000
MAX_BATCH_BYTES = 900_000  # many proxies limit a request body to 1 MB
MAX_BUFFER_BYTES = 8 * 2**20
MAX_WAIT_S = 1  # bounds the free steps and the content that SIGKILL can lose during an outage

type Callback = Callable[[], None]


class EncodedBatch:
    def __init__(self) -> None:
        self.steps: list[EncodedStep] = []
        self.size_bytes = 0
        self.ack_callbacks: list[Callback] = []
        self.journaled_step_ids: list[str] = []  # released once the batch is delivered or spooled
        self.created_at = monotonic()

    @property
    def is_full(self) -> bool:
        return len(self.steps) >= MAX_BATCH_STEPS or self.size_bytes >= MAX_BATCH_BYTES


class BatchBuffer:
    def __init__(self, spool: Spool, journal: Journal) -> None:
        self.spool = spool
        self._journal = journal
        self.lock = threading.RLock()  # held while steps move between stages, so that each is counted once
        self._waiting: deque[EncodedBatch] = deque()
        self._in_flight: EncodedBatch | None = None
        # Any process may send a spooled step, so these callbacks run only when the whole spool is empty.
        self._spool_callbacks: list[Callback] = []
        self._may_have_spooled_steps = True  # an earlier process may have left some
        self._has_logged_spool_error = False

    @property
    def is_full(self) -> bool:
        with self.lock:
            return sum(batch.size_bytes for batch in self._waiting) > MAX_BUFFER_BYTES

    @property
    def needs_spool_scan(self) -> bool:
        return self._may_have_spooled_steps or bool(self._spool_callbacks)

    def add_batch(self, batch: EncodedBatch, is_high_priority: bool = False) -> None:
        with self.lock:
            if is_high_priority:
                self._waiting.appendleft(batch)
            else:
                self._waiting.append(batch)

    def take_batch(self) -> EncodedBatch | None:
        """Return the next batch to send. It counts as unsent until `complete_batch`."""
        with self.lock:
            self._in_flight = self._pop_merged_batch() if self._waiting else None
            return self._in_flight

    def complete_batch(self, batch: EncodedBatch) -> None:
        """Finish sending `batch`. The steps that are still in it were not delivered, and are queued again."""
        with self.lock:
            if self._in_flight is batch and batch.steps:
                batch.size_bytes = get_total_bytes(batch.steps)
                self._waiting.appendleft(batch)
            elif not batch.steps:
                self._journal.release_steps(batch.journaled_step_ids)
            self._in_flight = None

    def count_unsent_steps(self) -> int:
        """Return the number of ended steps in memory."""
        with self.lock:
            batches = [*self._waiting, self._in_flight]
            return sum(count_ended_steps(batch.steps.copy()) for batch in batches if batch)

    def flush_to_spool_if_overdue(self) -> None:
        with self.lock:
            if self.is_full or any(monotonic() - batch.created_at > MAX_WAIT_S for batch in self._waiting):
                self.flush_to_spool()

    def flush_to_spool(self, include_in_flight: bool = False) -> None:
        """Move the waiting batches to the spool. If it cannot be written, they stay in memory."""
        with self.lock:
            if include_in_flight and self._in_flight:
                self._waiting.appendleft(_merge_batches([self._in_flight]))  # a copy: the sender mutates the original
                self._in_flight = None
            while self._waiting:
                batch = self._pop_merged_batch()
                try:
                    if batch.steps:
                        self.spool.write_steps(batch.steps)
                except OSError as error:
                    self._waiting.appendleft(batch)
                    self.log_spool_error(error)
                    return
                self._journal.release_steps(batch.journaled_step_ids)
                self._spool_callbacks += batch.ack_callbacks
                self._may_have_spooled_steps = True

    def add_spool_callback(self, callback: Callback) -> None:
        """Run `callback` once the spool is empty."""
        with self.lock:
            self._spool_callbacks.append(callback)

    def remove_spool_callback(self, callback: Callback) -> None:
        with suppress(ValueError):
            self._spool_callbacks.remove(callback)

    def scan_spool(self) -> list[Callback] | None:
        """Return None if the spool has steps. Otherwise remove and return the callbacks that waited for it."""
        with self.lock:
            self._may_have_spooled_steps = bool(self.spool.recover_and_list_files())
            if self._may_have_spooled_steps:
                return None
            callbacks = self._spool_callbacks
            self._spool_callbacks = []
            return callbacks

    def log_spool_error(self, error: OSError) -> None:
        if not self._has_logged_spool_error:
            self._has_logged_spool_error = True
            logger.warning("runtab cannot write its spool (%s), so steps wait in memory. Set RUNTAB_SPOOL_DIR.", error)

    def _pop_merged_batch(self) -> EncodedBatch:
        """Remove the first waiting batches, as many as fit in one request, and return them as one."""
        batches = [self._waiting.popleft()]
        size_bytes = batches[0].size_bytes
        step_count = len(batches[0].steps)
        while self._waiting:
            size_bytes += self._waiting[0].size_bytes
            step_count += len(self._waiting[0].steps)
            if size_bytes > MAX_BATCH_BYTES or step_count > MAX_BATCH_STEPS:
                break
            batches.append(self._waiting.popleft())
        return _merge_batches(batches)


def _merge_batches(batches: list[EncodedBatch]) -> EncodedBatch:
    merged = EncodedBatch()
    for batch in batches:
        merged.steps += batch.steps
        merged.ack_callbacks += batch.ack_callbacks
        merged.journaled_step_ids += batch.journaled_step_ids
        merged.size_bytes += batch.size_bytes
        merged.created_at = min(merged.created_at, batch.created_at)
    return merged
