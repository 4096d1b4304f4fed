"""Suppresses Python's warning about forking a multi-threaded process, when the only other threads are the SDK's."""

import os
import threading
import warnings

from runtab.integrations.base import Integration

_WARNING_PATTERN = r"This process \(pid=\d+\) is multi-threaded"


class ForkWarningIntegration(Integration):
    """The SDK's threads cannot deadlock a child, because `Client.reset_after_fork` replaces every lock they use."""

    name = "fork_warning"
    requires_tracker = True

    def install(self) -> None:
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._update_filter)

    def _update_filter(self) -> None:
        host_thread_count = sum(not thread.name.startswith("runtab-") for thread in threading.enumerate())
        # `filterwarnings` moves an equal filter to the front, so this also removes the one of an earlier fork.
        warnings.filterwarnings("ignore", _WARNING_PATTERN, DeprecationWarning)
        if host_thread_count > 1 or not self.is_enabled:
            del warnings.filters[0]  # type: ignore[attr-defined]
