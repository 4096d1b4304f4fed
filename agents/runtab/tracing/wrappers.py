"""Wraps a function, coroutine function or generator function in a step that is current only while its code runs."""

import functools
import inspect
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, cast

import orjson

from runtab import hashing
from runtab.client import get_client
from runtab.core.redaction import MAX_CONTENT_BYTES
from runtab.tracing.step import Step, current_step, restore_current_step, serialize_content

type Function = Callable[..., Any]
# A begin hook takes a call's args and kwargs, and returns its begun step.
type BeginHook = Callable[[tuple[Any, ...], dict[str, Any]], Step]
type AsyncBeginHook = Callable[[tuple[Any, ...], dict[str, Any]], Awaitable[Step]]
# An end hook takes the step, the call's result, and the exception that it raised.
type EndHook = Callable[[Step, Any, BaseException | None], None]
type AsyncEndHook = Callable[[Step, Any, BaseException | None], Awaitable[None]]

_TRUNCATION_MARKER = "… [cut: later items]"


class ReplayedResult(BaseException):
    """Raised by a begin hook, so that the wrapper returns `value` without a call.

    For a generator, `value` is the pair of its items and its return value.
    """

    def __init__(self, value: Any) -> None:
        self.value = value


class YieldedItems(list[Any]):
    """The serialized first items of a generator, and a digest of all of them. It keeps no item alive."""

    def __init__(self, step: Step) -> None:
        call = step.scope.checkpoint and step.scope.checkpoint.find_decorated_call(step)
        self._store_item = call.mark_generator() if call else None
        self.digest = b""
        self.return_value: Any = None
        self._remaining_bytes = MAX_CONTENT_BYTES // 2

    def add_item(self, item: Any) -> None:
        if self._store_item:
            self._store_item(item)
        if get_client().config.url:
            self.digest = hashing.compute_fingerprint(self.digest, hashing.serialize_untruncated(item)).encode()
        if self._remaining_bytes > 0 and (item_json := serialize_content(item)):
            self.append(orjson.Fragment(item_json))
            self._remaining_bytes -= len(item_json) + 1
        elif self._remaining_bytes <= 0 and self[-1] is not _TRUNCATION_MARKER:
            self.append(_TRUNCATION_MARKER)


def end_with_result(step: Step, result: Any, error: BaseException | None) -> None:
    """The default end hook."""
    if result is not None:
        step.output = serialize_content(result)
    step.end(error)


def wrap_in_step[F: Function](
    function: F,
    begin: BeginHook,
    end: EndHook = end_with_result,
    *,
    begin_async: AsyncBeginHook | None = None,
    end_async: AsyncEndHook | None = None,
    wrap_returned_generator: bool = True,
    record_items: bool = True,
) -> F:
    """Return a wrapper of the same kind as `function` that runs each call inside a step.

    A generator's step begins at its first iteration, and its result is a `YieldedItems`. An async function uses
    `begin_async` and `end_async` if they are given. If a plain function returns a generator, the step stays open until
    that is exhausted, unless `wrap_returned_generator` is false. Without `record_items`, the `YieldedItems` of a
    generator function stays empty.
    """
    if _is_kind(inspect.isasyncgenfunction, function):
        begin_async = begin_async or _make_async(begin)
        wrapper = _wrap_async_generator(function, begin_async, end_async or _make_async(end), record_items)
    elif _is_kind(inspect.iscoroutinefunction, function):
        wrapper = _wrap_coroutine(function, begin_async or _make_async(begin), end_async or _make_async(end))
    elif _is_kind(inspect.isgeneratorfunction, function):
        wrapper = _wrap_generator(function, begin, end, record_items)
    else:
        wrapper = _wrap_plain_function(function, begin, end, wrap_returned_generator)
    return cast(F, functools.wraps(function)(wrapper))


def _continue_in_coroutine(step: Step, coroutine: Coroutine[Any, Any, Any], end: EndHook) -> Any:
    """Keep `step` open until `coroutine`, which a lambda or a sync decorator returned, has finished."""
    if step.scope.checkpoint and (call := step.scope.checkpoint.find_decorated_call(step)):
        call.mark_awaited()
    return _wrap_coroutine(lambda: coroutine, _make_async(lambda args, kwargs: step), _make_async(end))()


def _continue_in_generator(step: Step, generator: Generator[Any, Any, Any], end: EndHook) -> Any:
    return _wrap_generator(lambda: generator, lambda args, kwargs: step, end)()


def _continue_in_async_generator(step: Step, generator: AsyncGenerator[Any, Any], end: EndHook) -> Any:
    return _wrap_async_generator(lambda: generator, _make_async(lambda args, kwargs: step), _make_async(end))()


class _StepActivation:
    """A reusable context manager that makes a step current. A child step left open is current again on re-entry."""

    __slots__ = ("_innermost_step", "_previous_step", "_step")

    def __init__(self, step: Step) -> None:
        self._step = step
        self._innermost_step: Step | None = step

    def __enter__(self) -> None:
        self._previous_step = current_step.get()
        current_step.set(self._innermost_step)

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        self._innermost_step = current_step.get()
        restore_current_step(self._step, self._previous_step)


def _is_kind(predicate: Callable[[Any], bool], function: Function) -> bool:
    return predicate(function) or predicate(type(function).__call__)


def _make_async(hook: Function) -> Callable[..., Awaitable[Any]]:
    async def call_hook(*args: Any) -> Any:
        return hook(*args)

    return call_hook


def _wrap_plain_function(function: Function, begin: BeginHook, end: EndHook, wrap_returned_generator: bool) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            step = begin(args, kwargs)
        except ReplayedResult as replayed:
            return replayed.value
        try:
            with current_step.set(step):  # a plain call is never suspended, so it needs no `_StepActivation`
                result = function(*args, **kwargs)
        except BaseException as error:
            end(step, None, error)
            raise
        # A returned coroutine or generator has yet to do its work, which must stay within the step's limits.
        if type(result) is CoroutineType:
            return _continue_in_coroutine(step, result, end)
        if wrap_returned_generator:
            if isinstance(result, GeneratorType) and inspect.getgeneratorstate(result) == inspect.GEN_CREATED:
                return _continue_in_generator(step, result, end)
            if isinstance(result, AsyncGeneratorType):
                return _continue_in_async_generator(step, result, end)
        end(step, result, None)
        return result

    return wrapper


def _wrap_coroutine(function: Function, begin: AsyncBeginHook, end: AsyncEndHook) -> Function:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            step = await begin(args, kwargs)
        except ReplayedResult as replayed:
            return replayed.value
        try:
            with _StepActivation(step):
                result = await function(*args, **kwargs)
        except BaseException as error:
            await end(step, None, error)
            raise
        await end(step, result, None)
        return result

    return wrapper


def _wrap_generator(function: Function, begin: BeginHook, end: EndHook, record_items: bool = True) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        try:
            step = begin(args, kwargs)
        except ReplayedResult as replayed:
            items, return_value = replayed.value
            yield from items
            return return_value
        activation = _StepActivation(step)
        yielded_items = YieldedItems(step)
        try:
            generator = function(*args, **kwargs)
            resume = generator.send
            argument = None
            while True:
                with activation:
                    item = resume(argument)
                if record_items:
                    yielded_items.add_item(item)
                try:
                    argument = yield item
                    resume = generator.send
                except BaseException as thrown_error:
                    argument = thrown_error
                    resume = generator.throw
        except StopIteration as stop:
            yielded_items.return_value = stop.value
            end(step, yielded_items, None)
            return stop.value
        except BaseException as error:
            end(step, yielded_items, error)
            raise

    return wrapper


def _wrap_async_generator(
    function: Function, begin: AsyncBeginHook, end: AsyncEndHook, record_items: bool = True
) -> Function:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        try:
            step = await begin(args, kwargs)
        except ReplayedResult as replayed:
            for item in replayed.value[0]:
                yield item
            return
        activation = _StepActivation(step)
        yielded_items = YieldedItems(step)
        try:
            generator = function(*args, **kwargs)
            next_item = _start_without_loop_hooks(generator)
            while True:
                with activation:
                    item = await next_item
                if record_items:
                    yielded_items.add_item(item)
                try:
                    next_item = generator.asend((yield item))
                except BaseException as thrown_error:
                    next_item = generator.athrow(thrown_error)
        except StopAsyncIteration:
            await end(step, yielded_items, None)
        except BaseException as error:
            await end(step, yielded_items, error)
            raise

    return wrapper


def _start_without_loop_hooks(generator: AsyncGenerator[Any, Any]) -> Awaitable[Any]:
    """Start `generator` unregistered with the event loop, which would close it while its wrapper is closing it."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
