"""`@tool`: records each call of a function as a step, without changing how the function behaves."""

import functools
import inspect
from annotationlib import Format, get_annotations
from collections.abc import Callable
from types import MethodType
from typing import Any, overload

from runtab.core.money import MAX_COST_USD, Amount, to_nanos, to_usd
from runtab.tools.execution_context import ContextParameter
from runtab.tools.recorder import CONTEXT_KEYWORD, ToolRecorder, end_generator_step, end_tool_step
from runtab.tracing.signature import unwrap_function
from runtab.tracing.wrappers import wrap_in_step
from runtab.validation import parse_usd

RECORDER_ATTRIBUTE = "_runtab_recorder"


@overload
def tool[F: Callable[..., Any]](
    function: F,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    cost_usd: Amount | None = None,
    timeout_s: float | None = None,
) -> F: ...


@overload
def tool[F: Callable[..., Any]](
    function: str | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    cost_usd: Amount | None = None,
    timeout_s: float | None = None,
) -> Callable[[F], F]: ...


def tool(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    cost_usd: Amount | None = None,
    timeout_s: float | None = None,
) -> Any:
    """Record a function's calls as steps, and let `collect_tools` declare it to a model.

    `name` and `description` default to the function's name and docstring. `cost_usd` is charged for each call that
    starts. `timeout_s` applies only to dispatched calls. Decorating a tool again replaces the options that are passed,
    and still records one step per call.
    """
    validate_timeout(timeout_s)
    price_usd = _parse_price(cost_usd)
    decorate: Any = functools.partial(tool, name=name, description=description, cost_usd=cost_usd, timeout_s=timeout_s)
    if function is None or isinstance(function, str):
        return functools.partial(decorate, name=function or name)
    if isinstance(function, staticmethod | classmethod):
        return type(function)(decorate(function.__func__))
    if not callable(function) or inspect.isclass(function):
        raise TypeError(f"@tool takes a function, not {type(function).__name__}. Put @tool directly above `def`.")

    previous = find_recorder(function)
    if previous and previous.wrapper is getattr(function, "__func__", function):
        function = MethodType(previous.function, function.__self__) if inspect.ismethod(function) else previous.function
        name = name or previous.name
        description = description or previous.description
        price_usd = previous.cost_usd if cost_usd is None else price_usd
        timeout_s = timeout_s or previous.timeout_s

    original = unwrap_function(function) if isinstance(function, functools.partial) else function
    recorder = ToolRecorder(
        function,
        name=str(name or getattr(original, "__name__", type(original).__name__)),
        description=(inspect.getdoc(original) or "") if description is None else description,
        cost_usd=price_usd,
        timeout_s=timeout_s,
    )
    recorder.wrapper = _build_wrapper(recorder)
    return recorder.wrapper


def find_recorder(function: Any) -> ToolRecorder | None:
    """Return the recorder of a tool, also through bound methods, partials and decorators that use `functools.wraps`."""
    recorder = getattr(function, RECORDER_ATTRIBUTE, None)
    if isinstance(recorder, ToolRecorder):
        return recorder
    return find_recorder(function.func) if isinstance(function, functools.partial) else None


def validate_timeout(timeout_s: float | None) -> None:
    if timeout_s is not None and not (isinstance(timeout_s, int | float) and timeout_s > 0):
        raise ValueError(f"timeout_s must be a positive number of seconds, not {timeout_s!r}.")


def _parse_price(cost_usd: Amount | None) -> str | None:
    """Return `cost_usd` as a decimal string, or None if the tool is free."""
    amount = parse_usd("cost_usd", cost_usd) or 0
    if amount > MAX_COST_USD:
        raise ValueError(f"cost_usd must be at most {MAX_COST_USD:,}, not {amount}.")
    nanos = to_nanos(amount)
    return to_usd(nanos) if nanos else None


def _build_wrapper(recorder: ToolRecorder) -> Any:
    """Return a function of the same kind as `recorder.function`, with its metadata, that records each call."""
    function: Any = recorder.function
    # For a callable object, `__call__` determines whether it is async or a generator.
    target = function if inspect.isroutine(function) or isinstance(function, functools.partial) else function.__call__
    if recorder.context_parameter:
        target = _ContextInjector(target)
        target.context_parameter = recorder.context_parameter

    is_generator = inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target)
    end_step: Callable[..., None] = end_generator_step if is_generator else end_tool_step
    wrapper: Any = wrap_in_step(
        target, recorder.begin_step, end_step, begin_async=recorder.begin_step_async, wrap_returned_generator=False
    )
    functools.update_wrapper(wrapper, function)
    if not hasattr(function, "__name__"):
        wrapper.__name__ = recorder.name
        wrapper.__doc__ = recorder.description
    if recorder.context_parameter:
        _hide_parameter(wrapper, recorder, recorder.context_parameter.name)
    setattr(wrapper, RECORDER_ATTRIBUTE, recorder)
    return wrapper


def _hide_parameter(wrapper: Any, recorder: ToolRecorder, hidden_name: str) -> None:
    """Remove a parameter from the signature and annotations of `wrapper`, from which frameworks build schemas."""

    def annotate(format: Format) -> dict[str, Any]:
        """Evaluate the annotations on first use, as Python does: they may name classes that are defined later."""
        # With `Format.VALUE`, a hidden annotation that names a `TYPE_CHECKING` import would raise NameError.
        lenient_format = Format.FORWARDREF if format == Format.VALUE else format
        annotations = get_annotations(recorder.function, format=lenient_format)
        return {name: annotation for name, annotation in annotations.items() if name != hidden_name}

    parameters = [parameter for parameter in recorder.signature.parameters if parameter.name != hidden_name]
    wrapper.__signature__ = inspect.Signature(parameters, return_annotation=recorder.signature.return_annotation)
    wrapper.__annotate__ = annotate


class _ContextInjector(functools.partial[Any]):
    """Passes the `ExecutionContext` to a function. As a partial, it has the function's kind for `inspect`."""

    context_parameter: ContextParameter

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        args = self.context_parameter.inject_context(kwargs.pop(CONTEXT_KEYWORD), args, kwargs)
        return super().__call__(*args, **kwargs)
