"""Polls the tracker for the policy on a background thread, while the SDK is in use."""

import math
import os
import threading
from contextlib import suppress
from contextvars import Context
from time import monotonic

import orjson

from runtab.budgets.policy import Policy
from runtab.config import Config
from runtab.export.atomic_write import write_atomically
from runtab.internal_errors import suppress_internal_errors
from runtab.transport import Response, Transport, TransportError

POLL_INTERVAL_S = 0.7
REQUEST_TIMEOUT_S = 5
REFRESH_TIMEOUT_S = 3
MAX_AGE_S = 8  # longer than any one poll, so it passes only in a process that was idle, frozen or forked
IDLE_TIMEOUT_S = 120


class PolicyPoller:
    """Keeps `policy` current for one tracker, with a copy on disk for processes that start during an outage."""

    def __init__(self, config: Config, transport: Transport | None, policy: Policy | None = None) -> None:
        self.policy = policy or Policy()
        self.is_failing = False
        self.failing_since = math.inf
        self.failure_status = 0  # the HTTP status of the last poll, if it failed and retrying will not help
        self._failure_message = "it sent no usable policy"
        self.fresh_until = 0 if transport else math.inf
        self._transport = transport
        self._config = config
        self._condition = threading.Condition()
        self._wakeup = threading.Event()
        self._is_polling = False
        self._is_used = False

    @property
    def is_stale(self) -> bool:
        """Whether `get_fresh_policy` would wait."""
        return monotonic() > self.fresh_until

    @property
    def is_key_rejected(self) -> bool:
        return self.failure_status in (401, 403)

    def describe_failure(self) -> str:
        if self.is_key_rejected:
            return f"the tracker at {self._config.url} rejected RUNTAB_API_KEY with HTTP {self.failure_status}"
        return f"the request to the tracker at {self._config.url} failed: {self._failure_message}"

    def get_fresh_policy(self) -> Policy:
        """Return the policy. If it is stale, first wait up to REFRESH_TIMEOUT_S for the tracker."""
        self._is_used = True
        if monotonic() > self.fresh_until:  # `is_stale`, inlined because every step passes here
            with suppress_internal_errors:
                self._wait_for_refresh()
        return self.policy

    def get_cached_policy(self) -> Policy:
        """Return the policy without waiting."""
        self._is_used = True
        if monotonic() > self.fresh_until:
            with suppress_internal_errors:
                self.start()
        return self.policy

    def start(self) -> None:
        """Start the polling thread, unless it is running."""
        with self._condition:
            if self._transport and not self._is_polling:
                thread = threading.Thread(target=self._run, name="runtab-policy", daemon=True)
                Context().run(thread.start)
                self._is_polling = True

    def stop(self) -> None:
        with self._condition:
            self._transport = None
            self.fresh_until = math.inf
            self._condition.notify_all()
        self._wakeup.set()

    def _wait_for_refresh(self) -> None:
        with self._condition:
            if self._is_polling:
                self._wakeup.set()
            self.start()
            if not self._condition.wait_for(lambda: not self.is_stale, REFRESH_TIMEOUT_S):
                self._apply_result(TransportError(f"no response in {REFRESH_TIMEOUT_S} s"))

    def _run(self) -> None:
        used_at = monotonic()
        while transport := self._transport:
            with self._condition:
                if self._is_used:
                    self._is_used = False
                    used_at = monotonic()
                if monotonic() > used_at + IDLE_TIMEOUT_S:
                    self._is_polling = False
                    self.fresh_until = 0
                    return
            with suppress_internal_errors:
                self._poll(transport)
            self._wakeup.wait(POLL_INTERVAL_S)
            self._wakeup.clear()

    def _poll(self, transport: Transport) -> None:
        result: Response | TransportError
        try:
            result = transport.request("GET", f"/policy?version={self.policy.version}", timeout_s=REQUEST_TIMEOUT_S)
        except TransportError as error:
            result = error
        self._apply_result(result)

    def _apply_result(self, result: Response | TransportError) -> None:
        """Adopt a new policy. After a failure with no policy yet, load the copy on disk."""
        status, body = result if isinstance(result, Response) else Response(status=0, body=None)
        has_policy = status == 200 and isinstance(body, dict) and "version" in body
        with self._condition:
            if not self._transport:
                return
            self.is_failing = not (has_policy or status == 204)
            self.failure_status = status if self.is_failing else 0
            if self.is_failing:
                self._failure_message = f"HTTP {status}" if status else str(result)
            try:
                if has_policy and body["version"] != self.policy.version:
                    self.policy = Policy(body, previous=self.policy)
                    self._save_copy(body)
                elif self.is_failing and not self.policy.version:
                    self._transport.log_connection_error(result)
                    with suppress(OSError, ValueError), open(self._copy_path, "rb") as file:
                        self.policy = Policy(orjson.loads(file.read()))
            finally:  # set last, because callers read it without the lock
                if not self.policy.version:
                    self.failing_since = min(self.failing_since, monotonic())
                self.fresh_until = monotonic() + MAX_AGE_S
                self._condition.notify_all()

    @property
    def _copy_path(self) -> str:
        return f"{self._config.project_directory}.policy"

    def _save_copy(self, document: object) -> None:
        with suppress(OSError):  # the disk may be read-only
            os.makedirs(self._config.spool_directory, mode=0o700, exist_ok=True)
            write_atomically(self._copy_path, orjson.dumps(document))
