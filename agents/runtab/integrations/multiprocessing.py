"""Propagates the configuration and the current step to child processes and process pools."""

import functools
import os
import pickle
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing.pool import Pool, ThreadPool
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from runtab.client import get_client
from runtab.config import Config
from runtab.integrations.base import Integration
from runtab.integrations.threading import POOL_SUBMIT_METHODS
from runtab.internal_errors import logger, suppress_internal_errors
from runtab.tracing import transfer
from runtab.tracing.step import Step, current_step, get_parent_step, thread_parent_step


class ProcessPoolIntegration(Integration):
    """The base of the integrations that patch a process pool."""

    def __init__(self) -> None:
        super().__init__()
        # By process or pending result. A shared limit's file exists only while its step is referenced.
        self._transferred_steps: WeakKeyDictionary[object, Step] = WeakKeyDictionary()

    def wrap_submit(self, submit: Callable[..., Any]) -> Callable[..., Any]:
        """Bind each submitted function to the submitter's step, and workers that start on demand to none."""

        @functools.wraps(submit)
        def submit_in_context(pool: object, /, *args: Any, **kwargs: Any) -> Any:
            if not self.is_enabled or isinstance(pool, ThreadPool):
                return submit(pool, *args, **kwargs)
            step = get_parent_step()
            context = _capture_context(step, include_mask=False) or _ParentContext()
            if args:
                args = (_FunctionInContext(args[0], context), *args[1:])
            elif "func" in kwargs:
                kwargs["func"] = _FunctionInContext(kwargs["func"], context)
            with current_step.set(None):
                result = submit(pool, *args, **kwargs)
            self._retain_step(result, step)
            return result

        return submit_in_context

    def _retain_step(self, owner: object, step: Step | None) -> None:
        if step and step.scope.limits:
            with suppress_internal_errors:
                self._transferred_steps[owner] = step


class MultiprocessingIntegration(ProcessPoolIntegration):
    name = "multiprocessing"

    def install(self) -> None:
        BaseProcess.start = self._wrap_start(BaseProcess.start)  # type: ignore[method-assign]
        ProcessPoolExecutor.submit = self.wrap_submit(ProcessPoolExecutor.submit)  # type: ignore[method-assign]
        for method_name in POOL_SUBMIT_METHODS:
            setattr(Pool, method_name, self.wrap_submit(getattr(Pool, method_name)))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._share_current_limits)

    def _share_current_limits(self) -> None:
        if self.is_enabled and (step := get_parent_step()):
            with suppress_internal_errors:
                transfer.share_limits(step)

    def _wrap_start(self, start: Callable[[BaseProcess], None]) -> Callable[..., None]:
        @functools.wraps(start)
        def start_in_context(process: BaseProcess) -> None:
            step = get_parent_step()
            context = _capture_context(step, include_mask=True) if self.is_enabled else None
            if context is None or "run" in vars(process):
                return start(process)
            vars(process)["run"] = functools.partial(_run_process, process, context)
            try:
                start(process)
            finally:
                del vars(process)["run"]
            return self._retain_step(process, step)

        return start_in_context


class _ParentContext(NamedTuple):
    """What a child process needs of its parent. Each part that may fail to unpickle is pickled separately."""

    config: Config | None = None  # without `mask`; None if `init` was not called
    pickled_mask: bytes | None = None  # None if there is no `mask`, and empty if it is not transferred
    pickled_step: bytes | None = None

    def restore(self) -> Step | None:
        """Initialize this process as its parent is, unless it has been initialized, and return the parent's step."""
        client = get_client()
        with suppress_internal_errors:
            if self.config and not client.is_initialized:
                client.initialize(self._restore_mask(self.config))
        with suppress_internal_errors:
            if self.pickled_step:
                client.enable_propagation()
                return transfer.deserialize_step(self.pickled_step)
        return None

    def _restore_mask(self, config: Config) -> Config:
        if self.pickled_mask is None:
            return config
        with suppress(Exception):
            return config._replace(mask=pickle.loads(self.pickled_mask))
        logger.warning(
            "runtab sends no content from this child process, which cannot import the mask that init received. "
            "Define mask at the top level of a module, and call init before creating a pool."
        )
        return config._replace(capture_content=False)


class _FunctionInContext:
    """A picklable function that runs in the step that submitted it."""

    def __init__(self, function: Callable[..., Any], context: _ParentContext) -> None:
        self._function = function
        self._context = context

    @functools.cached_property
    def _step(self) -> Step | None:
        return self._context.restore()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with current_step.set(self._step), thread_parent_step.set(None):
            return self._function(*args, **kwargs)


def _capture_context(step: Step | None, *, include_mask: bool) -> _ParentContext | None:
    """Return None if there is nothing to transfer. A mask can be large, so it goes with a process and not each task."""
    client = get_client()
    if not (step or client.is_initialized):
        return None
    config = client.config
    pickled_mask = None if config.mask is None else b""
    if config.mask is not None and include_mask:
        with suppress(Exception):  # a lambda or a local function
            pickled_mask = pickle.dumps(config.mask)
    pickled_step = None
    with suppress_internal_errors:
        pickled_step = transfer.serialize_step(step) if step else None
    return _ParentContext(config._replace(mask=None) if client.is_initialized else None, pickled_mask, pickled_step)


def _run_process(process: BaseProcess, context: _ParentContext) -> None:
    del vars(process)["run"]
    current_step.set(context.restore())
    process.run()
