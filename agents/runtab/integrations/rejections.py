"""Lets BudgetExceeded through the libraries that would wrap it in their own error, retry it or fall back from it."""

import logging
import sys
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import wrapt

from runtab.errors import BudgetExceeded, find_budget_exceeded
from runtab.integrations.base import Integration
from runtab.integrations.patching import Args, Kwargs, Method, patch_on_import, wrap_on_import

MAX_CHAIN_LENGTH = 16  # a chain of causes can be cyclic


class _ErrorHandler(NamedTuple):
    """A function that a library calls in an `except` block, to wrap, retry or suppress the error."""

    module_name: str
    attribute_path: str
    packages: tuple[str, ...] = ()  # whose `except` blocks call it; by default the package of `module_name`


_ERROR_HANDLERS = (
    _ErrorHandler("anthropic", "APIConnectionError.__init__"),
    _ErrorHandler("openai", "APIConnectionError.__init__"),
    _ErrorHandler("openai._base_client", "SyncAPIClient._sleep_for_retry"),
    _ErrorHandler("openai._base_client", "AsyncAPIClient._sleep_for_retry"),
    _ErrorHandler("botocore.exceptions", "HTTPClientError.__init__", ("botocore", "aiobotocore")),
    # `exception_type`, which maps every error, is imported by name in many modules. This is the first thing it calls.
    _ErrorHandler("litellm.litellm_core_utils.exception_mapping_utils", "_request_debug_info"),
    _ErrorHandler("litellm.litellm_core_utils.streaming_handler", "CustomStreamWrapper._handle_stream_fallback_error"),
    _ErrorHandler("litellm.router_rust.core", "_Driver._failed"),
    _ErrorHandler("litellm", "acompletion_with_retries"),
    _ErrorHandler("litellm", "aresponses_with_retries"),
    _ErrorHandler("langchain.agents.middleware.model_fallback", "should_fallback_on"),
    _ErrorHandler("langchain.agents.middleware.model_retry", "should_retry_exception"),
    _ErrorHandler("langchain.agents.middleware.tool_retry", "should_retry_exception"),
    # CrewAI would return the text of a stream that a budget has cut short.
    _ErrorHandler(
        "crewai.utilities.exceptions.context_window_exceeding_exception",
        "LLMContextLengthExceededError._is_context_length_exceeded_error",
    ),
)


class RejectionsIntegration(Integration):
    """Apart from LangChain's retry and fallback wrappers, each patch is on an error path of its library."""

    name = "rejections"

    def install(self) -> None:
        for handler in _ERROR_HANDLERS:
            packages = handler.packages or (handler.module_name.partition(".")[0],)
            wrap_on_import(handler.module_name, handler.attribute_path, partial(self._raise_caught_rejection, packages))
        patch_on_import("litellm.litellm_core_utils.fallback_utils", self._patch_litellm_fallbacks)
        wrap_on_import("crewai.agent.core", "Agent._check_execution_error", self._check_crewai_error)
        wrap_on_import("langgraph.pregel._retry", "_should_retry_on", self._should_retry_node)
        for method_name in ("_sync_retrying", "_async_retrying"):
            wrap_on_import("langchain_core.runnables.retry", f"RunnableRetry.{method_name}", self._build_retrying)
        for method_name in ("invoke", "ainvoke", "stream", "astream", "batch", "abatch"):
            wrapper = partial(self._call_with_fallbacks, "batch" in method_name)
            wrap_on_import("langchain_core.runnables.fallbacks", f"RunnableWithFallbacks.{method_name}", wrapper)

    def _raise_caught_rejection(
        self, packages: tuple[str, ...], method: Method, instance: object, args: Args, kwargs: Kwargs
    ) -> Any:
        if self.is_enabled and (rejection := _find_caught_rejection(packages)):
            raise rejection
        return method(*args, **kwargs)

    def _patch_litellm_fallbacks(self, module: ModuleType) -> None:
        """Logging is all that the `except` blocks of `completion(fallbacks=...)` have in common."""
        module_logger = logging.LoggerAdapter(module.verbose_logger)
        wrapper = partial(self._raise_caught_rejection, (module.__name__,))
        wrapt.wrap_function_wrapper(module_logger, "exception", wrapper)
        vars(module)["verbose_logger"] = module_logger

    def _check_crewai_error(self, method: Method, agent: object, args: Args, kwargs: Kwargs) -> Any:
        """`method` emits the agent's error event, then raises, or returns to have the task executed again."""
        rejection = find_budget_exceeded(sys.exception()) if self.is_enabled else None
        try:
            return method(*args, **kwargs)
        finally:
            if rejection:
                raise rejection

    def _should_retry_node(self, method: Method, instance: object, args: Args, kwargs: Kwargs) -> Any:
        return not (self.is_enabled and find_budget_exceeded(args[-1])) and method(*args, **kwargs)

    def _build_retrying(self, method: Method, runnable: object, args: Args, kwargs: Kwargs) -> Any:
        retrying = method(*args, **kwargs)  # tenacity's
        if self.is_enabled:
            should_retry = retrying.retry
            retrying.retry = lambda state: not find_budget_exceeded(state.outcome.exception()) and should_retry(state)
        return retrying

    def _call_with_fallbacks(self, is_batch: bool, method: Method, runnable: Any, args: Args, kwargs: Kwargs) -> Any:
        """A caller who lists BudgetExceeded in `exceptions_to_handle` wants the fallback, such as a cheaper model."""
        if not self.is_enabled or BudgetExceeded in runnable.exceptions_to_handle:
            return method(*args, **kwargs)
        function = getattr(method, "__func__", None) or method.__wrapped__  # type: ignore[attr-defined]
        return function(_FallbacksProxy(runnable, is_batch), *args, **kwargs)


class _FallbacksProxy:
    """A `RunnableWithFallbacks` whose `exceptions_to_handle` matches no rejection."""

    def __init__(self, runnable: Any, is_batch: bool) -> None:
        self._runnable = runnable
        self._is_batch = is_batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runnable, name)

    @property
    def exceptions_to_handle(self) -> Any:
        """A batch passes this to `isinstance`. The other methods evaluate it in an `except` clause."""
        error_classes = self._runnable.exceptions_to_handle
        if not self._is_batch:
            return () if find_budget_exceeded(sys.exception()) else error_classes

        class Matcher(type):
            def __instancecheck__(cls, error: Any) -> bool:
                return isinstance(error, error_classes) and not find_budget_exceeded(error)

        return Matcher("HandledError", (), {})


def _find_caught_rejection(packages: tuple[str, ...]) -> BudgetExceeded | None:
    """Return the BudgetExceeded that one of `packages` has caught, and is handling or has wrapped.

    One that the host has caught is also in the chain, if the host makes another call in its `except` block.
    """
    error = sys.exception()
    for _ in range(MAX_CHAIN_LENGTH):
        if error is None or isinstance(error, BudgetExceeded):
            break
        error = error.__cause__ or error.__context__
    if not isinstance(error, BudgetExceeded) or error.__traceback__ is None:
        return None
    module_name = error.__traceback__.tb_frame.f_globals.get("__name__", "")
    return error if any(f"{module_name}.".startswith(f"{package}.") for package in packages) else None
