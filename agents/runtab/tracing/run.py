"""`run`, `@agent` and `current_run`: the block or function whose steps make up a run."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Self, TypedDict, Unpack, cast, overload

from runtab import validation
from runtab.budgets import run_context, run_spend
from runtab.client import IDLE_TIMEOUT_S, get_client
from runtab.core.money import MAX_COST_USD, NANOS_PER_USD, Amount, to_nanos, to_usd
from runtab.core.tags import Tags, parse_tags
from runtab.internal_errors import suppress_internal_errors
from runtab.local_limits import LocalLimits, Remaining
from runtab.pending_context import PendingContext
from runtab.spend_meter import Spent
from runtab.step_data import OptionalFields, Scope
from runtab.tracing import propagation, wrappers
from runtab.tracing.signature import FunctionSignature
from runtab.tracing.step import (
    Step,
    current_step,
    get_parent_step,
    restore_current_step,
    serialize_content,
)


class RunOptions(TypedDict, total=False):
    user: object
    conversation: object
    tags: Iterable[object] | None
    traceparent: str | bytes | None
    budget_usd: Amount | None
    budget_tokens: int | None
    max_steps: int | None
    flush: bool
    checkpoint: object


class RunStep(Step):
    """The step of a run or a sub-agent. It stays open after its code has returned, while a stream of it is open."""

    __slots__ = ("flush_on_end", "has_returned", "open_stream_ids")

    def __init__(self, name: str, flush_on_end: bool) -> None:
        super().__init__("agent", name)
        self.flush_on_end = flush_on_end
        self.has_returned = False
        self.open_stream_ids: set[int] = set()  # of the streams in `returned_stream`

    def end_unless_streaming(self, result: Any, error: BaseException | None) -> None:
        if result is not None:
            self.output = serialize_content(result)
        self.has_returned = True
        if error or not self.open_stream_ids:
            self.end(error)

    def flush_if_requested(self) -> None:
        if self.flush_on_end and self.end_us:
            get_client().flush(idle_timeout_s=IDLE_TIMEOUT_S)

    async def flush_if_requested_async(self) -> None:
        if self.flush_on_end:
            import asyncio

            await asyncio.to_thread(self.flush_if_requested)


class RunFactory:
    """The validated arguments of `run` or `agent`, from which any number of runs can begin."""

    def __init__(self, name: str, options: RunOptions) -> None:
        if unknown_options := sorted(options.keys() - RunOptions.__optional_keys__):
            raise TypeError(
                f"A run has no option {unknown_options[0]!r}. It has {', '.join(RunOptions.__annotations__)}."
            )
        self.name = validation.validate_name(name)
        self.user = validation.normalize_label(options.get("user"))
        self.remote_parent = propagation.parse_traceparent(options.get("traceparent"))
        self.flush_on_end = options.get("flush", False)
        checkpoint = options.get("checkpoint")
        self.checkpoint_name = None if callable(checkpoint) else validation.parse_checkpoint_name(checkpoint)

        budget_usd = validation.parse_usd("budget_usd", options.get("budget_usd"))
        budget_nanos = None if budget_usd is None else to_nanos(budget_usd)
        limit_by_unit = {
            "usd": budget_nanos,
            "tokens": validation.parse_count("budget_tokens", options.get("budget_tokens")),
            "steps": validation.parse_count("max_steps", options.get("max_steps")),
        }
        self.limit_by_unit = {unit: limit for unit, limit in limit_by_unit.items() if limit is not None}

        self.fields: OptionalFields = {}
        if conversation := validation.normalize_label(options.get("conversation")):
            self.fields["conversation"] = conversation
        self.tags: Tags = {}
        if tags := validation.normalize_tags(options.get("tags")):
            self.fields["tags"] = tags
            self.tags = parse_tags(tags)
        if budget_nanos and budget_nanos <= MAX_COST_USD * NANOS_PER_USD:
            self.fields["limit_usd"] = to_usd(budget_nanos)

    def begin_step(self, input_json: bytes = b"", checkpoint_name: str | None = None) -> Step:
        """Begin a run. `checkpoint_name` replaces the option. Raise CheckpointError if that cannot be used."""
        if checkpoint_name := checkpoint_name or self.checkpoint_name:
            from runtab.tracing import resumption

            create_step = functools.partial(self._create_step, input_json)
            return resumption.begin_attempt(checkpoint_name, self.name, self.user, create_step)
        step = self._create_step(input_json)
        step.begin()
        return step

    def _create_step(self, input_json: bytes, resumed_trace_id: str = "") -> Step:
        """Unless the run has a parent or a `traceparent`, it continues any `resumed_trace_id`."""
        get_client().enable_propagation()
        step = RunStep(self.name, self.flush_on_end)
        step.input = input_json
        step.fields |= self.fields
        trace_id = step.scope.trace_id
        remote_parent = self.remote_parent or (None if step.parent else propagation.get_opentelemetry_context())
        if resumed_trace_id and not (step.parent or self.remote_parent):
            trace_id = resumed_trace_id
            remote_parent = None
        if self.remote_parent:
            step.fields["is_continuation"] = True
        if remote_parent:
            step.fields["parent_id"] = remote_parent.span_id
            if remote_parent.trace_id != trace_id:
                trace_id = remote_parent.trace_id
                step.parent = None
        parent_scope = step.parent.scope if step.parent else None
        step.scope = Scope(self.name, trace_id, parent_scope, self.user, is_joined=remote_parent is not None)
        if not parent_scope and (process_tags := get_client().config.tags):
            step.scope.add_tags(process_tags)
        if self.tags:
            step.scope.add_tags(self.tags)
        if self.remote_parent and not parent_scope:
            remote = self.remote_parent
            pending = PendingContext(remote.span_id, remote.may_have_limits, remote.is_unpublished)
            with suppress_internal_errors:
                run_context.continue_context(get_client().budgets, step.scope, pending)
        if self.limit_by_unit:
            step.scope.limits = LocalLimits(self.name, self.limit_by_unit, enclosing=step.scope.limits)
        if step.scope.limits:
            step.id = propagation.mark_limited_id(step.id)
        return step

    def end_step(self, step: Step, result: Any, error: BaseException | None) -> None:
        run_step = cast("RunStep", step)
        run_step.end_unless_streaming(result, error)
        run_step.flush_if_requested()

    async def end_step_async(self, step: Step, result: Any, error: BaseException | None) -> None:
        run_step = cast("RunStep", step)
        run_step.end_unless_streaming(result, error)
        if not isinstance(error, GeneratorExit):  # a coroutine that is being closed cannot await
            await run_step.flush_if_requested_async()


class RunHandle:
    """Gives the code inside a run its id, its spend and its remaining limits."""

    def __init__(self, step: Step | None) -> None:
        self._step = step

    @property
    def id(self) -> str:
        """The run's W3C trace id."""
        return self._get_step().scope.trace_id

    @property
    def traceparent(self) -> str:
        """The value to pass to `run(traceparent=...)` in another process, to continue the run there."""
        step = self._get_step()
        step.fields["has_handoff"] = True
        is_unpublished = False
        with suppress_internal_errors:
            is_unpublished = not run_context.publish_context(get_client().budgets, step) and bool(step.scope.limits)
        return propagation.SpanContext(self.id, step.id, is_unpublished).traceparent

    @property
    def remaining(self) -> Remaining:
        return get_client().budgets.get_remaining(self._get_step().scope)

    @property
    def spent(self) -> Spent:
        """The cost and tokens of the calls that have ended in this process, including those of sub-agents."""
        return run_spend.get_spent(get_client().budgets, self._get_step().scope)

    def _get_step(self) -> Step:
        if self._step is None:
            raise RuntimeError("This run has not begun. Use it as `with runtab.run(...) as run:`.")
        return self._step


class Run(RunHandle):
    """Records a `with` or `async with` block as a run of the agent `name`. Inside another run, it is a sub-agent."""

    def __init__(self, name: str, **options: Unpack[RunOptions]) -> None:
        super().__init__(None)
        if callable(options.get("checkpoint")):
            raise TypeError("checkpoint must be a name. Only @runtab.agent takes a function.")
        self._factory = RunFactory(name, options)

    def __enter__(self) -> Self:
        if self._step and not self._step.end_us:
            raise RuntimeError("This run has already begun. Call `runtab.run(...)` again for another.")
        self._previous_step = current_step.get()
        self._step = self._factory.begin_step()
        current_step.set(self._step)
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        restore_current_step(self._get_step(), self._previous_step)
        self._factory.end_step(self._get_step(), None, error)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        restore_current_step(self._get_step(), self._previous_step)
        await self._factory.end_step_async(self._get_step(), None, error)


run = Run


def current_run() -> RunHandle | None:
    """Return the run that the calling code is inside, or None."""
    step = get_parent_step()
    return RunHandle(step) if step else None


@overload
def agent[F: Callable[..., Any]](name: F, /) -> F: ...
@overload
def agent[F: Callable[..., Any]](name: str | None = None, **options: Unpack[RunOptions]) -> Callable[[F], F]: ...
def agent(name: Any = None, **options: Unpack[RunOptions]) -> Any:
    """Record each call of a function as a run, with its arguments and result. `name` defaults to the function's."""
    if callable(name):
        return _decorate_agent(name, None, options)
    return functools.partial(_decorate_agent, name=name, options=options)


def _decorate_agent[F: Callable[..., Any]](function: F, name: str | None, options: RunOptions) -> F:
    if isinstance(function, type) or not callable(function):
        raise TypeError(f"@runtab.agent must decorate a function or a method, not {function!r}.")
    if name is None:
        name = getattr(function, "__name__", type(function).__name__)
    factory = RunFactory(name, options)
    signature = FunctionSignature(function)
    checkpoint = options.get("checkpoint")

    def begin_step(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step:
        name = validation.parse_checkpoint_name(checkpoint(*args, **kwargs)) if callable(checkpoint) else None
        return factory.begin_step(serialize_content(signature.name_arguments(args, kwargs)), name)

    return wrappers.wrap_in_step(function, begin_step, factory.end_step, end_async=factory.end_step_async)
