"""Tells a run's checkpoint of each task that the run creates, so that equal calls are matched to their own tasks."""

from typing import Any

from runtab.client import get_client
from runtab.integrations.base import Integration
from runtab.integrations.patching import Method, replace_on_import
from runtab.internal_errors import suppress_internal_errors
from runtab.tracing.step import current_step


class AsyncioIntegration(Integration):
    name = "asyncio"

    def enable(self) -> None:
        """Install the patch only in a process that has opened a checkpoint."""
        if get_client().open_checkpoint_logs or self._is_installed:
            super().enable()

    def install(self) -> None:
        replace_on_import("asyncio.base_events", "BaseEventLoop.create_task", self._wrap_create_task)

    def _wrap_create_task(self, original: Method) -> Method:
        def create_task(loop: object, /, *args: Any, **kwargs: Any) -> Any:
            task = original(loop, *args, **kwargs)
            step = current_step.get()
            if step and step.scope.checkpoint and self.is_enabled:
                with suppress_internal_errors:
                    step.scope.checkpoint.bind_task(step, task, args[0] if args else kwargs["coro"])
            return task

        return create_task
