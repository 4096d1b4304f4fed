"""Propagates the current step to new threads and thread pools, which Python starts with an empty context."""

import functools
import operator
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from typing import Any

from runtab.budgets.stream_holds import PoolJob
from runtab.integrations.base import Integration
from runtab.tracing.step import Step, current_step, get_parent_step, thread_parent_step

POOL_SUBMIT_METHODS = ("apply_async", "_map_async", "imap", "imap_unordered")  # a pool's other methods call these
_POOL_MAP_METHODS = ("map", "map_async", "imap", "imap_unordered", "starmap", "starmap_async")


class ThreadingIntegration(Integration):
    name = "threading"

    def install(self) -> None:
        threading.Thread.start = self._wrap_start(threading.Thread.start)  # type: ignore[method-assign]
        ThreadPoolExecutor.submit = self._wrap_submit(ThreadPoolExecutor.submit)  # type: ignore[method-assign]
        for method_name in POOL_SUBMIT_METHODS:
            setattr(ThreadPool, method_name, self._wrap_submit(getattr(ThreadPool, method_name)))
        for method_name in _POOL_MAP_METHODS:
            map_items = self._wrap_map(getattr(ThreadPool, method_name), unpacks_items=method_name.startswith("star"))
            setattr(ThreadPool, method_name, map_items)

    def _wrap_start(self, start: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(start)
        def start_in_step(thread: threading.Thread, *args: Any, **kwargs: Any) -> None:
            if self.is_enabled and (step := get_parent_step()) is not None and thread.ident is None:
                _bind_thread_to_step(thread, step)
            start(thread, *args, **kwargs)

        return start_in_step

    def _wrap_submit(self, submit: Callable[..., Any]) -> Callable[..., Any]:
        """Bind each submitted function to the submitter's step, and the pool's threads to none."""

        @functools.wraps(submit)
        def submit_in_step(pool: object, /, *args: Any, **kwargs: Any) -> Any:
            if not self.is_enabled or _is_interpreter_pool(pool):
                return submit(pool, *args, **kwargs)
            if args:
                args = (_bind_function_to_step(args[0], get_parent_step()), *args[1:])
            elif "func" in kwargs:
                kwargs["func"] = _bind_function_to_step(kwargs["func"], get_parent_step())
            with current_step.set(None):
                return submit(pool, *args, **kwargs)

        return submit_in_step

    def _wrap_map(self, map_items: Callable[..., Any], unpacks_items: bool) -> Callable[..., Any]:
        """In a run with a checkpoint, make each item a branch, so that it receives the results of its own calls."""

        @functools.wraps(map_items)
        def map_in_branches(
            pool: object, func: Callable[..., Any], iterable: Iterable[Any], *args: Any, **kwargs: Any
        ) -> Any:
            step = get_parent_step() if self.is_enabled else None
            if step is None or (checkpoint := step.scope.checkpoint) is None:
                return map_items(pool, func, iterable, *args, **kwargs)
            # `imap` iterates on a thread of the pool, so the items' branches are created inside a branch of the map.
            bind_item = checkpoint.bind_function(step, lambda: checkpoint.bind_function(step, func, func), func)
            if unpacks_items:
                return map_items(pool, operator.call, ((bind_item(), *item) for item in iterable), *args, **kwargs)
            calls = (functools.partial(bind_item(), item) for item in iterable)
            return map_items(pool, operator.call, calls, *args, **kwargs)

        return map_in_branches


def _is_interpreter_pool(pool: object) -> bool:
    """Its functions run in subinterpreters, which can neither receive a closure nor import the SDK's dependencies."""
    module = sys.modules.get("concurrent.futures.interpreter")
    return module is not None and isinstance(pool, module.InterpreterPoolExecutor)


def _bind_thread_to_step(thread: threading.Thread, step: Step) -> None:
    run = thread.run
    if checkpoint := step.scope.checkpoint:
        run = checkpoint.bind_function(step, run, target=getattr(thread, "_target", None) or run)

    def run_in_step() -> None:
        vars(thread).pop("run", None)  # breaks the reference cycle
        current_step.set(step)
        thread_parent_step.set(step)
        run()

    vars(thread)["run"] = run_in_step


def _bind_function_to_step(function: Callable[..., Any], step: Step | None) -> Callable[..., Any]:
    submitter = threading.current_thread()
    if step and (checkpoint := step.scope.checkpoint):
        function = checkpoint.bind_function(step, function, target=function)

    def call_in_step(*args: Any, **kwargs: Any) -> Any:
        with current_step.set(step), thread_parent_step.set(None), PoolJob(submitter):
            return function(*args, **kwargs)

    return call_in_step
