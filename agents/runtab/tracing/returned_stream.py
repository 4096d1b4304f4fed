"""Keeps a run open, and its step current, for a stream that is read after the code that created it has returned."""

from collections.abc import AsyncIterable, Iterable, Iterator
from typing import Any, Self

from runtab.internal_errors import suppress_internal_errors
from runtab.tracing.run import RunStep
from runtab.tracing.step import Step, current_step


class _ReturnedStream:
    _run_steps: list[RunStep] = []  # the default is for the finalizer of an instance whose constructor raised

    def __init__(self, source: Any, iterator: Any, step: Step | None) -> None:
        self._source = source
        self._iterator = iterator
        self._innermost_step = step  # a step that the stream leaves open at a `yield` is current again on re-entry
        enclosing_steps = (step, *step.iter_ancestors()) if step else ()
        self._run_steps = [member for member in enclosing_steps if isinstance(member, RunStep) and not member.end_us]
        for run_step in self._run_steps:
            run_step.open_stream_ids.add(id(self))

    def __del__(self) -> None:
        """End the runs as cancelled. They are not flushed, because a finalizer must not block."""
        with suppress_internal_errors:
            for run_step in self._release_run_steps():
                run_step.end(GeneratorExit())

    def _enter_step(self) -> Step | None:
        previous_step = current_step.get()
        current_step.set(self._innermost_step or previous_step)
        return previous_step

    def _exit_step(self, previous_step: Step | None) -> None:
        self._innermost_step = current_step.get()
        current_step.set(previous_step)

    def _release_run_steps(self) -> Iterator[RunStep]:
        """Yield the run steps, innermost first, that were kept open only for this stream."""
        while self._run_steps:
            run_step = self._run_steps.pop(0)
            run_step.open_stream_ids.discard(id(self))
            if run_step.has_returned and not run_step.open_stream_ids:
                yield run_step


class SyncReturnedStream(_ReturnedStream):
    def __init__(self, source: Iterable[Any], step: Step | None) -> None:
        super().__init__(source, iter(source), step)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        previous_step = self._enter_step()
        try:
            return next(self._iterator)
        except BaseException as error:
            self._end_runs(None if isinstance(error, StopIteration) else error)
            raise
        finally:
            self._exit_step(previous_step)

    def close(self) -> None:
        previous_step = self._enter_step()
        try:
            if hasattr(self._source, "close"):
                self._source.close()
        finally:
            self._exit_step(previous_step)
            self._end_runs(GeneratorExit())

    def _end_runs(self, error: BaseException | None) -> None:
        for run_step in self._release_run_steps():
            run_step.end(error)
            run_step.flush_if_requested()


class AsyncReturnedStream(_ReturnedStream):
    def __init__(self, source: AsyncIterable[Any], step: Step | None) -> None:
        super().__init__(source, aiter(source), step)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        previous_step = self._enter_step()
        try:
            item = await anext(self._iterator)
        except GeneratorExit:  # the garbage collector is closing this coroutine, in an unrelated context
            raise
        except BaseException as error:
            self._exit_step(previous_step)
            await self._end_runs(None if isinstance(error, StopAsyncIteration) else error)
            raise
        self._exit_step(previous_step)
        return item

    async def aclose(self) -> None:
        previous_step = self._enter_step()
        try:
            if hasattr(self._iterator, "aclose"):
                await self._iterator.aclose()
        finally:
            self._exit_step(previous_step)
            await self._end_runs(GeneratorExit())

    async def _end_runs(self, error: BaseException | None) -> None:
        for run_step in self._release_run_steps():
            run_step.end(error)
            await run_step.flush_if_requested_async()
