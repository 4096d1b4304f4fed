"""Propagates the current step to the workers of joblib, and of its process pool, loky."""

from typing import Any
from weakref import WeakKeyDictionary

from runtab.integrations.multiprocessing import ProcessPoolIntegration
from runtab.integrations.patching import Args, Kwargs, Method, replace_on_import, wrap_on_import
from runtab.tracing.step import Step, current_step, get_parent_step, thread_parent_step


class JoblibIntegration(ProcessPoolIntegration):
    """`Parallel` submits only its first tasks from the caller's thread, and the rest from a thread of its pool."""

    name = "joblib"

    def __init__(self) -> None:
        super().__init__()
        self._caller_steps: WeakKeyDictionary[object, Step | None] = WeakKeyDictionary()  # by `Parallel` instance

    def install(self) -> None:
        for package in ("joblib.externals.loky", "loky"):
            replace_on_import(f"{package}.process_executor", "ProcessPoolExecutor.submit", self.wrap_submit)
        wrap_on_import("joblib.parallel", "Parallel.__call__", self._store_caller_step)
        wrap_on_import("joblib.parallel", "Parallel.dispatch_one_batch", self._dispatch_in_caller_step)

    def _store_caller_step(self, call: Method, parallel: object, args: Args, kwargs: Kwargs) -> Any:
        self._caller_steps[parallel] = get_parent_step()
        return call(*args, **kwargs)

    def _dispatch_in_caller_step(self, dispatch: Method, parallel: object, args: Args, kwargs: Kwargs) -> Any:
        if not self.is_enabled:
            return dispatch(*args, **kwargs)
        with current_step.set(self._caller_steps.get(parallel)), thread_parent_step.set(None):
            return dispatch(*args, **kwargs)
