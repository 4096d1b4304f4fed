"""Renews this process's holds on the tracker until their steps are acknowledged, and releases unused ones."""

import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from itertools import batched
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

import orjson

from runtab.core.protocol_limits import DEFAULT_HOLD_TTL_S, MAX_HOLD_BATCH_SIZE
from runtab.internal_errors import suppress_internal_errors
from runtab.transport import Transport, TransportError

if TYPE_CHECKING:
    from runtab.core.protocol import RenewRequest

TTL_S = DEFAULT_HOLD_TTL_S
RENEWALS_PER_TTL = 5
RETRY_INTERVAL_S = 0.5
REQUEST_TIMEOUT_S = 5
MAX_UNREAD_S = 2  # for a stream whose run has ended


class HoldId(NamedTuple):
    trace_id: str
    step_id: str


class HoldRenewer:
    """Runs a thread only while there are holds to renew or release."""

    def __init__(self, transport: Transport | None) -> None:
        self.transport = transport  # set to None to abandon the holds, which then expire
        self.active_holds: set[HoldId] = set()
        self._pending_release: set[HoldId] = set()
        self._read_time_getters: dict[HoldId, Callable[[], float]] = {}  # of the streams whose runs have ended
        self._lock = threading.RLock()
        self._wakeup = threading.Event()
        self._is_running = False

    def start_renewing(self, hold_id: HoldId) -> None:
        self.active_holds.add(hold_id)
        self._ensure_thread()

    def stop_renewing(self, hold_id: HoldId) -> None:
        self.active_holds.discard(hold_id)

    def expire_when_unread(self, hold_id: HoldId, get_read_at: Callable[[], float]) -> None:
        """Let the hold of a stream expire once the stream has not been read for MAX_UNREAD_S."""
        self._read_time_getters[hold_id] = get_read_at

    def release_hold(self, hold_id: HoldId) -> None:
        """Release the hold in the background, retrying until the tracker responds."""
        self.active_holds.discard(hold_id)
        self._pending_release.add(hold_id)
        self._ensure_thread()
        self._wakeup.set()

    def _ensure_thread(self) -> None:
        with self._lock:
            if not self._is_running:
                Context().run(threading.Thread(target=self._run, name="runtab-holds", daemon=True).start)
                self._is_running = True

    def _run(self) -> None:
        renewal_interval_s = TTL_S / RENEWALS_PER_TTL
        renewed_at = monotonic()
        while True:
            self._wakeup.wait(min(RETRY_INTERVAL_S, renewal_interval_s))
            self._wakeup.clear()
            with suppress_internal_errors, suppress(TransportError):
                self._send_releases()
                self._send_expirations()
                if (now := monotonic()) >= renewed_at + renewal_interval_s:
                    self._send_renewals()
                    renewed_at = now
            with self._lock:
                if not self.transport:
                    self.active_holds.clear()
                    self._pending_release.clear()
                if not (self.active_holds or self._pending_release):
                    self._read_time_getters.clear()
                    self._is_running = False
                    return

    def _send_releases(self) -> None:
        for hold_ids in batched(self._pending_release.copy(), MAX_HOLD_BATCH_SIZE, strict=False):
            self._post_hold_ids("/holds/release", hold_ids)
            self._pending_release.difference_update(hold_ids)

    def _send_expirations(self) -> None:
        for hold_id, get_read_at in self._read_time_getters.copy().items():
            if hold_id in self.active_holds and monotonic() > get_read_at() + MAX_UNREAD_S:
                self._post_hold_ids("/holds/renew", (hold_id,), ttl_s=1)
                self.active_holds.discard(hold_id)
            if hold_id not in self.active_holds:
                del self._read_time_getters[hold_id]

    def _send_renewals(self) -> None:
        for hold_ids in batched(self.active_holds.copy(), MAX_HOLD_BATCH_SIZE, strict=False):
            missing = self._post_hold_ids("/holds/renew", hold_ids).get("missing", ())
            self.active_holds.difference_update([HoldId(key["trace_id"], key["id"]) for key in missing])

    def _post_hold_ids(self, path: str, hold_ids: tuple[HoldId, ...], ttl_s: int | None = None) -> dict[str, Any]:
        if not (transport := self.transport):
            return {}
        request: RenewRequest = {"holds": [{"trace_id": trace_id, "id": step_id} for trace_id, step_id in hold_ids]}
        if ttl_s:
            request["ttl_s"] = ttl_s
        body = transport.request("POST", path, orjson.dumps(request), REQUEST_TIMEOUT_S).body
        return body if isinstance(body, dict) else {}
