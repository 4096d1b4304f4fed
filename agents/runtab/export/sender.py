"""The sender thread: posts buffered steps, then spooled steps, and a periodic heartbeat."""

from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate, batched
from time import monotonic
from typing import TYPE_CHECKING

import orjson

from runtab.core.protocol_limits import MAX_HEARTBEAT_RUNS
from runtab.export.buffer import MAX_BATCH_BYTES, MAX_BATCH_STEPS, BatchBuffer, Callback
from runtab.export.drop_counter import DropCounter
from runtab.export.encoding import EncodedStep
from runtab.export.sibling_spools import SiblingSpools
from runtab.export.spool import Spool, SpoolFile
from runtab.export.wakeup import WakeupEvent
from runtab.internal_errors import suppress_internal_errors
from runtab.transport import Response, Transport, TransportError

if TYPE_CHECKING:
    from runtab.core.protocol import DropReason, DropReport, Heartbeat

REQUEST_TIMEOUT_S = 30
MIN_BATCH_BYTES = 1024
HEARTBEAT_INTERVAL_S = 20
DROP_REPORT_INTERVAL_S = 1
SPOOL_SCAN_INTERVAL_S = 5  # finds the files of other processes
MIN_RETRY_DELAY_S = 0.25
MAX_RETRY_DELAY_S = 4

_BODY_ERROR_STATUSES = (400, 403, 413, 422)  # a web application firewall rejects a body with 403


class RequestRejectedError(Exception):
    """The key or the URL is wrong. The steps are valid, and are kept."""

    def __init__(self, response: Response) -> None:
        self.response = response


class BatchSender:
    def __init__(
        self,
        transport: Transport,
        buffer: BatchBuffer,
        sibling_spools: SiblingSpools,
        drop_counter: DropCounter,
        get_running_trace_ids: Callable[[], list[str]],
    ) -> None:
        self.wakeup = WakeupEvent()
        self.is_stopped = False
        self.last_success_at = 0.0
        self.last_failure_at = 0.0  # when the last failed attempt began
        self.last_rejection_at = 0.0  # likewise, for a RequestRejectedError
        self._transport = transport
        self._buffer = buffer
        self._sibling_spools = sibling_spools
        self._drop_counter = drop_counter
        self._get_running_trace_ids = get_running_trace_ids
        self._max_body_bytes = MAX_BATCH_BYTES  # lowered by each 413 response
        self._heartbeat_at = monotonic()
        self._spool_scanned_at = 0.0
        self._retry_at = 0.0
        self._retry_delay_s = MIN_RETRY_DELAY_S

    def retry_now(self) -> None:
        """Cancel the backoff."""
        self._retry_delay_s = MIN_RETRY_DELAY_S
        if self._retry_at:
            self._retry_at = 0.0
            self.wakeup.set()

    def run(self) -> None:
        with suppress_internal_errors:
            self._buffer.spool.write_owner()
            self._buffer.spool.delete_stale_temporary_files()
        while not self.is_stopped:
            has_more = False
            if monotonic() >= self._retry_at:
                with suppress_internal_errors:
                    has_more = self._send_pending()
            if not has_more:
                self.wakeup.wait(MIN_RETRY_DELAY_S)

    def _send_pending(self) -> bool:
        """Send one round of requests, or back off if one fails. Return whether more may be waiting."""
        started_at = monotonic()
        try:
            has_more = self._send_buffered_batch()
            self._send_heartbeat_if_due()
            return self._send_spooled_batch() or has_more
        except TransportError as error:
            self._transport.log_connection_error(error)
        except RequestRejectedError as error:
            self._transport.log_connection_error(error.response)
            self.last_rejection_at = started_at
        self.last_failure_at = started_at
        self._retry_at = monotonic() + self._retry_delay_s
        self._retry_delay_s = min(MAX_RETRY_DELAY_S, 2 * self._retry_delay_s)
        return False

    def _send_buffered_batch(self) -> bool:
        batch = self._buffer.take_batch()
        if batch is None:
            return False
        try:
            if batch.steps:
                self._send_steps(batch.steps)
        finally:
            self._buffer.complete_batch(batch)
        _run_callbacks(batch.ack_callbacks)
        return True

    def _send_spooled_batch(self) -> bool:
        is_scan_due = self._buffer.needs_spool_scan or monotonic() > self._spool_scanned_at + SPOOL_SCAN_INTERVAL_S
        if self.is_stopped or not is_scan_due:
            return False
        if self._send_sibling_batch():
            return True
        self._spool_scanned_at = monotonic()
        callbacks = self._buffer.scan_spool()
        if callbacks is not None:
            try:
                self._send_drop_reports()
            finally:
                _run_callbacks(callbacks)
            return False
        return self._try_send_oldest_files(self._buffer.spool)

    def _send_sibling_batch(self) -> bool:
        """Send one batch that another key of this project has spooled. Return False if none is left to send."""
        spools = self._sibling_spools.get_pending_spools()
        while spools:
            files = spools[-1].list_files()
            if files and self._try_send_oldest_files(spools[-1]) and files != spools[-1].list_files():
                return True
            with suppress(OSError):
                for heartbeat in spools.pop().consume_drop_reports():
                    self._post_heartbeat(heartbeat)
        return False

    def _try_send_oldest_files(self, spool: Spool) -> bool:
        """Return False if another process is sending `spool`."""
        with suppress(OSError), spool.try_acquire_sender_lock() as is_acquired:
            if is_acquired:
                self._send_oldest_files(spool)
            return is_acquired
        return False

    def _send_oldest_files(self, spool: Spool) -> None:
        with self._buffer.lock:
            files = _select_first_batch(spool.list_files())
            spool.files_in_flight = files
        steps = [step for file in files for step in spool.read_steps(file)]
        try:
            self._send_steps(steps)
        finally:
            with self._buffer.lock, suppress(OSError):  # on a full disk the files stay as they are
                spool.files_in_flight = []
                spool.replace_files(files, steps)

    def _send_steps(self, steps: list[EncodedStep]) -> None:
        """Post `steps`, removing each from the list once it is delivered or dropped.

        A rejected request is bisected, so that an oversized or malformed step affects no other.
        """
        max_step_count = MAX_BATCH_STEPS
        while steps:
            cumulative_bytes = list(accumulate([len(step.json) + 1 for step in steps[:max_step_count]]))
            chunk = steps[: max(1, bisect_right(cumulative_bytes, self._max_body_bytes))]
            response = self._post_steps(chunk)
            if _is_acknowledgment(response):
                for rejection in response.body["rejected"]:
                    self._drop_counter.record_dropped_steps(
                        [chunk[rejection["index"]]], "rejected", rejection["reason"]
                    )
                del steps[: len(chunk)]
                max_step_count = min(MAX_BATCH_STEPS, 2 * max_step_count)
                continue
            # If an empty request fails too, the cause is not in the steps.
            if response.status not in _BODY_ERROR_STATUSES or not _is_acknowledgment(self._post_steps([])):
                raise RequestRejectedError(response)
            if len(chunk) == 1:
                steps[:1] = self._reduce_rejected_step(chunk[0], response.status)
            elif response.status == 413:
                self._max_body_bytes = max(MIN_BATCH_BYTES, cumulative_bytes[len(chunk) - 1] // 2)
            max_step_count = max(1, len(chunk) // 2)
        self.last_success_at = monotonic()
        self._retry_delay_s = MIN_RETRY_DELAY_S
        self._transport.log_recovery()

    def _reduce_rejected_step(self, step: EncodedStep, status: int) -> list[EncodedStep]:
        """Return what to retry: `step` without its content, or nothing if it had none."""
        reason: DropReason = "too_large" if status == 413 else "rejected"
        if step.has_content:
            return self._drop_counter.drop_content([step], reason)
        self._drop_counter.record_dropped_steps([step], reason, f"HTTP {status}")
        return []

    def _post_steps(self, steps: list[EncodedStep]) -> Response:
        body = b'{"steps":[%b]}' % b",".join([step.json for step in steps])
        return self._transport.request("POST", "/steps", body, REQUEST_TIMEOUT_S)

    def _send_drop_reports(self) -> None:
        for heartbeat in self._buffer.spool.consume_drop_reports():
            self._post_heartbeat(heartbeat)
        if self._drop_counter.get_unreported_counts():
            self._send_heartbeat()

    def _send_heartbeat_if_due(self) -> None:
        elapsed_s = monotonic() - self._heartbeat_at
        are_drops_due = elapsed_s > DROP_REPORT_INTERVAL_S and self._drop_counter.get_unreported_counts()
        if are_drops_due or elapsed_s > HEARTBEAT_INTERVAL_S:
            self._send_heartbeat()

    def _send_heartbeat(self) -> None:
        drop_report = self._drop_counter.get_unreported_counts()
        chunks = list(batched(self._get_running_trace_ids(), MAX_HEARTBEAT_RUNS, strict=False))
        if drop_report and not chunks:
            chunks = [()]
        for trace_ids in chunks:
            self._post_heartbeat(encode_heartbeat(list(trace_ids), drop_report))
        self._heartbeat_at = monotonic()
        if drop_report:
            self._drop_counter.mark_reported(drop_report)

    def _post_heartbeat(self, heartbeat: bytes) -> None:
        response = self._transport.request("POST", "/heartbeat", heartbeat, REQUEST_TIMEOUT_S)
        if response.status in (401, 403):
            raise RequestRejectedError(response)


def encode_heartbeat(trace_ids: list[str], drop_report: DropReport | None) -> bytes:
    heartbeat: Heartbeat = {"trace_ids": trace_ids, "drops": drop_report}
    return orjson.dumps(heartbeat)


def _is_acknowledgment(response: Response) -> bool:
    """Return whether `response` is the tracker's. The status is not enough, since any web server may send 200."""
    return (
        response.status == 200 and isinstance(response.body, dict) and isinstance(response.body.get("rejected"), list)
    )


def _select_first_batch(files: list[SpoolFile]) -> list[SpoolFile]:
    """Return as many of the first `files` as fit in one request, and at least one."""
    cumulative_bytes = list(accumulate(file.size_bytes for file in files))
    return files[: max(1, bisect_right(cumulative_bytes, MAX_BATCH_BYTES))]


def _run_callbacks(callbacks: list[Callback]) -> None:
    for callback in callbacks:
        with suppress_internal_errors:
            callback()
