"""Propagates the current step to gevent's greenlets, and keeps the SDK's threads working under its monkey patching."""

import os
import sys
import threading
from contextvars import Context
from types import ModuleType
from typing import Any

from runtab.client import get_client
from runtab.integrations.base import Integration
from runtab.integrations.patching import patch_on_import
from runtab.internal_errors import suppress_internal_errors
from runtab.tracing.step import current_step, get_parent_step

_MODULES_WITH_SSL_CONTEXT = ("urllib3.util", "urllib3.util.ssl_")


class GeventIntegration(Integration):
    name = "gevent"

    def __init__(self) -> None:
        super().__init__()
        self._greenlet_by_thread: dict[threading.Thread, Any] = {}  # the SDK's threads at the last fork

    def install(self) -> None:
        patch_on_import("gevent", self._install_hooks)

    def reset_after_fork(self) -> None:
        """End the SDK's threads. As greenlets they survive a fork, and would share the parent's connections."""
        for thread, greenlet in self._greenlet_by_thread.items():
            threading._active[thread.ident] = thread  # type: ignore[attr-defined]  # an ending thread deletes its entry
            sys.modules["gevent"].kill(greenlet, SystemExit)
        self._greenlet_by_thread = {}

    def _install_hooks(self, gevent: ModuleType) -> None:
        gevent.Greenlet.add_spawn_callback(self._bind_greenlet_to_step)
        patch_on_import("gevent.events", lambda events: events.subscribers.append(self._on_event))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._find_sdk_greenlets)

    def _bind_greenlet_to_step(self, greenlet: Any) -> None:
        """Give `greenlet` the current step. It keeps it after that has ended, as an asyncio task does."""
        if self.is_enabled and (step := get_parent_step()) and greenlet.gr_context is None:
            context = Context()
            context.run(current_step.set, step)
            greenlet.gr_context = context

    def _on_event(self, event: Any) -> None:
        """Restart the SDK around `patch_all`, since a greenlet that waits on an unpatched lock blocks all others."""
        if not self.is_enabled:
            return
        events = sys.modules["gevent.events"]
        with suppress_internal_errors:
            if isinstance(event, events.GeventWillPatchAllEvent):
                get_client().suspend_threads()
            elif isinstance(event, events.GeventDidPatchAllEvent):
                get_client().resume_threads()
            elif isinstance(event, events.GeventWillPatchModuleEvent) and event.module_name == "ssl":
                _replace_ssl_context(event.source.SSLContext)

    def _find_sdk_greenlets(self) -> None:
        self._greenlet_by_thread = {}
        for thread in threading.enumerate():
            get_greenlet = getattr(vars(thread).get("_os_thread_handle"), "_get_greenlet", None)
            if self.is_enabled and thread.name.startswith("runtab-") and get_greenlet and (greenlet := get_greenlet()):
                self._greenlet_by_thread[thread] = greenlet


def _replace_ssl_context(ssl_context_class: type) -> None:
    """`init` imports urllib3, whose reference to the unpatched class would make HTTPS raise RecursionError."""
    for module_name in _MODULES_WITH_SSL_CONTEXT:
        if module := sys.modules.get(module_name):
            vars(module)["SSLContext"] = ssl_context_class
