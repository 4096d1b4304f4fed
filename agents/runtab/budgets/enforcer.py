"""The budget state of a process, which the Client owns, and the checks that need no hold."""

import gc
import math
import threading
from random import Random
from time import monotonic
from weakref import WeakSet

from runtab.budgets.denial import Delay
from runtab.budgets.hold_renewer import HoldRenewer
from runtab.budgets.io_driver import IODriver
from runtab.budgets.policy_poller import PolicyPoller
from runtab.budgets.retry_queue import RetryQueue
from runtab.budgets.stream_holds import StreamHolds
from runtab.budgets.wait_queue import WaitQueues
from runtab.config import Config
from runtab.core import budget_errors
from runtab.core.estimation import UsageEstimator
from runtab.errors import BudgetExceeded
from runtab.internal_errors import suppress_internal_errors
from runtab.local_limits import Remaining
from runtab.step_data import Scope, StepData
from runtab.transport import Transport

MIN_COLLECTION_INTERVAL_S = 30
MAX_POLICY_WAIT_S = 10  # from the first failed request for the policy, for a tracker that is starting


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.awaited_steps: WeakSet[StepData] = WeakSet()  # steps with holds that run on this thread's event loop


class BudgetEnforcer:
    hold_renewer: HoldRenewer

    def __init__(self, config: Config) -> None:
        self.config = config
        self.transport: Transport | None = None
        self.estimator = UsageEstimator(config.hold_output_tokens)
        self.policy_poller = PolicyPoller(config, None)
        self._collected_at = -math.inf
        self._create_process_state()

    def configure(self, config: Config, transport: Transport | None) -> None:
        """Discard the cached policy, and start polling `transport`."""
        if transport is not self.transport:
            self.hold_renewer.transport = None
            self.hold_renewer = HoldRenewer(transport)
        self.config = config
        self.transport = transport
        self.estimator.hold_output_tokens = config.hold_output_tokens
        old_poller = self.policy_poller
        self.policy_poller = PolicyPoller(config, transport)
        old_poller.stop()
        self.policy_poller.start()

    def reset_after_fork(self) -> None:
        """Keep the policy, and leave the parent's holds to the parent."""
        self.policy_poller = PolicyPoller(self.config, self.transport, self.policy_poller.policy)
        self._create_process_state()

    def check_free_step(self, scope: Scope) -> BudgetExceeded | None:
        """Count a step that costs nothing against `max_steps`. Return the error to raise if it may not begin."""
        policy = self.policy_poller.get_fresh_policy()
        if policy.has_stops and (error := policy.find_stop_error(scope)):
            return error
        if scope.limits and scope.limits.step_limits:
            with self.local_lock:
                return scope.limits.count_step()
        return None

    def needs_admission(self, scope: Scope) -> bool:
        """Return False if no limit, stop or outage can apply to a paid step in `scope`, so that it needs no hold."""
        poller = self.policy_poller
        if scope.limits or monotonic() > poller.fresh_until or not self._is_policy_usable():
            return True
        policy = poller.get_cached_policy()
        if policy.has_stops and policy.find_stop_error(scope):
            return True
        return policy.has_budgets and bool(policy.find_budgets(scope, uses_tokens=True))

    def check_policy_known(self) -> Delay | None:
        """Return None if the cached policy may admit a paid call. Otherwise delay it, or raise BudgetExceeded."""
        if self._is_policy_usable():
            return None
        if self.config.is_url_invalid:
            raise budget_errors.make_unknown_policy_error("RUNTAB_URL is not a valid URL")
        poller = self.policy_poller
        error = budget_errors.make_unknown_policy_error(poller.describe_failure())
        if poller.failure_status or monotonic() > poller.failing_since + MAX_POLICY_WAIT_S:
            raise error
        return Delay("outage", error)

    def fail_closed(self, error: Exception, scope: Scope | None) -> None:
        """Log the internal `error`, and raise BudgetExceeded if a budget could cover the call in `scope`."""
        suppress_internal_errors.log_or_raise(error)
        if self.config.on_outage == "stop" and (self.transport or (scope and scope.limits)):
            raise budget_errors.make_internal_error(error) from error

    async def refresh_policy_async(self) -> None:
        """Wait for a stale policy without blocking the event loop, so that `check_free_step` does not wait."""
        if self.policy_poller.is_stale:
            await self.io_driver.run_operation_async(self.policy_poller.get_fresh_policy)

    def is_stopped(self, scope: Scope) -> bool:
        """Return whether the run is stopped or its agent suspended, without waiting."""
        return self.policy_poller.get_cached_policy().find_stop_error(scope) is not None

    def get_remaining(self, scope: Scope) -> Remaining:
        with self.local_lock:
            return scope.limits.get_remaining() if scope.limits else Remaining()

    def collect_dropped_streams(self) -> None:
        """Run the garbage collector, at a limited rate, to end dropped streams that are in reference cycles."""
        if monotonic() > self._collected_at + MIN_COLLECTION_INTERVAL_S:
            self._collected_at = monotonic()
            gc.collect()

    def _is_policy_usable(self) -> bool:
        poller = self.policy_poller
        if self.transport is None:
            is_known = not self.config.is_url_invalid
        else:
            is_known = poller.policy.version != "" and not (poller.is_failing and poller.is_key_rejected)
        return is_known or self.config.on_outage == "continue"

    def _create_process_state(self) -> None:
        # Reentrant, because the garbage collector can end a dropped stream's step on a thread that holds the lock.
        self.local_lock = threading.RLock()
        self.hold_renewer = HoldRenewer(self.transport)
        self.io_driver = IODriver()
        self.wait_queues = WaitQueues()
        self.retry_queue = RetryQueue()
        self.stream_holds = StreamHolds()
        self.published_steps: WeakSet[StepData] = WeakSet()  # whose context the tracker has
        self.thread_state = _ThreadState()
        self.jitter = Random()
