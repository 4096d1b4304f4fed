"""`init`, `flush`, and the Client that owns all of the SDK's state in a process."""

import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterable
from functools import lru_cache
from importlib import import_module
from random import Random
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal, Protocol

from runtab.budgets.enforcer import BudgetEnforcer
from runtab.budgets.late_charges import PendingJobs
from runtab.config import INTEGRATION_PATHS, PROPAGATION_INTEGRATIONS, Config, build_config, get_default_agent
from runtab.core import redaction
from runtab.core.providers.input_estimator import InputEstimator
from runtab.core.tool_history import ToolHistory
from runtab.internal_errors import logger, suppress_internal_errors
from runtab.step_data import StepData
from runtab.transport import Transport

if TYPE_CHECKING:
    from runtab.export.exporter import Exporter

FLUSH_TIMEOUT_S = 10
EXIT_TIMEOUT_S = 20
IDLE_TIMEOUT_S = 3  # at exit, a tracker that sends no response for this long is considered down
MAX_COUNTED_RUNS = 10_000
STEP_ID_BATCH_SIZE = 128


class InstalledIntegration(Protocol):
    """What the Client requires of `integrations.base.Integration`."""

    is_enabled: bool

    def enable(self) -> None: ...

    def reset_after_fork(self) -> None: ...


class Client:
    """Owns the configuration, the transport, the exporter, the budget enforcer and the integrations.

    A process has one Client, which `get_client` returns. With no tracker attached, it discards steps and enforces only
    the limits in code.
    """

    def __init__(self) -> None:
        self.config = Config(default_agent=get_default_agent())
        self.is_sending_content = False  # derived from `config`, because every step reads it twice
        self.transport: Transport | None = None
        self.exporter: Exporter | None = None
        self.budgets = BudgetEnforcer(self.config)
        self.pending_jobs = PendingJobs(self.budgets)
        self.input_estimator = InputEstimator()
        self.integrations: dict[str, InstalledIntegration] = {}
        self.shutdown_callbacks: list[Callable[[], None]] = []  # each ends the steps that would stay open at exit
        self.id_generator = Random()  # not `random` itself, which repeats ids in a host that seeds it
        self.unused_step_ids: list[str] = []
        self.get_tool_call_counter = lru_cache(MAX_COUNTED_RUNS)(lambda trace_id: itertools.count())  # for `step_index`
        self.open_checkpoint_logs: dict[str, object] = {}  # by directory
        self.checkpoint_sweep_times: dict[str, float] = {}  # when to next delete the expired ones, by root directory
        self.has_warned_of_no_tracker = False
        self.tool_history: ToolHistory[Any] = ToolHistory()
        self.is_initialized = False
        self.is_propagation_enabled = False
        self._lock = threading.RLock()
        self._exit_deadline: float | None = None
        self._suspended_running_steps: list[StepData] = []

    def initialize(self, config: Config) -> None:
        """Switch to `config`, and enable every integration that it does not disable."""
        self.configure(config)
        self.is_initialized = True
        for name in INTEGRATION_PATHS:
            self.enable_integration(name)
        self.is_propagation_enabled = True

    def enable_propagation(self) -> None:
        """Enable the integrations that carry a run and its limits in code to other threads and processes."""
        if not self.is_propagation_enabled:
            for name, module_names in PROPAGATION_INTEGRATIONS.items():
                if sys.modules.keys() & module_names:
                    self.enable_integration(name)
            self.is_propagation_enabled = True

    def configure(self, config: Config) -> None:
        """Switch to `config`. Steps that have already ended go to the tracker of the previous configuration."""
        with self._lock:
            if config != self.config:
                self._replace_exporter(config)
            with suppress_internal_errors:
                self.budgets.configure(config, self.transport)

    def enable_integration(self, name: str) -> None:
        """Apply the patches of the integration `name`, unless the configuration disables it."""
        with self._lock, suppress_internal_errors:
            if name in self.config.disabled_integrations:
                if name in self.integrations:
                    self.integrations[name].is_enabled = False
                return
            if name not in self.integrations:
                module_name, _, class_name = INTEGRATION_PATHS[name].rpartition(".")
                self.integrations[name] = getattr(import_module(module_name), class_name)()
            self.integrations[name].enable()

    def generate_step_ids(self) -> str:
        """Refill `unused_step_ids`, and return one more id. A batch costs a fraction of as many separate ids."""
        step_id, *self.unused_step_ids = self.id_generator.randbytes(8 * STEP_ID_BATCH_SIZE).hex(" ", 8).split()
        return step_id

    def on_step_started(self, step: StepData) -> None:
        if exporter := self.exporter or self._start_exporter():
            exporter.unreported_running_steps[step] = None

    def on_step_ended(self, step: StepData) -> None:
        if exporter := self.exporter or self._start_exporter():
            exporter.add_ended_step(step)
            if self._exit_deadline is not None:  # it ended in an exit hook that runs after ours
                self.flush(self._exit_deadline - monotonic(), IDLE_TIMEOUT_S)

    def flush(self, timeout_s: float = FLUSH_TIMEOUT_S, idle_timeout_s: float | None = None) -> int:
        """Send the ended steps, as `Exporter.flush` describes, and return the number that are unsent."""
        with suppress_internal_errors:
            if exporter := self.exporter or self._start_exporter():
                return exporter.flush(timeout_s, idle_timeout_s)
        return 0

    def shutdown(self, timeout_s: float = EXIT_TIMEOUT_S) -> None:
        """End the open streams, then send or spool every step. Later steps are flushed as each one ends."""
        for callback in self.shutdown_callbacks:
            with suppress_internal_errors:
                callback()
        self.budgets.retry_queue.run_operations()
        is_delivered = False
        with suppress_internal_errors:
            is_delivered = not self.exporter or self.exporter.drain(timeout_s, IDLE_TIMEOUT_S)
        self._exit_deadline = monotonic() + (IDLE_TIMEOUT_S if is_delivered else 0)

    def suspend_threads(self) -> None:
        """Send or spool the ended steps, and stop the exporter and the policy poller until `resume_threads`."""
        self.budgets.policy_poller.stop()
        if exporter := self.exporter:
            self.exporter = None
            self._suspended_running_steps = exporter.get_running_steps()
            exporter.drain(EXIT_TIMEOUT_S, IDLE_TIMEOUT_S)
            exporter.stop()

    def resume_threads(self) -> None:
        """Create new locks and connections. The threads start again when they are needed."""
        self._lock = threading.RLock()
        if self.transport:
            self.transport.close()
        self.budgets.reset_after_fork()
        while self._suspended_running_steps:
            self.on_step_started(self._suspended_running_steps.pop())

    def reset_after_fork(self) -> None:
        """Discard the parent's threads, locks, connections, holds and queued steps, in a forked child."""
        self._lock = threading.RLock()
        self._exit_deadline = None
        self.id_generator.seed()
        self.unused_step_ids = []
        self.open_checkpoint_logs = {}  # a file lock excludes the child
        self.exporter = None  # restarted by the child's first step, since most children only exec another program
        if self.transport:
            self.transport.reset_after_fork()
        self.budgets.reset_after_fork()
        for integration in self.integrations.values():
            integration.reset_after_fork()

    def _start_exporter(self) -> Exporter | None:
        """Takes no lock, because a step can end inside a finalizer or a signal handler."""
        if transport := self.transport:
            with suppress_internal_errors:
                from runtab.export.exporter import Exporter

                exporter = Exporter(self.config, transport)
                if self.exporter is None:  # another thread may have started one meanwhile
                    self.exporter = exporter
                    exporter.start()
        return self.exporter

    def _replace_exporter(self, config: Config) -> None:
        old_exporter = self.exporter
        is_same_tracker = (config.url, config.api_key) == (self.config.url, self.config.api_key)
        transport = self.transport if is_same_tracker else None
        with suppress_internal_errors:
            if config.url and not transport:
                redaction.mask_text("")  # imports the matcher here, since a fork could interrupt a background import
                transport = Transport(config.url, config.api_key)
        self.config = config
        self.is_sending_content = config.capture_content and bool(config.url)
        self.transport = transport
        self.exporter = None
        if old_exporter:
            with suppress_internal_errors:
                old_exporter.drain(EXIT_TIMEOUT_S, IDLE_TIMEOUT_S)
            old_exporter.stop()
        self._start_exporter()


_client = Client()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_client.reset_after_fork)


def get_client() -> Client:
    return _client


def init(
    url: str | None = None,
    api_key: str | None = None,
    *,
    capture_content: bool = True,
    hold_output_tokens: int | None = None,
    on_outage: Literal["stop", "continue"] | None = None,
    spool_dir: str | os.PathLike[str] | None = None,
    disabled_integrations: Iterable[str] = (),
    mask: Callable[[str], str] | None = None,
    mask_personal_data: bool = False,
    tags: Iterable[object] | None = None,
) -> None:
    """Connect to a tracker, and start recording model calls.

    `url`, `api_key` and `spool_dir` default to RUNTAB_URL, RUNTAB_API_KEY and RUNTAB_SPOOL_DIR. With neither a URL nor
    a key, nothing is sent, and limits in code still apply. `disabled_integrations` names the patches of the host to
    leave out. `mask` is applied to each string of content before it is sent, and `mask_personal_data` masks email
    addresses, phone numbers and card numbers. While the tracker's budgets cannot be learned, paid calls raise
    BudgetExceeded, unless `on_outage` or RUNTAB_ON_OUTAGE is "continue". `tags` and RUNTAB_TAGS apply to every run.
    """
    config = build_config(
        url=url,
        api_key=api_key,
        capture_content=capture_content,
        hold_output_tokens=hold_output_tokens,
        on_outage=on_outage,
        spool_dir=spool_dir,
        disabled_integrations=disabled_integrations,
        mask=mask,
        mask_personal_data=mask_personal_data,
        tags=tags,
    )
    if not (config.url or config.is_url_invalid or _client.has_warned_of_no_tracker):
        _client.has_warned_of_no_tracker = True
        logger.warning(
            "runtab has no RUNTAB_URL or RUNTAB_API_KEY, so nothing is recorded and no tracker budget applies. "
            "Limits in code still do."
        )
    _client.initialize(config)


def flush(timeout_s: float = FLUSH_TIMEOUT_S) -> int:
    """Send the steps recorded so far, waiting at most `timeout_s`. Return the number that are still unsent."""
    if not isinstance(timeout_s, int | float) or not timeout_s >= 0:
        raise ValueError(f"timeout_s must be a number of seconds, 0 or more, not {timeout_s!r}.")
    return _client.flush(timeout_s)
